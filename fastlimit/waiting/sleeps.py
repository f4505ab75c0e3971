"""Times on a limiter's clock as sleeps for a waiter: real seconds, or None to sleep until woken."""

from collections.abc import Generator

from fastlimit._checks import SECOND
from fastlimit._core import now_ns
from fastlimit.clock import ManualClock, reader
from fastlimit.waiting.waiters import Waiter

_MAX_SLEEP = 3600.0

Sleeps = Generator[float | None, object, None]


def sleep_until(until: int | None, at_most: float | None, clock: ManualClock | None, waiter: Waiter) -> Sleeps:
    """Until the clock shows `until`, `at_most` real seconds pass, or a wake-up comes: so look again afterwards."""
    at_most = at_most and min(at_most, _MAX_SLEEP)
    if until is None:
        yield at_most
    elif clock is None:
        yield min(max(until - now_ns(), 0) / SECOND, at_most or _MAX_SLEEP)
    else:
        try:
            clock._alarms[waiter.wake] = until
            if clock.now_ns < until:
                yield at_most
        finally:
            clock._alarms.pop(waiter.wake, None)


def sleeps_through(delay_ns: int, clock: ManualClock | None, waiter: Waiter) -> Sleeps:
    """A leaky bucket's delay, which no wake-up cuts short."""
    now = reader(clock)
    release = now() + delay_ns
    while now() < release:
        yield from sleep_until(release, None, clock, waiter)
