"""A clock for tests, and reading either that or the default one."""

import threading
from collections.abc import Callable
from fractions import Fraction
from typing import Self

from fastlimit._checks import SECOND, Seconds, nanoseconds, whole
from fastlimit._core import ManualClockBase, now_ns

_LAST_NS = 2**63 - 1  # in the year 2262


class ManualClock(ManualClockBase):
    """A clock that stands at `start`, in seconds of Unix time, until it is advanced."""

    def __init__(self, start: Seconds = 0) -> None:
        self._lock = threading.RLock()
        self._alarms: dict[Callable[[], None], int] = {}  # what to call once the time reaches a value
        self._set(whole("start in nanoseconds", nanoseconds("start", start), 0, _LAST_NS))

    def advance(self, seconds: Seconds = 0, *, ns: int = 0) -> None:
        """Move forward by `seconds`, rounded to the nearest nanosecond, plus `ns`, and wake whoever is due."""
        step = nanoseconds("seconds", seconds) + whole("ns", ns, 0, _LAST_NS)
        with self._lock:
            self._set(whole("the time in nanoseconds", self.now_ns + step, 0, _LAST_NS))
        for ring, due in self._alarms.copy().items():
            if due <= self.now_ns:
                ring()

    def __reduce__(self) -> tuple[type[Self], tuple[Fraction]]:
        """A copy starts at the same time, and then moves on its own."""
        return type(self), (Fraction(self.now_ns, SECOND),)

    def __repr__(self) -> str:
        return f"<ManualClock at {self.now_ns} ns>"


def reader(clock: ManualClock | None) -> Callable[[], int]:
    return (lambda: clock.now_ns) if clock else now_ns
