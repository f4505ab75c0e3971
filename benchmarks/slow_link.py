"""A relay on loopback that delays a server's replies. It is a process of its own, so it takes no contender's GIL."""

import multiprocessing
import select
import socket
import time
from collections import deque
from contextlib import contextmanager, suppress

from tests.redis.servers import HOST


@contextmanager
def slow_link(port, delay):
    """Yields the URL that leads to the port."""
    with socket.create_server((HOST, 0)) as listener:
        relay = multiprocessing.get_context("spawn").Process(target=serve, args=(listener, port, delay))
        relay.start()
        try:
            yield f"redis://{HOST}:{listener.getsockname()[1]}"
        finally:
            relay.kill()
            relay.join()


def serve(listener, port, delay):
    routes, held = {}, deque()  # from each socket to where its data goes and how late; replies on their way
    while True:
        timeout = max(held[0][0] - time.monotonic(), 0) if held else None
        for source in select.select([listener, *routes], [], [], timeout)[0]:
            if source is listener:
                client, server = listener.accept()[0], socket.create_connection((HOST, port))
                routes |= {client: (server, 0), server: (client, delay)}
                for end in (client, server):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                continue
            (target, late), data = routes[source], b""
            with suppress(OSError):
                data = source.recv(1 << 16)
            if not data:
                del routes[source]
            elif late:
                held.append((time.monotonic() + late, target, data))
            else:
                target.sendall(data)
        while held and held[0][0] <= time.monotonic():
            _, target, data = held.popleft()
            with suppress(OSError):
                target.sendall(data)
