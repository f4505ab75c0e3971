"""Running steps in the calling thread."""

import os
import queue
import socket
import time
import weakref
from typing import Any

import redis

from fastlimit.redis.client.connections import Outcome, Pool, describe, new_connection, watch_for_input
from fastlimit.redis.client.resp import UNANSWERED, UNCONNECTED, UNSENT, Failure, parse
from fastlimit.redis.client.routing import Exchange, Result, Steps

_READ_SIZE = 1 << 16
_MAX_CONNECTIONS = 64  # to each server


class _Connection:
    def __init__(self, step: Exchange) -> None:
        opener = new_connection(redis, step.server, step.timeout)
        try:
            opener.connect()
            self.socket: socket.socket = opener._sock
            opener._sock = None
        finally:
            opener.disconnect()
        self.has_input = watch_for_input(self.socket.fileno())

    def is_usable(self) -> bool:
        return not self.has_input()

    def exchange(self, step: Exchange) -> list[Any]:
        if self.socket.gettimeout() != step.timeout:
            self.socket.settimeout(step.timeout)
        self.socket.sendall(b"".join(step.commands))
        received = b""
        while more := self.socket.recv(_READ_SIZE):
            received += more
            if replies := parse(received, len(step.commands)):
                return replies
        raise ConnectionError("the connection was closed")

    def close(self) -> None:
        self.socket.close()


class ThreadConnections:
    """A store's connections for all threads. A forked child opens its own."""

    def __init__(self) -> None:
        self.pool = Pool[_Connection]()
        weakref.finalize(self, self.pool.close)
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.pool.close()
        # A quick semaphore. Its class is looked up now, as gevent may have replaced it since the import.
        turns: queue.SimpleQueue[None] = queue.SimpleQueue()
        for _ in range(_MAX_CONNECTIONS):
            turns.put(None)
        self.turns, self.process = turns, os.getpid()

    def run(self, steps: Steps[Result]) -> Result:
        if self.process != os.getpid():
            self._start_afresh()
        turns, outcome = self.turns, None
        turns.get()  # with no timeout: a crowd is not an outage, and in an outage those ahead soon give up
        try:
            while True:
                step = steps.send(outcome)
                if isinstance(step, Exchange):
                    outcome = self._exchange(step)
                else:
                    time.sleep(step)
        except StopIteration as finished:
            result: Result = finished.value
            return result
        finally:
            turns.put(None)

    def _exchange(self, step: Exchange) -> Outcome:
        try:
            connection = self.pool.take(step.server)
            if not (connection or step.may_connect):
                return UNCONNECTED
            connection = connection or _Connection(step)
        except Exception as error:  # even a credential provider's own
            return Failure(UNSENT, describe(error, step.server))
        try:
            outcome: Outcome = connection.exchange(step)
        except (OSError, ValueError) as error:
            outcome = Failure(UNANSWERED, describe(error, step.server))
        except BaseException:  # interrupted: the next caller would get this one's reply
            connection.close()
            raise
        self.pool.give_back(step.server, connection, outcome)
        return outcome
