"""Giving back a hit's places in cleaning up, where a failure must not hide the caller's own result or error."""

from collections.abc import Iterator
from contextlib import contextmanager

from fastlimit import calls
from fastlimit._core import Decision, LimiterBase


def log_failure(error: Exception) -> None:
    import logging

    logging.getLogger("fastlimit").warning("a hit could not be given back, and will lapse by itself: %s", str(error))


def release_quietly(limiter: LimiterBase, decision: Decision) -> None:
    with logging_failure():
        limiter.release(decision)


async def release_quietly_async(limiter: LimiterBase, decision: Decision) -> None:
    try:
        with logging_failure():
            await calls.release_async(limiter._backend, decision)
    except BaseException:  # A server still gets a release that is cancelled, but a table that was locked does not.
        release_quietly(limiter, decision)
        raise
    finally:
        if (queue := limiter._queue) and queue.crowded:
            queue.wake(decision._keys)


@contextmanager
def logging_failure() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log_failure(error)
