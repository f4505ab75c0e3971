"""Connections, and the two ways to run routing's steps over them: blocking, and awaited.

redis-py opens each connection and logs in. Then the socket is taken from it, so that nothing can send a command
twice. There are as many connections as concurrent exchanges, so a caller never waits for one.
"""

import asyncio
import os
import select
import socket
import sys
import time
import weakref
from collections import defaultdict, deque
from collections.abc import AsyncGenerator
from typing import Any, Generic, TypeVar

import redis
import redis.asyncio

from fastlimit.redis.resp import UNANSWERED, UNSENT, Failure, parse
from fastlimit.redis.routing import Exchange, Result, Steps
from fastlimit.redis.settings import Server

_READ_SIZE = 1 << 16
_ERRORS = (OSError, ValueError, redis.RedisError)


def _connection(flavour: Any, server: Server, timeout: float) -> Any:
    """From `redis` or `redis.asyncio`."""
    options = {**server.options, "protocol": 2, "socket_timeout": timeout, "socket_connect_timeout": timeout}
    if isinstance(server.address, str):
        return flavour.UnixDomainSocketConnection(path=server.address, **options)
    kind = flavour.SSLConnection if server.tls else flavour.Connection
    return kind(host=server.address[0], port=server.address[1], socket_keepalive=True, **options)


def _is_readable(descriptor: int) -> bool:
    if sys.platform == "win32":
        return bool(select.select([descriptor], [], [], 0)[0])
    poll = select.poll()  # select() cannot take a high descriptor
    poll.register(descriptor, select.POLLIN)
    return bool(poll.poll(0))


def _more(received: bytes) -> bytes:
    if not received:
        raise ConnectionError("the server closed the connection")
    return received


def _failure(error: Exception, server: Server, *, sent: bool) -> Failure:
    text = str(error) or type(error).__name__
    if password := server.options.get("password"):  # a server may quote the command that it refuses
        text = text.replace(os.fsdecode(password), "...")
    return Failure(UNANSWERED if sent else UNSENT, text)


class _Wire:
    def __init__(self, server: Server, timeout: float) -> None:
        connection = _connection(redis, server, timeout)
        try:
            connection.connect()
            self.socket: socket.socket = connection._sock
            connection._sock = None
        finally:
            connection.disconnect()
        self.process = os.getpid()

    def is_usable(self) -> bool:
        """An idle connection has nothing to read unless the server has closed it."""
        return self.process == os.getpid() and not _is_readable(self.socket.fileno())

    def exchange(self, step: Exchange) -> list[Any]:
        if self.socket.gettimeout() != step.timeout:
            self.socket.settimeout(step.timeout)
        self.socket.sendall(b"".join(step.commands))
        received = _more(self.socket.recv(_READ_SIZE))
        while (replies := parse(received, len(step.commands))) is None:
            received += _more(self.socket.recv(_READ_SIZE))
        return replies

    def close(self) -> None:
        self.socket.close()


class _AsyncWire:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader, self.writer, self.loop = reader, writer, asyncio.get_running_loop()
        self.descriptor: int = writer.get_extra_info("socket").fileno()

    @classmethod
    async def open(cls, server: Server, timeout: float) -> "_AsyncWire":
        connection = _connection(redis.asyncio, server, timeout)
        try:
            await connection.connect()
            wire = cls(connection._reader, connection._writer)
            connection._reader = connection._writer = None
        finally:
            await connection.disconnect(nowait=True)
        return wire

    def is_usable(self) -> bool:
        return not (self.writer.is_closing() or self.reader.exception() or _is_readable(self.descriptor))

    async def exchange(self, step: Exchange) -> list[Any]:
        self.writer.write(b"".join(step.commands))
        received = b""
        while (replies := parse(received, len(step.commands)) if received else None) is None:
            self.timer = self.loop.call_later(step.timeout, self._time_out, step.timeout)
            try:
                received += _more(await self.reader.read(_READ_SIZE))
            finally:
                self.timer.cancel()
        return replies

    def _time_out(self, timeout: float) -> None:
        if _is_readable(self.descriptor):  # it is the loop that was late, not the server
            self.timer = self.loop.call_later(timeout, self._time_out, timeout)
        else:
            self.reader.set_exception(TimeoutError("timed out"))

    def close(self) -> None:
        if not self.loop.is_closed():
            self.writer.transport.abort()


Wire = TypeVar("Wire", _Wire, _AsyncWire)


class _Pool(Generic[Wire]):
    """Idle connections. A deque's own atomicity is all the locking that threads need."""

    def __init__(self) -> None:
        self.idle: defaultdict[Server, deque[Wire]] = defaultdict(deque)

    def take(self, server: Server) -> Wire | None:
        idle = self.idle[server]
        try:
            while not (wire := idle.pop()).is_usable():
                wire.close()
        except IndexError:
            return None
        return wire

    def give_back(self, server: Server, wire: Wire | None, outcome: list[Any] | Failure | None) -> None:
        """An outcome of None means that the exchange was interrupted."""
        if outcome is None:
            broken = False
        elif isinstance(outcome, Failure):
            broken = True
        else:  # after a failover, the same name may lead to the new primary
            broken = isinstance(outcome[-1], Failure) and outcome[-1].code == "READONLY"
        if wire and outcome and not broken:
            self.idle[server].append(wire)
        elif wire:
            wire.close()
        while broken and (other := self.take(server)):  # or each would have to fail in its turn
            other.close()

    def close(self) -> None:
        for idle in list(self.idle.values()):
            while idle:
                idle.pop().close()


class Wires:
    """A store's connections: one pool for all threads, and one for each event loop."""

    def __init__(self) -> None:
        self.pool = _Pool[_Wire]()
        self.loops: dict[asyncio.AbstractEventLoop, tuple[_Pool[_AsyncWire], AsyncGenerator[None]]] = {}
        weakref.finalize(self, self.pool.close)
        weakref.finalize(self, self.loops.clear).atexit = False

    def run(self, steps: Steps[Result]) -> Result:
        outcome: list[Any] | Failure | None = None
        while True:
            try:
                step = steps.send(outcome)
            except StopIteration as finished:
                result: Result = finished.value
                return result
            if not isinstance(step, Exchange):
                time.sleep(step)
                continue
            wire, outcome = self.pool.take(step.server), None
            try:
                wire = wire or _Wire(step.server, step.timeout)
                outcome = wire.exchange(step)
            except _ERRORS as error:
                outcome = _failure(error, step.server, sent=wire is not None)
            finally:
                self.pool.give_back(step.server, wire, outcome)

    async def run_async(self, steps: Steps[Result]) -> Result:
        loop = asyncio.get_running_loop()
        pool = self.loops[loop][0] if loop in self.loops else await self._pool_for(loop)
        outcome: list[Any] | Failure | None = None
        while True:
            try:
                step = steps.send(outcome)
            except StopIteration as finished:
                result: Result = finished.value
                return result
            if not isinstance(step, Exchange):
                await asyncio.sleep(step)
                continue
            wire, outcome = pool.take(step.server), None
            try:
                wire = wire or await _AsyncWire.open(step.server, step.timeout)
                outcome = await wire.exchange(step)
            except _ERRORS as error:
                outcome = _failure(error, step.server, sent=wire is not None)
            finally:
                pool.give_back(step.server, wire, outcome)

    async def _pool_for(self, loop: asyncio.AbstractEventLoop) -> _Pool[_AsyncWire]:
        for old in list(self.loops):
            if old.is_closed():
                self.loops.pop(old, None)
        pool = _Pool[_AsyncWire]()
        closer = _close_at_the_end(pool)
        self.loops[loop] = pool, closer
        await anext(closer)
        return pool


async def _close_at_the_end(pool: _Pool[_AsyncWire]) -> AsyncGenerator[None]:
    """A loop finishes its async generators when they are dropped and when it shuts down, and has no other such hook."""
    try:
        yield
    finally:
        pool.close()
