"""Running steps on an event loop.

They are driven by callbacks rather than by a task. That saves two turns of the loop in each round trip, and nothing
can cancel an exchange half way.
"""

import asyncio
import os
import weakref
from collections import deque
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any

import redis.asyncio

from fastlimit.redis.client.connections import Outcome, Pool, describe, new_connection, watch_for_input
from fastlimit.redis.client.resp import UNANSWERED, UNCONNECTED, UNSENT, Failure, parse
from fastlimit.redis.client.routing import Exchange, Steps

_TICK = 0.001  # seconds; uvloop does not sleep at all for much less
_MAX_EXCHANGES = 32  # at once on a loop, and so connections to each server
_MAX_IDLE_LOOPS = 32  # that keep their connections; one that is dropped unclosed looks just like one between two runs

LoopId = tuple[int, asyncio.AbstractEventLoop]


def loop_id() -> LoopId:
    """The process counts too: a forked child that ran its parent's loop would read the parent's replies."""
    return os.getpid(), asyncio.get_running_loop()


class _Connection(asyncio.Protocol):
    def __init__(self, writer: asyncio.StreamWriter, pool: "Pool[_Connection]") -> None:
        self.writer, self.pool = writer, pool  # a writer closes its transport when it is dropped
        self.transport, self.loop = writer.transport, asyncio.get_running_loop()
        self.has_input = watch_for_input(writer.get_extra_info("socket").fileno())
        self.pending: tuple[Exchange, Callable[[Outcome], None]] | None = None
        self.received, self.deadline, self.watched = b"", 0.0, False
        self.transport.set_protocol(self)

    def is_usable(self) -> bool:
        return not (self.transport.is_closing() or self.has_input())

    def close(self) -> None:
        if not self.loop.is_closed():
            self.transport.abort()

    def exchange(self, step: Exchange, then: Callable[[Outcome], None]) -> None:
        self.pending, self.received, self.deadline = (step, then), b"", monotonic() + step.timeout
        self.transport.write(b"".join(step.commands))
        if not self.watched:  # one timer serves all the exchanges of a busy connection
            self.watched = True
            self.loop.call_later(step.timeout, self._check_deadline)

    def data_received(self, data: bytes) -> None:
        if not self.pending:
            return self.close()
        self.received += data
        try:
            outcome: Outcome | None = parse(self.received, len(self.pending[0].commands))
        except ValueError as error:
            outcome = Failure(UNANSWERED, str(error))
        if outcome:
            self._finish(outcome)

    def connection_lost(self, exc: Exception | None) -> None:
        self._finish(Failure(UNANSWERED, str(exc or "the connection was closed")))

    def _check_deadline(self) -> None:
        left = self.deadline - monotonic()
        self.watched = bool(self.pending and (left > 0 or self.has_input()))  # a late loop is not a late server
        if self.watched:
            self.loop.call_later(max(left, _TICK), self._check_deadline)
        else:
            self._finish(Failure(UNANSWERED, "timed out"))

    def _finish(self, outcome: Outcome) -> None:
        if self.pending:
            (step, then), self.pending = self.pending, None
            self.pool.give_back(step.server, self, outcome)
            then(outcome)


class _Operation:
    """One run of steps. Cancelling `done` stops it once the exchange under way has ended."""

    def __init__(self, steps: Steps[None], state: "_LoopState") -> None:
        self.steps, self.state, self.loop = steps, state, state.loop
        self.done: asyncio.Future[None] = self.loop.create_future()
        state.operations.add(self)

    def advance(self, outcome: Outcome | None = None) -> None:
        if self.done.cancelled():
            return self._end(None)
        try:
            step = self.steps.send(outcome)
        except StopIteration:
            return self._end(None)
        except BaseException as error:
            return self._end(error)
        if not isinstance(step, Exchange):
            self.loop.call_later(step, self.advance)
        elif outcome and self.state.waiting:  # an operation that never ends must not keep its turn
            self.state.waiting.append(partial(self._exchange, step))
            self.state.pass_turn()
        else:
            self._exchange(step)

    def _exchange(self, step: Exchange) -> None:
        if connection := self.state.pool.take(step.server):
            connection.exchange(step, self.advance)
        elif not step.may_connect:
            self.advance(UNCONNECTED)
        else:
            self.connecting = self.loop.create_task(_connect(step, self.state.pool))
            self.connecting.add_done_callback(lambda task: self._connected(task, step))

    def _connected(self, task: "asyncio.Task[_Connection]", step: Exchange) -> None:
        if task.cancelled():  # the loop is shutting down
            self.done.cancel()
            self._end(None)
        elif error := task.exception():
            self.advance(Failure(UNSENT, describe(error, step.server)))
        else:
            task.result().exchange(step, self.advance)

    def _end(self, error: BaseException | None) -> None:
        self.state.operations.discard(self)
        self.state.pass_turn()
        self.steps.close()
        if not self.done.cancelled():
            self.done.set_exception(error) if error else self.done.set_result(None)
        if isinstance(error, KeyboardInterrupt | SystemExit):
            raise error


async def _connect(step: Exchange, pool: Pool[_Connection]) -> _Connection:
    opener = new_connection(redis.asyncio, step.server, step.timeout)
    try:
        await opener.connect()
        connection = _Connection(opener._writer, pool)
        opener._reader = opener._writer = None
    finally:
        await opener.disconnect(nowait=True)
    return connection


class _LoopState:
    """What a store has on one loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop, self.pool = loop, Pool[_Connection]()
        self.operations: set[_Operation] = set()
        self.free_turns = _MAX_EXCHANGES
        self.waiting: deque[Callable[[], None]] = deque()  # with no timeout: a crowd is not an outage

    def in_turn(self, go: Callable[[], None]) -> None:
        if self.free_turns:
            self.free_turns -= 1
            go()
        else:
            self.waiting.append(go)

    def pass_turn(self) -> None:
        if self.waiting:
            self.loop.call_soon(self.waiting.popleft())
        else:
            self.free_turns += 1

    async def close_at_the_end(self) -> AsyncGenerator[None]:
        """A loop finishes async generators when they are dropped and when it shuts down. It has no other such hook."""
        try:
            yield
        finally:
            while self.operations:  # such as refunds for the tasks that shutting down has cancelled
                await asyncio.sleep(_TICK)
            self.pool.close()


class LoopConnections:
    """A store's connections for each event loop."""

    def __init__(self) -> None:
        self.states: dict[LoopId, tuple[_LoopState, Any]] = {}
        weakref.finalize(self, self.states.clear).atexit = False  # before the collector can find open transports

    def start(self, steps: Steps[None]) -> "asyncio.Future[None]":
        """The first step is taken at once, unless many operations are under way."""
        here = loop_id()
        state, _ = self.states.get(here) or self._add(here)
        operation = _Operation(steps, state)
        state.in_turn(operation.advance)
        return operation.done

    def _add(self, here: LoopId) -> tuple[_LoopState, Any]:
        process, loop = here
        # A parent's states stay as they are: closing them would take its sockets out of its own poll.
        idle = [old for owner, old in list(self.states) if owner == process and not old.is_running()]
        for age, old in enumerate(reversed(idle)):
            if old.is_closed() or age >= _MAX_IDLE_LOOPS:
                self.states.pop((process, old), None)
        state = _LoopState(loop)
        closer = state.close_at_the_end()
        with suppress(StopIteration):
            closer.asend(None).send(None)  # to its yield
        return self.states.setdefault(here, (state, closer))
