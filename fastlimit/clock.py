"""A clock for tests, and reading either that or the default one."""

from collections.abc import Callable
from fractions import Fraction
from typing import Self

from fastlimit._checks import SECOND, Seconds, nanoseconds, whole
from fastlimit._core import ManualClockBase, now_ns

_LAST_NS = 2**63 - 1  # in the year 2262


def _check_step(seconds: Seconds, ns: int, now: int) -> int:
    step = nanoseconds("seconds", seconds) + whole("ns", ns, 0, _LAST_NS)
    return whole("the time in nanoseconds", now + step, 0, _LAST_NS) - now


class ManualClock(ManualClockBase):
    """A clock that stands at `start`, in seconds of Unix time, until it is advanced."""

    def __init__(self, start: Seconds = 0) -> None:
        super().__init__(_check_step)
        self.advance(ns=whole("start in nanoseconds", nanoseconds("start", start), 0, _LAST_NS))

    def __reduce__(self) -> tuple[type[Self], tuple[Fraction]]:
        """A copy starts at the same time, and then moves on its own."""
        return type(self), (Fraction(self.now_ns, SECOND),)

    def __repr__(self) -> str:
        return f"<ManualClock at {self.now_ns} ns>"


def reader(clock: ManualClock | None) -> Callable[[], int]:
    return (lambda: clock.now_ns) if clock else now_ns
