"""A TCP relay in front of a server, which can hold its replies back."""

import socket
import threading
from contextlib import suppress

from tests.redis.servers import HOST


class Relay:
    def __init__(self, port):
        self.port, self.listener = port, socket.create_server((HOST, 0))
        self.address = self.listener.getsockname()
        self.url = "redis://{}:{}".format(*self.address)
        self.replies_pass, self.reply_held = threading.Event(), threading.Event()
        self.replies_pass.set()
        self.sockets, self.threads = [], []

    def __enter__(self):
        self._spawn(self._accept)
        return self

    def __exit__(self, *error):
        self.listener.shutdown(socket.SHUT_RDWR)
        self.threads[0].join()
        self.cut()
        for thread in self.threads:
            thread.join()
        for end in (self.listener, *self.sockets):
            end.close()

    def hold_replies(self):
        self.reply_held.clear()
        self.replies_pass.clear()

    def cut(self):
        """Ends the connections, losing any reply that is held."""
        for end in self.sockets:
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        self.replies_pass.set()

    def _spawn(self, job, *arguments):
        self.threads.append(threading.Thread(target=job, args=arguments, daemon=True))
        self.threads[-1].start()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self.listener.accept()
                server = socket.create_connection((HOST, self.port))
                self.sockets += client, server
                self._spawn(self._copy, client, server, False)
                self._spawn(self._copy, server, client, True)

    def _copy(self, source, target, are_replies):
        with suppress(OSError):
            while data := source.recv(65536):
                if are_replies and not self.replies_pass.is_set():
                    self.reply_held.set()
                    self.replies_pass.wait()
                target.sendall(data)
