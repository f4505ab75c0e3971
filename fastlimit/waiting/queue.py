"""A limiter's waiters in this process: a first-come line for each key."""

import os
import sys
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakSet

from fastlimit._core import WaitQueueBase
from fastlimit.backend import Backend, CallKeys
from fastlimit.clock import reader
from fastlimit.waiting.waiters import Waiter

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

# The heads of the keys' lines also queue here while a per_key=False policy holds them up, or they would all wake
# for each of its permits.
GLOBAL = None

# Reentrant, since a signal handler or the collector (closing a dropped coroutine) may come in while it is held.
_lock = threading.RLock()
_queues: WeakSet["WaitQueue"] = WeakSet()


class Line:
    __slots__ = ("due", "loops", "waiters")

    def __init__(self) -> None:
        self.waiters: OrderedDict[Waiter, None] = OrderedDict()
        self.loops: Counter[AbstractEventLoop] = Counter()
        self.due = 0  # the head sleeps until then; 0 while it is awake

    @property
    def head(self) -> Waiter | None:
        return next(iter(self.waiters), None)

    def add(self, waiter: Waiter) -> None:
        if waiter not in self.waiters:
            self.waiters[waiter] = None
            if waiter.loop:
                self.loops[waiter.loop] += 1

    def discard(self, waiter: Waiter) -> None:
        if waiter in self.waiters:
            del self.waiters[waiter]
            if waiter.loop:
                self.loops[waiter.loop] -= 1
                if self.loops[waiter.loop] <= 0:
                    del self.loops[waiter.loop]

    def wake_head(self) -> None:
        self.due = 0
        if head := self.head:
            head.wake()


class Ahead(NamedTuple):
    """What a waiter knows of those in front of it."""

    due: int  # none of them goes before this
    may_strand: bool  # some depend on an event loop other than its own


class WaitQueue(WaitQueueBase):
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.now: Callable[[], int] = reader(backend.clock)
        self.lines: dict[CallKeys | None, Line] = {}
        self.blocked: set[AbstractEventLoop] = set()  # by a thread's acquire, made from inside them
        with _lock:
            _queues.add(self)

    def holds(self, key: CallKeys) -> bool:
        return key in self.lines or GLOBAL in self.lines

    def line_up(self, waiter: Waiter, for_global: bool) -> Ahead | None:
        """Join the lines that the waiter is not yet in. None means that it is at the front."""
        with _lock:
            self.crowded = True
            if waiter.blocks:
                self.blocked.add(waiter.blocks)
            return self._stand_in(waiter.key, waiter) or (self._stand_in(GLOBAL, waiter) if for_global else None)

    def _stand_in(self, name: CallKeys | None, waiter: Waiter) -> Ahead | None:
        line = self.lines.get(name) or self.lines.setdefault(name, Line())
        line.add(waiter)
        while (head := line.head) is not waiter and head is not None:
            if head.loop is None or (head.loop.is_running() and head.loop not in self.blocked):
                return Ahead(line.due, len(line.loops) > (waiter.loop is not None))
            self.leave(head)  # it cannot take its turn
            head.wake()  # should it ever run again, it joins at the back
        return None

    def rest(self, waiter: Waiter, due: int) -> None:
        """Tell those behind that the waiter, which is at the front, will not go before `due`."""
        with _lock:
            for name in (waiter.key, GLOBAL):
                if (line := self.lines.get(name)) and line.head is waiter:
                    line.due = due

    def leave(self, waiter: Waiter, *, global_only: bool = False, interrupted: bool = False) -> None:
        """`interrupted` finishes whatever an earlier call, cut short at any point, may have left undone."""
        with _lock:
            if waiter.blocks and not global_only:
                self.blocked.discard(waiter.blocks)
            for name in (GLOBAL,) if global_only else (waiter.key, GLOBAL):
                if line := self.lines.get(name):
                    was_head = line.head is waiter
                    line.discard(waiter)
                    if not line.waiters:
                        self.lines.pop(name, None)
                    elif was_head or interrupted:
                        line.wake_head()
            self._note_crowding()

    def wake(self, keys: CallKeys | None) -> None:
        with _lock:
            for name in list(self.lines) if keys is None or len(keys) > 1 else (keys, GLOBAL):
                if line := self.lines.get(name):
                    line.wake_head()

    def _note_crowding(self) -> None:
        self.crowded = bool(self.lines)


def _drop_waiters() -> None:
    """In a forked child, where their threads do not exist."""
    global _lock
    _lock = threading.RLock()
    for queue in list(_queues):
        queue.lines, queue.blocked = {}, set()
        if clock := queue.backend.clock:
            clock._alarms.clear()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_drop_waiters)
