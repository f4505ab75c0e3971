"""What connections have in common, whether a thread or an event loop uses them.

redis-py opens each one and logs in. Then the socket is taken from it, so that nothing can send a command twice.
"""

import os
import select
import ssl
import sys
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar

from fastlimit.redis.client.resp import Failure
from fastlimit.redis.settings import Server

Outcome = list[Any] | Failure  # of an exchange


def new_connection(flavour: Any, server: Server, timeout: float) -> Any:
    """`flavour` is the module redis or redis.asyncio."""
    options = {**server.options, "protocol": 2, "socket_timeout": timeout, "socket_connect_timeout": timeout}
    if isinstance(server.address, str):
        connection = flavour.UnixDomainSocketConnection(path=server.address, **options)
    else:
        kind = flavour.SSLConnection if server.tls else flavour.Connection
        connection = kind(host=server.address[0], port=server.address[1], socket_keepalive=True, **options)
    # twemproxy hangs up on CLIENT SETINFO. Versions of redis-py differ in which of these makes them send it.
    connection.driver_info = connection.lib_name = connection.lib_version = None
    return connection


def watch_for_input(descriptor: int) -> Callable[[], object]:
    """Returns a test that does not wait. An idle connection has input only if the server has closed it."""
    if sys.platform == "win32":
        return lambda: select.select([descriptor], [], [], 0)[0]
    poll = select.poll()  # select() cannot take a high descriptor
    poll.register(descriptor, select.POLLIN)
    return lambda: poll.poll(0)


def describe(error: BaseException, server: Server) -> str:
    if isinstance(error.__context__, ssl.SSLError):  # which redis-py 5 reduces to a number
        error = error.__context__
    text = str(error) or type(error).__name__
    password = server.options.get("password")  # a server may quote the command that it refuses
    return text.replace(os.fsdecode(password), "...") if password else text


class Connection(Protocol):
    def is_usable(self) -> bool: ...

    def close(self) -> None: ...


AnyConnection = TypeVar("AnyConnection", bound=Connection)


class Pool(Generic[AnyConnection]):
    """Idle connections. A deque's own atomicity is all the locking that threads need."""

    def __init__(self) -> None:
        self.idle: defaultdict[Server, deque[AnyConnection]] = defaultdict(deque)

    def take(self, server: Server) -> AnyConnection | None:
        idle = self.idle[server]
        try:
            while not (connection := idle.pop()).is_usable():
                connection.close()
        except IndexError:
            return None
        return connection

    def give_back(self, server: Server, connection: AnyConnection, outcome: Outcome) -> None:
        # After a failover, a new connection to the same name may lead to the new primary.
        if isinstance(outcome, Failure) or "READONLY" in [reply.code for reply in outcome if type(reply) is Failure]:
            connection.close()
            self.drop(server)  # or each of the others would have to fail in its turn
        else:
            self.idle[server].append(connection)

    def drop(self, server: Server) -> None:
        while connection := self.take(server):
            connection.close()

    def close(self) -> None:
        for server in list(self.idle):
            self.drop(server)
