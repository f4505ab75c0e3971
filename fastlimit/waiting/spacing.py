"""Keeping a leaky bucket's callers apart when they wake late, as they all do after their event loop has stalled."""

from collections.abc import Iterable

from fastlimit._checks import SECOND
from fastlimit._core import now_ns
from fastlimit.waiting.line import LineName

LATE_NS = SECOND // 25  # Anything less is the ordinary lateness of a timer.


class Spacing:
    __slots__ = ("sweep_at", "turns")

    def __init__(self) -> None:
        self.turns: dict[LineName, int] = {}  # the next free one, for each key that is behind its schedule
        self.sweep_at = 0

    def holds(self, names: Iterable[LineName]) -> bool:
        now = self._sweep()
        return any(self.turns.get(name, 0) > now for name in names)

    def turn(self, gaps: dict[LineName, int], planned: int) -> int | None:
        """A new time for a caller to go, after which each key needs its gap. None means that the planned one stands."""
        now = self._sweep()
        turn = max(now if now - planned > LATE_NS else planned, *(self.turns.get(name, 0) for name in gaps))
        if turn == planned:
            return None
        self.turns.update({name: turn + gap for name, gap in gaps.items()})
        return turn

    def _sweep(self) -> int:
        if (now := now_ns()) >= self.sweep_at:
            self.turns = {name: turn for name, turn in self.turns.items() if turn > now}
            self.sweep_at = now + SECOND
        return now
