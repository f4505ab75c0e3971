"""Carrying out a wait's steps, in a thread or in a task."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from fastlimit import calls
from fastlimit._checks import Seconds, nanoseconds
from fastlimit._core import FOREVER, Call, Decision, LimiterBase, LockTimeout
from fastlimit.arguments import Cost, Key
from fastlimit.errors import RateLimitExceeded, StoreError
from fastlimit.waiting.claims import Claim
from fastlimit.waiting.sleepers import Sleep, TaskSleeper, ThreadSleeper
from fastlimit.waiting.steps import Decide, Result, Steps, Undo, Wait


def timeout_ns(timeout: Seconds | None) -> int:
    return FOREVER if timeout is None or timeout == math.inf else min(nanoseconds("timeout", timeout), FOREVER)


def wait_in_thread(limiter: LimiterBase, key: Key, cost: Cost, timeout: Seconds | None) -> Decision:
    sleeper = ThreadSleeper()
    wait = Wait(limiter._need_queue(), Call(limiter._backend, key, cost), sleeper, timeout_ns(timeout))
    try:
        try:
            return limiter._observe(key, _run(limiter, wait, wait.steps()))
        except (RateLimitExceeded, LockTimeout) as error:
            _run(limiter, wait, wait.giving_up(was_interrupted=False))
            refusal = wait.refusal(error)
    except BaseException:
        wait.waiter.has_left = True  # No signal can come before this, so even a second one cannot block the line.
        _run(limiter, wait, wait.giving_up(was_interrupted=True))
        raise
    raise RateLimitExceeded(limiter._observe(key, refusal))


async def wait_in_task(limiter: LimiterBase, key: Key, cost: Cost, timeout: Seconds | None) -> Decision:
    sleeper = TaskSleeper()
    wait = Wait(limiter._need_queue(), Call(limiter._backend, key, cost), sleeper, timeout_ns(timeout))
    try:
        try:
            return limiter._observe(key, await _run_async(limiter, wait, wait.steps()))
        except (RateLimitExceeded, LockTimeout) as error:
            await _run_async(limiter, wait, wait.giving_up(was_interrupted=False))
            refusal = wait.refusal(error)
    except (KeyboardInterrupt, SystemExit, GeneratorExit):  # The task will not run again, so it cannot await.
        wait.waiter.has_left = True
        _run(limiter, wait, wait.giving_up(was_interrupted=True))
        raise
    except BaseException:
        wait.waiter.has_left = True
        await _run_async(limiter, wait, wait.giving_up(was_interrupted=False))
        raise
    raise RateLimitExceeded(limiter._observe(key, refusal))


def log_failure(error: Exception) -> None:
    """In cleaning up, a failure of the store must not hide the caller's own result or error."""
    import logging

    logging.getLogger("fastlimit").warning("a hit could not be given back, and will lapse by itself: %s", str(error))


def _release_quietly(limiter: LimiterBase, decision: Decision) -> None:
    with _logging_failure():
        limiter.release(decision)


async def release_quietly_async(limiter: LimiterBase, decision: Decision) -> None:
    try:
        with _logging_failure():
            await calls.release_async(limiter._backend, decision)
    except BaseException:  # A server still gets a release that is cancelled, but a table that was locked does not.
        _release_quietly(limiter, decision)
        raise
    finally:
        if (queue := limiter._queue) and queue.crowded:
            queue.wake(decision._keys)


def _run(limiter: LimiterBase, wait: Wait, steps: Steps[Result]) -> Result:
    call, sleeper, answer = wait.waiter.call, wait.waiter.sleeper, None
    try:
        while True:
            match step := steps.send(answer):
                case Decide():
                    answer = wait.waiter.answer = calls.decide(call, step.terms)
                case Sleep():
                    assert isinstance(sleeper, ThreadSleeper)
                    sleeper.sleep(step.seconds)
                case Claim((name, key), rank, duration_ns):
                    with suppress(StoreError):  # A claim only makes waiting fairer, and lapses by itself.
                        call.backend.claim(name, key, rank, duration_ns)
                case Undo(decision):
                    with _logging_failure():
                        calls.settle(call.backend, decision, 0)
                    _release_quietly(limiter, decision)
                    wait.queue.wake(call.keys)
    except StopIteration as finished:
        result: Result = finished.value
        return result
    finally:
        steps.close()


async def _run_async(limiter: LimiterBase, wait: Wait, steps: Steps[Result]) -> Result:
    call, sleeper, answer = wait.waiter.call, wait.waiter.sleeper, None
    try:
        while True:
            match step := steps.send(answer):
                case Decide():
                    answer = wait.waiter.answer = await calls.decide_async(call, step.terms)
                case Sleep():
                    assert isinstance(sleeper, TaskSleeper)
                    await sleeper.sleep(step.seconds)
                case Claim((name, key), rank, duration_ns):
                    with suppress(StoreError):
                        await call.backend.claim_async(name, key, rank, duration_ns)
                case Undo(decision):
                    try:
                        with _logging_failure():
                            await calls.settle_async(call.backend, decision, 0)
                    finally:
                        await release_quietly_async(limiter, decision)
    except StopIteration as finished:
        result: Result = finished.value
        return result
    finally:
        steps.close()


@contextmanager
def _logging_failure() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log_failure(error)
