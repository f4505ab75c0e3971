"""The client's side of the Lua script: writing its requests and reading its answers. See requests.lua."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from struct import Struct
from typing import NamedTuple

from fastlimit._checks import SECOND
from fastlimit._core import FOREVER, Decision, make_decision
from fastlimit.clock import ManualClock, reader
from fastlimit.policies import Algorithm, Policy, Rule
from fastlimit.redis.client.resp import UNREADABLE, Failure, bulk
from fastlimit.redis.script import script_for

_ALLOW, _HIT, _PEEK, _SETTLE = range(4)
_CLOCK = Struct(">BQI")
_RULE = Struct(">BHQQIQ")
_VERSION = Struct(">6sQII?QI")
_LEAD = Struct(">dd")
_STANDING = Struct(">QIQIQ51s")
_CORRECTION = Struct(">QIQ51s")

_BUCKETS = (Algorithm.TOKEN_BUCKET, Algorithm.LEAKY_BUCKET)

_VERSIONS_KEPT = 32


@dataclass(slots=True)
class Request:
    names: list[bytes]
    body: bytes
    answer_size: int


@dataclass(slots=True)
class Ticket:
    """What the server needs in order to settle a hit."""

    names: list[bytes]
    costs: tuple[int, ...]
    answer: bytes


class _Version(NamedTuple):
    """Of an era."""

    identifier: bytes
    numbers: list[Rule]
    by_server: bool  # whose clock the instant is by
    instant: int


class Codec:
    """A limiter's policies from one update to the next.

    Each call tells the script when the last few versions began, so that it can convert a key as if that had been done
    at each update.
    """

    def __init__(
        self, policies: tuple[Policy, ...], clock: ManualClock | None, *, as_update: bool, after: "Codec | None" = None
    ) -> None:
        self.policies, self.clock, self.now = policies, clock, reader(clock)
        self.process: int = after.process if after else os.getpid()
        self.numbers = [policy._rule() for policy in policies]
        self.script = script_for(frozenset(numbers.algorithm for numbers in self.numbers))
        self.allow_format, self.decide_format = Struct(f">B{len(policies)}Q"), Struct(f">BQI{len(policies)}Q")
        start = _Version(os.urandom(6), self.numbers, not as_update, self.now() if as_update else 0)
        self._remember([start, *after.versions][:_VERSIONS_KEPT] if after else [start])

    def _remember(self, versions: list[_Version]) -> None:
        self.versions = versions  # newest first
        self.rules = b"".join(bulk(_rule(index, versions)) for index in range(len(self.policies)))

    def _adopt_servers_clock(self, lead_s: int, lead_ns: int) -> None:
        """Fix the instants as the first call saw them, or they would move with each call's latency."""
        lead = lead_s * SECOND + lead_ns
        versions = [
            start if start.by_server else start._replace(by_server=True, instant=start.instant + lead)
            for start in self.versions
        ]
        self._remember(versions)

    def answers(self, requests: Sequence[Request], reply: bytes | Failure) -> list[bytes | Failure]:
        if isinstance(reply, Failure):
            return [reply] * len(requests)
        if not self.versions[0].by_server:
            self._adopt_servers_clock(*map(int, _LEAD.unpack(reply[-_LEAD.size :])))
        answers: list[bytes | Failure] = []
        end = 0
        for request in requests:
            error_size, start = reply[end], end + 1
            end = start + (error_size or request.answer_size)
            answers.append(_unreadable(reply[start:end]) if error_size else reply[start:end])
        return answers

    def command(self, requests: Sequence[Request]) -> bytes:
        if self.process != os.getpid():  # a forked child must not pass for its parent
            self._remember([start._replace(identifier=os.urandom(6)) for start in self.versions])
            self.process = os.getpid()
        # For speed, the command is written here rather than by resp.command.
        names = [b"$%d\r\n%b\r\n" % (len(name), name) for request in requests for name in request.names]
        count, bodies = b"%d" % len(names), b"".join([request.body for request in requests])
        clock = _CLOCK.pack(self.clock is not None, *divmod(self.now(), SECOND))
        size = 5 + len(names) + len(self.policies)
        arguments = size, self.script, len(count), count, b"".join(names), clock, len(bodies), bodies, self.rules
        return b"*%d\r\n%b$%d\r\n%b\r\n%b$13\r\n%b\r\n$%d\r\n%b\r\n%b" % arguments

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
            algorithm, _, segments, count, period, limit = self.numbers[index]
            wait = FOREVER if costs[index] > limit else wait_s * SECOND + wait_ns
            due = due_s * SECOND + due_ns
            if algorithm in _BUCKETS:
                owed = due * count + amount  # a token is `period` of these, and each nanosecond pays `count`
                remaining, reset = limit + -owed // period, due + (amount > 0)
                if algorithm is Algorithm.LEAKY_BUCKET and count:
                    delay = max(delay, -((costs[index] * period * consume - owed) // count))
            else:  # refunded to nothing, only an unaligned window is not as new
                remaining, reset = limit - amount, due if amount or not segments else 0
            remaining = max(remaining, 0)
            ranked.append((-wait, 0 if wait else remaining, index, limit, remaining, reset))
        wait, _, index, limit, remaining, reset = min(ranked)
        return make_decision(self.policies[index], limit, remaining, -wait, reset, 0 if wait else delay, ticket)


def to_settle(ticket: Ticket, costs: tuple[int, ...]) -> Request:
    receipts = (standing[-1] for standing in _STANDING.iter_unpack(ticket.answer))
    corrections = (
        _CORRECTION.pack(*divmod(max(real - charged, 0), SECOND), max(charged - real, 0), receipt)
        for real, charged, receipt in zip(costs, ticket.costs, receipts, strict=True)
    )
    return Request(ticket.names, bytes([_SETTLE]) + b"".join(corrections), 0)


def _unreadable(cause: bytes) -> Failure:
    return Failure(UNREADABLE, f"fastlimit cannot read a key's value in Redis: {cause.decode(errors='replace')}")


def _rule(index: int, versions: list[_Version]) -> bytes:
    algorithm, _, segments, count, period, limit = versions[0].numbers[index]
    span, part = divmod(limit * period, count) if algorithm in _BUCKETS and count else (0, 0)
    rule = _RULE.pack(algorithm, segments, limit, *divmod(span, SECOND), part)
    for identifier, numbers, by_server, instant in versions:
        rate = numbers[index].rate_count, *divmod(numbers[index].period_ns, SECOND)
        rule += _VERSION.pack(identifier, *rate, by_server, *divmod(instant, SECOND))
    return rule
