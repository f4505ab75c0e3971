"""The Redis protocol, version 2: as much as the store's few commands need."""

from typing import Any, NamedTuple


class Failure(NamedTuple):
    """An error reply, or the lack of any reply."""

    code: str  # the error's first word, or one of those below
    text: str


UNSENT = "UNSENT"
UNANSWERED = "UNANSWERED"  # the command may have run
UNREADABLE = "UNREADABLE"  # the script ran, and left this request's keys alone
UNCONNECTED = Failure(UNSENT, "no connection is idle")


def bulk(argument: bytes) -> bytes:
    return b"$%d\r\n%b\r\n" % (len(argument), argument)


def command(*arguments: bytes) -> bytes:
    return b"*%d\r\n%b" % (len(arguments), b"".join(map(bulk, arguments)))


def parse(received: bytes, count: int) -> list[Any] | None:
    """`count` replies, or None until they have all arrived."""
    try:
        return _parse_many(received, 0, count)[0]
    except EOFError:
        return None


def _parse_many(data: bytes, start: int, count: int) -> tuple[list[Any], int]:
    replies: list[Any] = []
    for _ in range(count):
        end = data.find(b"\r\n", start)
        if end < 0:
            raise EOFError
        kind, line, start = data[start : start + 1], data[start + 1 : end], end + 2
        if kind in b"$*" and line == b"-1":
            replies.append(None)
        elif kind == b"$":
            end = start + int(line)
            if end + 2 > len(data):
                raise EOFError
            replies.append(data[start:end])
            start = end + 2
        elif kind == b"*":
            items, start = _parse_many(data, start, int(line))
            replies.append(items)
        elif kind == b":":
            replies.append(int(line))
        elif kind == b"+":
            replies.append(line)
        elif kind == b"-":
            text = line.decode(errors="replace")
            code = "READONLY" if "-READONLY " in text else text.partition(" ")[0]  # Redis 6 wraps a script's error
            replies.append(Failure(code, text))
        else:
            raise ValueError("the reply is not in the Redis protocol")
    return replies, start
