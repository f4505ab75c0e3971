"""Keeping other processes from starving a waiter. Its claim on a key holds back every waiter that began later.

A claim idles the key until its owner comes, so only a waiter that has been delayed for a while makes one.
"""

from collections.abc import Generator
from typing import NamedTuple

from fastlimit._checks import SECOND
from fastlimit._core import FOREVER
from fastlimit.waiting.forecast import Forecast, lacks_places
from fastlimit.waiting.line import Line, LineName, Waiter
from fastlimit.waiting.queue import WaitQueue

_PATIENCE_NS = SECOND // 5
_JITTER_NS = SECOND // 200  # A wait that has grown by less than this has lost no race.
_SLACK_NS = SECOND // 125  # by which a first claim outlasts its owner's wait; each further one adds as much
# A cost of this part of the limit is sure to lose to smaller ones, so it claims just before its first race.
_LARGE_PART = 10
_LEAD_NS = SECOND // 10


class Claim(NamedTuple):
    line: LineName
    rank: int
    duration_ns: int  # 0 withdraws it


Claims = Generator[Claim, object, None]


class Claimant:
    __slots__ = ("count", "expected", "has_lost", "last_lapse", "lines", "queue", "since", "until", "waiter")

    def __init__(self, queue: WaitQueue, waiter: Waiter, refusal: Forecast) -> None:
        self.queue, self.waiter, self.since = queue, waiter, refusal.asked_at
        self.expected = FOREVER  # the soonest that it has been told that it would fit
        self.last_lapse = FOREVER  # likewise, that the newest place would lapse
        self.has_lost = False  # a race for a rate's permits
        self.lines: dict[LineName, Line] = {}  # that it has claimed
        self.count = self.until = 0

    def plan(self, refusal: Forecast, due: int) -> tuple[int, bool]:
        """When to ask again, and whether to claim the key until then."""
        if refusal.decision.reason != "policy":
            return due, False
        return self._for_places(refusal, due) if lacks_places(refusal.decision) else self._for_rate(refusal, due)

    def _for_rate(self, refusal: Forecast, due: int) -> tuple[int, bool]:
        self.expected = expected = min(self.expected, due)
        is_large = refusal.cost > 1 and refusal.cost * _LARGE_PART >= refusal.decision.limit
        has_slipped = due - expected > _JITTER_NS
        if due - self.since < _PATIENCE_NS or not (is_large or has_slipped):
            return due, False
        if refusal.asked_at < (start := expected - _LEAD_NS if is_large else expected):
            return start, False
        self.has_lost |= has_slipped
        return due, True

    def _for_places(self, refusal: Forecast, due: int) -> tuple[int, bool]:
        """If the newest place lapses later than it did, someone else has got one. Nobody knows when the next will
        come free, so the claim is short and is renewed: a long one would idle the key if its owner died.
        """
        asked_at, reset_ns = refusal.asked_at, refusal.decision._reset_ns
        self.last_lapse = min(self.last_lapse, self.queue.now() + reset_ns)
        if not self.count and asked_at + reset_ns - self.last_lapse <= _JITTER_NS:
            return due, False
        if asked_at < self.since + _PATIENCE_NS:
            return min(due, self.since + _PATIENCE_NS), False
        return min(due, asked_at + SECOND), True

    def claim(self, wait_ns: int) -> Claims:
        queue, waiter = self.queue, self.waiter
        self.count += 1
        duration = wait_ns + min(_SLACK_NS * self.count, SECOND) + queue.round_trip
        with queue.lock:
            held = [line for line in waiter.lines if line is waiter.home or waiter.keeps_all_places]
            lines = [line for line in held if line.name in waiter.names and line.head is waiter]
        for line in lines:
            self.lines[line.name], line.claim = line, waiter.rank
            self.until = queue.now() + duration + queue.round_trip
            yield Claim(line.name, waiter.rank, duration)

    def withdraw(self) -> Claims:
        """A key has one claim at a time, so this one may have displaced others. A brief new one keeps newcomers back
        until their owners have looked again, or the process that was served first would take all that is left.
        """
        queue, waiter = self.queue, self.waiter
        for line in self.lines.values():
            if (left := self.until - queue.now()) > 0:
                yield Claim(line.name, waiter.rank, 0)
                if self.has_lost and waiter.grant and not queue.backend.clock:
                    yield Claim(line.name, queue.new_rank(), min(left, 4 * _SLACK_NS) + _JITTER_NS)
            if line.claim == waiter.rank:
                line.claim = FOREVER
        self.lines = {}
