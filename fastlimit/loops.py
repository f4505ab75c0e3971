"""The event loops that a task can sleep on: asyncio's, trio's and Twisted's. None of them is loaded from here."""

import math
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

Resume = Callable[[], object]

_TICK = 0.001  # seconds; uvloop does not sleep at all for less than half of this


class Loop(NamedTuple):
    native: Any

    def is_running(self) -> bool:
        return True

    def call_soon(self, function: Resume) -> None:
        """From any thread. It does nothing if the loop has ended."""
        raise NotImplementedError

    async def sleep(self, seconds: float | None, give: Callable[[Resume], None]) -> None:
        """`give` gets a function that ends the sleep early, if it is called on this loop."""
        raise NotImplementedError


class _Asyncio(Loop):
    __slots__ = ()

    def is_running(self) -> bool:
        return bool(self.native.is_running())

    def call_soon(self, function: Resume) -> None:
        with suppress(RuntimeError):
            self.native.call_soon_threadsafe(function)

    async def sleep(self, seconds: float | None, give: Callable[[Resume], None]) -> None:
        future = self.native.create_future()

        def resume() -> None:
            if not future.done():
                future.set_result(None)

        give(resume)
        timer = None if seconds is None else self.native.call_later(seconds and max(seconds, _TICK), resume)
        try:
            await future
        finally:
            if timer is not None:
                timer.cancel()


class _Trio(Loop):
    __slots__ = ()

    def call_soon(self, function: Resume) -> None:
        with suppress(RuntimeError):
            self.native.run_sync_soon(function)

    async def sleep(self, seconds: float | None, give: Callable[[Resume], None]) -> None:
        trio = sys.modules["trio"]
        with trio.move_on_after(math.inf if seconds is None else seconds) as scope:
            give(scope.cancel)
            await trio.sleep_forever()


class _Twisted(Loop):
    __slots__ = ()

    def is_running(self) -> bool:
        return bool(self.native.running)

    def call_soon(self, function: Resume) -> None:
        self.native.callFromThread(function)

    async def sleep(self, seconds: float | None, give: Callable[[Resume], None]) -> None:
        deferred = sys.modules["twisted.internet.defer"].Deferred()

        def fire() -> None:
            if not deferred.called:
                deferred.callback(None)

        give(lambda: self.native.callLater(0, fire))  # A Deferred would run the task inside whoever woke it.
        timer = None if seconds is None else self.native.callLater(seconds, fire)
        try:
            await deferred
        finally:
            if timer is not None and timer.active():
                timer.cancel()


def running_loop() -> Loop | None:
    """This thread's. No loop runs in a program that has not loaded its library."""
    modules = sys.modules
    if "trio" in modules:  # It comes first, since it can run as a guest of the others.
        with suppress(AttributeError, RuntimeError):
            modules["trio"].lowlevel.current_task()
            return _Trio(modules["trio"].lowlevel.current_trio_token())
    try:
        return _Asyncio(modules["asyncio"].get_running_loop())
    except (KeyError, AttributeError, RuntimeError):
        reactor, threads = modules.get("twisted.internet.reactor"), modules.get("twisted.python.threadable")
    if reactor and threads and (threads.ioThread is None or threads.isInIOThread()):
        return _Twisted(reactor)
    return None


def need_loop() -> Loop:
    if (loop := running_loop()) is None:
        raise RuntimeError("waiting in a coroutine needs a running event loop of asyncio, trio or Twisted")
    return loop


async def sleep(seconds: float) -> None:
    await need_loop().sleep(seconds, lambda resume: None)
