"""Carrying out a wait's steps, in a thread or in a task."""

from contextlib import suppress

from fastlimit import calls
from fastlimit._core import Call, Decision, LimiterBase, LockTimeout
from fastlimit.arguments import Cost, Key
from fastlimit.errors import RateLimitExceeded, StoreError
from fastlimit.waiting.claims import Claim
from fastlimit.waiting.releasing import logging_failure, release_quietly, release_quietly_async
from fastlimit.waiting.sleepers import Sleep, TaskSleeper, ThreadSleeper
from fastlimit.waiting.steps import Decide, Result, Steps, Undo, Wait


def in_thread(limiter: LimiterBase, key: Key, cost: Cost, timeout_ns: int) -> Decision:
    sleeper = ThreadSleeper()
    wait = Wait(limiter._need_queue(), Call(limiter._backend, key, cost), sleeper, timeout_ns)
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


async def in_task(limiter: LimiterBase, key: Key, cost: Cost, timeout_ns: int) -> Decision:
    sleeper = TaskSleeper()
    wait = Wait(limiter._need_queue(), Call(limiter._backend, key, cost), sleeper, timeout_ns)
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
                    with logging_failure():
                        calls.settle(call.backend, decision, 0)
                    release_quietly(limiter, decision)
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
                        with logging_failure():
                            await calls.settle_async(call.backend, decision, 0)
                    finally:
                        await release_quietly_async(limiter, decision)
    except StopIteration as finished:
        result: Result = finished.value
        return result
    finally:
        steps.close()
