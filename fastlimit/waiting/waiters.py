"""A thread or a task that can sleep and be woken from any thread. A wake-up that comes early is kept."""

from __future__ import annotations

import sys
import threading
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import asyncio

_LOOP_TICK = 0.001  # uvloop does not sleep at all for less than half of this


def _running_loop() -> asyncio.AbstractEventLoop | None:
    """asyncio is slow to load, and no loop runs in a program that has not loaded it."""
    with suppress(KeyError, AttributeError, RuntimeError):
        loop: asyncio.AbstractEventLoop = sys.modules["asyncio"].get_running_loop()
        return loop
    return None


class Waiter:
    __slots__ = ("blocks", "key", "loop")

    key: tuple[bytes, ...]
    loop: asyncio.AbstractEventLoop | None  # that it needs in order to run
    blocks: asyncio.AbstractEventLoop | None  # that cannot run until it has finished

    def wake(self) -> None:
        raise NotImplementedError


class ThreadWaiter(Waiter):
    __slots__ = ("_asleep",)

    def __init__(self, key: tuple[bytes, ...]) -> None:
        self.key, self.loop, self.blocks = key, None, _running_loop()
        self._asleep = threading.Lock()
        self._asleep.acquire()

    def wake(self) -> None:
        with suppress(RuntimeError):  # already woken
            self._asleep.release()

    def sleep(self, seconds: float | None) -> None:
        self._asleep.acquire(timeout=-1 if seconds is None else seconds)


class TaskWaiter(Waiter):
    __slots__ = ("_future", "_woken")

    loop: asyncio.AbstractEventLoop

    def __init__(self, key: tuple[bytes, ...]) -> None:
        if (loop := _running_loop()) is None:
            raise RuntimeError("no running event loop")
        self.key, self.loop, self.blocks = key, loop, None
        self._future: asyncio.Future[None] | None = None
        self._woken = False

    def wake(self) -> None:
        self._woken = True
        if _running_loop() is self.loop:
            self._resume()
        else:
            with suppress(RuntimeError):  # the loop is closed
                self.loop.call_soon_threadsafe(self._resume)

    def _resume(self) -> None:
        if self._future is not None and not self._future.done():
            self._future.set_result(None)

    async def sleep(self, seconds: float | None) -> None:
        if not self._woken:
            self._future = self.loop.create_future()
            timer = None if seconds is None else self.loop.call_later(max(seconds, _LOOP_TICK), self._resume)
            try:
                await self._future
            finally:
                if timer is not None:
                    timer.cancel()
        self._woken = False
