"""One `acquire` that has to wait: its steps are written once, and run by a thread or by a task.

A waiter asks the store for itself, and only when it is first in line. So nothing is ever consumed on behalf of
one that has timed out or been cancelled.
"""

import math
from collections.abc import Generator
from typing import NamedTuple

from fastlimit import calls
from fastlimit._checks import SECOND, Seconds, nanoseconds
from fastlimit._core import FOREVER, Call, Decision, LimiterBase, LockTimeout, Terms, make_decision, now_ns
from fastlimit.arguments import Cost, Key
from fastlimit.errors import RateLimitExceeded
from fastlimit.waiting.queue import GLOBAL, Ahead, WaitQueue
from fastlimit.waiting.sleeps import sleep_until, sleeps_through
from fastlimit.waiting.waiters import TaskWaiter, ThreadWaiter, Waiter

_POLL_OTHER_PROCESSES = 1.0  # seconds; their refunds, resets and updates cannot wake a waiter here
_FIRST_WATCH = 0.05  # seconds until the first look for a head whose event loop has stopped; then it doubles
# At its deadline, a waiter gives those ahead this long to take permits that are already due, since some of
# those permits may be its own.
_GRACE_NS = SECOND // 10
_GRACE_STEP = 0.001


class Ask(NamedTuple):
    consume: bool
    max_delay_ns: int
    block_ns: int  # for a table's lock


Step = Ask | Decision | float | None  # ask the store, refund a hit, or sleep for at most so many seconds
Steps = Generator[Step, Decision | None, Decision]


def timeout_ns(timeout: Seconds | None) -> int:
    return FOREVER if timeout is None or timeout == math.inf else min(nanoseconds("timeout", timeout), FOREVER)


class Acquisition:
    __slots__ = ("deadline", "for_global", "free", "queue", "timeout_ns", "waiter")

    def __init__(self, queue: WaitQueue, waiter: Waiter, call: Call, timeout: Seconds | None) -> None:
        self.queue, self.waiter = queue, waiter
        self.free = not any(call.costs)
        self.timeout_ns = timeout_ns(timeout)
        self.deadline = min(self.queue.now() + self.timeout_ns, FOREVER - 1)
        self.for_global = GLOBAL in self.queue.lines

    def steps(self) -> Steps:
        queue, key = self.queue, self.waiter.key
        decision = None
        if self.free or not queue.holds(key):
            # With no one ahead, ask before lining up: callers of a remote store then overlap their round trips.
            decision = yield from self._ask(True, FOREVER if self.free else self.timeout_ns)
            if decision._wait_ns > self.timeout_ns or decision._wait_ns == FOREVER:
                raise RateLimitExceeded(decision)
        while True:
            if not decision:
                decision = yield from self._queue()
                queue.leave(self.waiter)
            if self.free or not decision._delay_ns:
                return decision
            yield from sleeps_through(decision._delay_ns, queue.backend.clock, self.waiter)
            if (yield from self._ask(False, FOREVER)).reason != "paused":
                return decision
            # A pause has covered its place in the leaky bucket's schedule, so it needs another.
            yield decision
            decision = None

    def _queue(self) -> Steps:
        queue, waiter = self.queue, self.waiter
        while True:
            ahead = queue.line_up(waiter, self.for_global)
            if ahead:
                yield from self._follow(ahead)
            now = queue.now()
            decision = yield from self._ask(True, FOREVER if self.free else max(self.deadline - now, 0))
            if decision:
                return decision
            due = now + decision._wait_ns
            if due > self.deadline:
                raise self._exceeded(decision, due - now)
            was_for_global, self.for_global = (
                self.for_global,
                decision.reason != "paused" and not decision.policy.per_key,
            )
            if self.for_global and not was_for_global:
                continue
            if was_for_global and not self.for_global:
                queue.leave(waiter, global_only=True)
            queue.rest(waiter, due)
            poll = _POLL_OTHER_PROCESSES if queue.backend.spans_processes else None
            yield from sleep_until(due, poll, queue.backend.clock, waiter)

    def _follow(self, ahead: Ahead | None) -> Generator[Step, Decision | None, None]:
        """Wait to reach the front. That takes no timer, unless there is a deadline or another loop to watch."""
        queue, now = self.queue, self.queue.now()
        timed = self.deadline < FOREVER - 1
        own = yield from self._ask(False, FOREVER)
        own_due, watch = now + own._wait_ns, _FIRST_WATCH
        grace_ends = 0 if self.deadline <= now else None
        while ahead := queue.line_up(self.waiter, self.for_global):
            now, due = queue.now(), max(own_due, ahead.due)
            if due > self.deadline or (grace_ends is not None and now_ns() >= grace_ends):
                raise self._exceeded(own, due - now)
            if now >= self.deadline:
                grace_ends = grace_ends or now_ns() + _GRACE_NS
                yield _GRACE_STEP
            else:
                until, poll = self.deadline if timed else None, watch if ahead.may_strand else None
                yield from sleep_until(until, poll, queue.backend.clock, self.waiter)
                watch *= 2

    def _ask(self, consume: bool, max_delay_ns: int) -> Steps:
        decision = yield Ask(consume, max_delay_ns, max(self.deadline - self.queue.now(), _GRACE_NS))
        assert decision is not None
        return decision

    def locked_out(self) -> RateLimitExceeded:
        """For a timeout that passed in waiting for a table's lock."""
        policy = self.queue.backend.policies[0]
        return RateLimitExceeded(make_decision(policy, policy.limit, 0, _GRACE_NS, _GRACE_NS, 0))

    @staticmethod
    def _exceeded(decision: Decision, wait_ns: int) -> RateLimitExceeded:
        """The policy's own refusal, or one for the longer wait that a pause or the line imposes."""
        if wait_ns > decision._wait_ns or decision:
            wait_ns = min(max(wait_ns, 1), FOREVER - 1)
            decision = make_decision(decision.policy, decision.limit, 0, wait_ns, wait_ns, 0)
        return RateLimitExceeded(decision)


def _refund(queue: WaitQueue, decision: Decision) -> None:
    if calls.settle(queue.backend, decision, 0):
        queue.wake(decision._keys)


def wait_in_thread(limiter: LimiterBase, key: Key, cost: Cost, timeout: Seconds | None) -> Decision:
    try:
        return limiter._observe(key, _in_thread(limiter._need_queue(), Call(limiter._backend, key, cost), timeout))
    except RateLimitExceeded as error:
        limiter._observe(key, error.decision)
        raise


async def wait_in_task(limiter: LimiterBase, key: Key, cost: Cost, timeout: Seconds | None) -> Decision:
    try:
        return limiter._observe(key, await _in_task(limiter._need_queue(), Call(limiter._backend, key, cost), timeout))
    except RateLimitExceeded as error:
        limiter._observe(key, error.decision)
        raise


def _in_thread(queue: WaitQueue, call: Call, timeout: Seconds | None) -> Decision:
    waiter = ThreadWaiter(call.keys)
    acquisition = Acquisition(queue, waiter, call, timeout)
    steps, answer = acquisition.steps(), None
    try:
        while True:
            try:
                step = steps.send(answer)
            except StopIteration as finished:
                granted: Decision = finished.value
                return granted
            if isinstance(step, Ask):
                answer = calls.decide(call, Terms(*step))
            elif isinstance(step, Decision):
                _refund(queue, step)
            else:
                waiter.sleep(step)
    except BaseException as error:
        queue.leave(waiter, interrupted=not isinstance(error, RateLimitExceeded))
        steps.close()
        if answer and not answer.delay:  # Ctrl-C came between the grant and the return
            _refund(queue, answer)
        if isinstance(error, LockTimeout):
            raise acquisition.locked_out() from None
        raise


async def _in_task(queue: WaitQueue, call: Call, timeout: Seconds | None) -> Decision:
    waiter = TaskWaiter(call.keys)
    acquisition = Acquisition(queue, waiter, call, timeout)
    steps, answer = acquisition.steps(), None
    try:
        while True:
            try:
                step = steps.send(answer)
            except StopIteration as finished:
                granted: Decision = finished.value
                return granted
            if isinstance(step, Ask):
                answer = await calls.decide_async(call, Terms(*step))
            elif isinstance(step, Decision):
                await calls.settle_async(queue.backend, step, 0)
                queue.wake(waiter.key)
            else:
                await waiter.sleep(step)
    except BaseException as error:
        queue.leave(waiter, interrupted=isinstance(error, KeyboardInterrupt))
        steps.close()
        if isinstance(error, LockTimeout):
            raise acquisition.locked_out() from None
        raise
