"""One `acquire` that has to wait, as steps that a thread or a task carries out."""

from collections.abc import Generator
from operator import attrgetter, le
from typing import Any, NamedTuple, TypeVar

from fastlimit._checks import SECOND
from fastlimit._core import FOREVER, Call, Decision, Terms, make_decision, now_ns
from fastlimit.errors import RateLimitExceeded
from fastlimit.policies import Algorithm
from fastlimit.waiting.claims import Claim, Claimant
from fastlimit.waiting.forecast import Forecast, lacks_places, least_wait
from fastlimit.waiting.line import Line, LineName, Waiter, line_name, pause_line_name
from fastlimit.waiting.queue import Hold, WaitQueue
from fastlimit.waiting.sleepers import Sleep, Sleeper
from fastlimit.waiting.spacing import LATE_NS

# At its deadline, a waiter gives those ahead this long to take permits that are already due, since some of
# those permits may be its own.
_GRACE_NS = SECOND // 10
_GRACE_STEP = 0.001

_limit = attrgetter("limit")


class Decide(NamedTuple):
    terms: Terms


class Undo(NamedTuple):
    """Refund a hit and release its places."""

    decision: Decision


Step = Decide | Undo | Claim | Sleep
Result = TypeVar("Result")
Steps = Generator[Step, Any, Result]


class Wait:
    __slots__ = ("claimant", "deadline", "grace_ends", "known", "process", "queue", "waiter")

    def __init__(self, queue: WaitQueue, call: Call, sleeper: Sleeper, timeout_ns: int) -> None:
        self.queue, self.waiter = queue, Waiter(call, sleeper, queue.new_rank())
        self.deadline = min(queue.now() + timeout_ns, FOREVER)
        self.process = queue.process
        self.grace_ends = None if timeout_ns else 0
        self.known: Decision | None = None  # its last refusal, or a peek
        self.claimant: Claimant | None = None

    def steps(self) -> Steps[Decision]:
        waiter = self.waiter
        while True:
            grant = yield from self._obtain()
            if self.claimant:
                yield from self.claimant.withdraw()
                self.claimant = None
            if not (self.queue.is_leaky and waiter.names) or (yield from self._sit_out(grant)):
                return grant
            # A pause has covered its turn in the leaky bucket's schedule, so it needs another.
            yield Undo(grant)
            waiter.grant = None

    def giving_up(self, *, was_interrupted: bool) -> Steps[None]:
        """Leave nothing behind. This can be run again, if it is itself interrupted."""
        waiter = self.waiter
        self.queue.leave(waiter, was_interrupted=was_interrupted)
        if self.process != self.queue.process:
            return  # This is a forked child's copy of the wait. The parent still has the use of its grant.
        for hit in filter(None, (waiter.answer, waiter.grant, waiter.surplus)):
            yield Undo(hit)
        if self.claimant:
            yield from self.claimant.withdraw()

    def refusal(self, error: Exception) -> Decision:
        """Any other error is from a timeout that passed in waiting for a table's lock."""
        return (error if isinstance(error, RateLimitExceeded) else self._exceeded(_GRACE_NS)).decision

    def _obtain(self) -> Steps[Decision]:
        queue, waiter = self.queue, self.waiter
        while True:
            if (hold := queue.turn(waiter)) is None:
                yield from self._ask()
            elif waiter.grant and queue.lets_go(waiter):
                return waiter.grant
            elif not waiter.surplus:
                yield from self._rest(hold)
            if waiter.surplus:
                yield Undo(waiter.surplus)
                waiter.surplus = None
            if waiter.grant and queue.lets_go(waiter, at_once=queue.now() >= self.deadline):
                return waiter.grant

    def _ask(self) -> Steps[None]:
        queue, waiter = self.queue, self.waiter
        asked_at = queue.now()
        # Those behind a claim's owner share it, or it would refuse them until it had been withdrawn.
        rank = waiter.rank
        for line in waiter.lines:
            rank = min(rank, line.claim)
        is_timed = waiter.names and self.deadline < FOREVER
        max_delay = max(self.deadline - asked_at, 0) if is_timed else FOREVER
        decision: Decision = yield Decide(Terms(True, max_delay, self._block_ns(asked_at), rank))
        if queue.overlaps:
            queue.round_trip = queue.now() - asked_at
        if decision.reason == "paused" and decision.policy._algorithm is Algorithm.PLACES:
            # That wait may be a place's, which can end early. A peek gives the pause's.
            decision = peek if (peek := (yield from self._peek())).reason == "paused" else _with_wait(decision, 1)
        index = self._index_of(decision)
        forecast = Forecast(decision, index, waiter.call.costs[index], asked_at)
        if decision:
            queue.granted(waiter, forecast)
        else:
            yield from self._line_up(forecast)

    def _line_up(self, forecast: Forecast) -> Steps[None]:
        queue, waiter, decision = self.queue, self.waiter, forecast.decision
        self.known = decision
        due, name, stale, must_claim = self._due(forecast), self._holder(decision), None, False
        if queue.backend.spans_processes:
            has_moved = waiter.held_by and waiter.held_by.name != name and not waiter.keeps_all_places
            if has_moved or not self.claimant:
                stale, self.claimant = self.claimant, Claimant(queue, waiter, forecast)
            due, must_claim = self.claimant.plan(forecast, due)
        queue.refused(waiter, forecast, name, min(due + queue.margin, self.deadline))
        if stale:
            yield from stale.withdraw()
        if self.claimant and must_claim:
            yield from self.claimant.claim(due - forecast.asked_at)

    def _due(self, refusal: Forecast) -> int:
        """When to ask again. Raises if that is too late."""
        decision, asked_at = refusal.decision, refusal.asked_at
        wait = decision._wait_ns
        if wait == FOREVER or asked_at >= self.deadline or asked_at + least_wait(decision) > self.deadline:
            raise self._exceeded(0)
        may_miss_release = lacks_places(decision) and (self.queue.watcher.is_blind or decision.reason != "policy")
        return asked_at + (min(wait, SECOND) if may_miss_release else wait)

    def _rest(self, hold: Hold) -> Steps[None]:
        queue, waiter = self.queue, self.waiter
        if hold.behind and self.known is None and (self.deadline < FOREVER or not self._may_ever_fit()):
            self.known = yield from self._peek()
            if self.known._wait_ns == FOREVER:
                raise RateLimitExceeded(self.known)
            if self.deadline < FOREVER:
                self._check_line(hold.behind, least_wait(self.known))
            return
        now = queue.now()
        if hold.behind and self.deadline < FOREVER:
            self._check_line(hold.behind, 0)
        if now < self.deadline:
            yield from waiter.sleeper.until(min(hold.until, self.deadline), queue.backend.clock)
        elif hold.behind:
            self.grace_ends = self.grace_ends or now_ns() + _GRACE_NS
            yield Sleep(_GRACE_STEP)

    def _check_line(self, line: Line, own_wait: int) -> None:
        """Raise if the waiter's turn cannot come in time."""
        queue, waiter = self.queue, self.waiter
        with queue.lock:
            now, head = queue.now(), line.head
            if waiter.grant or head is None or head is waiter:
                return
            earliest, likely = line.served_at(waiter)
            is_for_places = line.forecast and lacks_places(line.forecast.decision)
            head_due = head.rests_until() - queue.margin if now >= self.deadline or not is_for_places else 0
        due = max(earliest, head_due, now + own_wait if own_wait else 0)
        if due > self.deadline or (self.grace_ends is not None and now_ns() >= self.grace_ends):
            raise self._exceeded(min(max(due, likely) - now, SECOND if is_for_places and not own_wait else FOREVER))

    def _sit_out(self, grant: Decision) -> Steps[bool]:
        """Wait for a leaky bucket's turn, and return whether that still stands."""
        queue, sleeper, clock = self.queue, self.waiter.sleeper, self.queue.backend.clock
        planned, has_slept = queue.now() + grant._delay_ns, bool(grant._delay_ns)
        yield from sleeper.through(planned, clock)
        while not clock and (turn := queue.space(self._gaps(), planned)):
            yield from sleeper.through(turn, clock)
            planned, has_slept = turn, True
            if now_ns() - turn <= LATE_NS:
                break
        return not has_slept or (yield from self._peek()).reason != "paused"

    def _gaps(self) -> dict[LineName, int]:
        call, gaps = self.waiter.call, dict[LineName, int]()
        for policy, cost in zip(call.backend.policies, call.costs, strict=True):
            if policy._algorithm is Algorithm.LEAKY_BUCKET:
                name = line_name(call, policy)
                gaps[name] = max(gaps.get(name, 0), cost * policy.rate.period_ns // max(policy.rate.count, 1))
        return gaps

    def _peek(self) -> Steps[Decision]:
        decision: Decision = yield Decide(Terms(False, FOREVER, self._block_ns(self.queue.now())))
        self.waiter.answer = None
        return decision

    def _block_ns(self, now: int) -> int:
        return min(max(self.deadline - now, _GRACE_NS), FOREVER - 1)

    def _may_ever_fit(self) -> bool:
        call = self.waiter.call
        return all(map(le, call.costs, map(_limit, call.backend.policies)))

    def _index_of(self, decision: Decision) -> int:
        try:
            return self.waiter.call.backend.policies.index(decision.policy)
        except ValueError:  # An update has replaced the policy since.
            return 0

    def _holder(self, refusal: Decision) -> LineName:
        call = self.waiter.call
        if refusal.reason == "paused" and not refusal.policy.per_key:
            return pause_line_name(call)
        return line_name(call, refusal.policy)

    def _exceeded(self, wait_ns: int) -> RateLimitExceeded:
        """The store's own refusal, or one for the longer wait that the line imposes."""
        known = self.known
        if known is None or known:
            policy = self.waiter.call.backend.policies[0] if known is None else known.policy
            known = make_decision(policy, policy.limit, 0, 1, 1, 0)
        own = min(known._wait_ns, SECOND) if lacks_places(known) and known._wait_ns < FOREVER else known._wait_ns
        return RateLimitExceeded(_with_wait(known, max(own, min(wait_ns, FOREVER - 1))))


def _with_wait(refusal: Decision, wait_ns: int) -> Decision:
    is_longer = wait_ns > refusal._wait_ns
    remaining, reset_ns = (0, max(refusal._reset_ns, wait_ns)) if is_longer else (refusal.remaining, refusal._reset_ns)
    return make_decision(refusal.policy, refusal.limit, remaining, wait_ns, reset_ns, 0, None, refusal.reason)
