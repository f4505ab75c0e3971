"""The client's side of the Lua script: writing its requests and reading its answers. See requests.lua."""

import hashlib
import os
from collections.abc import Sequence
from importlib.resources import files
from struct import Struct
from typing import NamedTuple

from fastlimit._checks import SECOND
from fastlimit._core import FOREVER, Decision, make_decision, now_ns
from fastlimit.clock import ManualClock
from fastlimit.policies import Numbers, Policy, Routine
from fastlimit.redis.resp import bulk

_PARTS = ("numbers", "state", "bucket", "window", "log", "requests")
_SOURCE = b"\n".join(files("fastlimit.redis").joinpath(f"{part}.lua").read_bytes() for part in _PARTS)
_BY_DIGEST = bulk(b"EVALSHA") + bulk(hashlib.sha1(_SOURCE, usedforsecurity=False).hexdigest().encode())

_ALLOW, _HIT, _PEEK, _SETTLE = range(4)
_CLOCK = Struct(">BQI")
_RULE = Struct(">BHQQIQ")
_ERA = Struct(">6sQIIQI")
_STANDING = Struct(">QIQIQ51s")
_CORRECTION = Struct(">QIQ51s")

_BUCKETS = (Routine.TOKEN_BUCKET, Routine.LEAKY_BUCKET)

ERAS_KEPT = 32


class Request(NamedTuple):
    names: list[bytes]
    body: bytes
    answer_size: int


class Ticket(NamedTuple):
    """What the server needs in order to settle a hit."""

    names: list[bytes]
    costs: tuple[int, ...]
    answer: bytes


class Era:
    """A limiter's policies from one update to the next.

    Each call tells the script when the last few eras began, so that it can convert a key as if that had been done
    at each update.
    """

    def __init__(
        self, policies: tuple[Policy, ...], clock: ManualClock | None, *, as_update: bool, after: "Era | None" = None
    ) -> None:
        self.policies, self.clock = policies, clock
        self.numbers = [policy._numbers() for policy in policies]
        self.allow_format, self.decide_format = Struct(f">B{len(policies)}Q"), Struct(f">BQI{len(policies)}Q")
        identifier, began = os.urandom(6), self.now() if as_update else (0, 0)
        self.histories: list[bytes] = [
            _ERA.pack(identifier, numbers.rate_count, *divmod(numbers.period_ns, SECOND), *began)
            + (after.histories[index][: (ERAS_KEPT - 1) * _ERA.size] if after else b"")
            for index, numbers in enumerate(self.numbers)
        ]
        self.rules = b"".join(bulk(_rule(*pair)) for pair in zip(self.numbers, self.histories, strict=True))

    def now(self) -> tuple[int, int]:
        return divmod(self.clock.now_ns if self.clock else now_ns(), SECOND)

    def command(self, requests: Sequence[Request]) -> bytes:
        names = [b"$%d\r\n%b\r\n" % (len(name), name) for request in requests for name in request.names]
        return b"*%d\r\n%b%b%b%b%b%b" % (
            5 + len(names) + len(self.policies),
            _BY_DIGEST,
            bulk(b"%d" % len(names)),
            b"".join(names),
            bulk(_CLOCK.pack(self.clock is not None, *self.now())),
            bulk(b"".join([request.body for request in requests])),
            self.rules,
        )

    def to_allow(self, names: list[bytes], costs: tuple[int, ...]) -> Request:
        """The answer is one byte: 1 if allowed."""
        return Request(names, self.allow_format.pack(_ALLOW, *costs), 1)

    def to_decide(self, names: list[bytes], costs: tuple[int, ...], consume: bool, max_delay_ns: int) -> Request:
        body = self.decide_format.pack(_HIT if consume else _PEEK, *divmod(max_delay_ns, SECOND), *costs)
        return Request(names, body, _STANDING.size * len(costs))

    def decision(self, ticket: Ticket, consume: bool) -> Decision:
        """About the policy with the longest wait, or else with the least remaining."""
        costs, ranked, delay = ticket.costs, [], 0
        for index, (wait_s, wait_ns, due_s, due_ns, amount, _) in enumerate(_STANDING.iter_unpack(ticket.answer)):
            routine, _, segments, count, period, limit = self.numbers[index]
            wait = FOREVER if costs[index] > limit else wait_s * SECOND + wait_ns
            due = due_s * SECOND + due_ns
            if routine in _BUCKETS:
                owed = due * count + amount  # a token is `period` of these, and each nanosecond pays `count`
                remaining, reset = limit + -owed // period, due + (amount > 0)
                if routine is Routine.LEAKY_BUCKET and count:
                    delay = max(delay, -((costs[index] * period * consume - owed) // count))
            else:  # refunded to nothing, only an unaligned window is not as new
                remaining, reset = limit - amount, due if amount or not segments else 0
            remaining = max(remaining, 0)
            ranked.append((-wait, 0 if wait else remaining, index, limit, remaining, reset))
        wait, _, index, limit, remaining, reset = min(ranked)
        return make_decision(self.policies[index], limit, remaining, -wait, reset, 0 if wait else delay, ticket)


def to_settle(ticket: Ticket, costs: tuple[int, ...]) -> Request:
    marks = (standing[-1] for standing in _STANDING.iter_unpack(ticket.answer))
    corrections = (
        _CORRECTION.pack(*divmod(max(real - charged, 0), SECOND), max(charged - real, 0), mark)
        for real, charged, mark in zip(costs, ticket.costs, marks, strict=True)
    )
    return Request(ticket.names, bytes([_SETTLE]) + b"".join(corrections), 0)


def with_source(command: bytes) -> bytes:
    """The same call, for a server that does not have the script."""
    return command.replace(_BY_DIGEST, bulk(b"EVAL") + bulk(_SOURCE), 1)


def _rule(numbers: Numbers, history: bytes) -> bytes:
    is_bucket = numbers.routine in _BUCKETS and numbers.rate_count
    span, part = divmod(numbers.limit * numbers.period_ns, numbers.rate_count) if is_bucket else (0, 0)
    return _RULE.pack(numbers.routine, numbers.segments, numbers.limit, *divmod(span, SECOND), part) + history
