"""A thread or a task that can sleep and be woken from any thread. A wake-up that comes early is kept."""

import threading
from collections.abc import Generator
from contextlib import suppress
from typing import NamedTuple

from fastlimit._checks import SECOND
from fastlimit._core import FOREVER, now_ns
from fastlimit.clock import ManualClock, reader
from fastlimit.loops import Loop, Resume, need_loop, running_loop

_LONGEST_SLEEP = 3600.0
_ALREADY_WOKEN = suppress(RuntimeError)


class Sleep(NamedTuple):
    seconds: float | None  # real ones; None lasts until a wake-up


Sleeps = Generator[Sleep, object, None]
_UNTIL_WOKEN = Sleep(None)


class Sleeper:
    __slots__ = ("blocks", "loop")

    loop: Loop | None  # that it needs in order to run
    blocks: Loop | None  # that cannot run until it has finished

    def wake(self) -> None:
        raise NotImplementedError

    def until(self, time: int, clock: ManualClock | None) -> Sleeps:
        """A wake-up ends this sooner, so the caller must look again afterwards."""
        if time >= FOREVER:
            yield _UNTIL_WOKEN
        elif clock is None:
            yield Sleep(min(max(time - now_ns(), 0) / SECOND, _LONGEST_SLEEP))
        else:
            try:
                clock._alarms[self.wake] = time
                if clock.now_ns < time:
                    yield _UNTIL_WOKEN
            finally:
                clock._alarms.pop(self.wake, None)

    def through(self, time: int, clock: ManualClock | None) -> Sleeps:
        """No wake-up ends this sooner."""
        now = reader(clock)
        while now() < time:
            yield from self.until(time, clock)


class ThreadSleeper(Sleeper):
    __slots__ = ("_asleep",)

    def __init__(self) -> None:
        self.loop, self.blocks = None, running_loop()
        self._asleep = threading.Lock()
        self._asleep.acquire()

    def wake(self) -> None:
        with _ALREADY_WOKEN:
            self._asleep.release()

    def sleep(self, seconds: float | None) -> None:
        self._asleep.acquire(timeout=-1 if seconds is None else seconds)


class TaskSleeper(Sleeper):
    __slots__ = ("_is_woken", "_resume", "_thread")

    loop: Loop

    def __init__(self) -> None:
        self.loop, self.blocks = need_loop(), None
        self._resume: Resume | None = None
        self._is_woken, self._thread = False, threading.get_ident()

    def wake(self) -> None:
        self._is_woken = True
        if threading.get_ident() == self._thread and self.loop.is_running():
            self._end_sleep()
        else:
            self.loop.call_soon(self._end_sleep)

    async def sleep(self, seconds: float | None) -> None:
        try:
            if not self._is_woken:
                await self.loop.sleep(seconds, self._keep)
        finally:
            self._is_woken, self._resume = False, None

    def _keep(self, resume: Resume) -> None:
        self._resume, self._thread = resume, threading.get_ident()

    def _end_sleep(self) -> None:
        if self._resume and self._is_woken:
            self._resume()


def delay_thread(delay_ns: int, clock: ManualClock | None) -> None:
    sleeper = ThreadSleeper()
    for step in sleeper.through(reader(clock)() + delay_ns, clock):
        sleeper.sleep(step.seconds)


async def delay_task(delay_ns: int, clock: ManualClock | None) -> None:
    sleeper = TaskSleeper()
    for step in sleeper.through(reader(clock)() + delay_ns, clock):
        await sleeper.sleep(step.seconds)
