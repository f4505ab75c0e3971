"""Which server gets a command, and what to do when it will not run it.

These steps do no I/O: they yield what they need, and threads.py or loops.py does it. A command is
sent again only if it is known not to have run.
"""

import random
from collections import defaultdict
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field, replace
from time import monotonic
from typing import Any, TypeVar

from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from fastlimit.redis.resp import UNSENT, Failure, command
from fastlimit.redis.script import with_source
from fastlimit.redis.settings import Address, Server, Settings


@dataclass(slots=True)
class Exchange:
    """Send `commands`. What comes back is the list of their replies, or one Failure for the connection."""

    server: Server
    commands: Sequence[bytes]
    timeout: float


Result = TypeVar("Result")
Steps = Generator[Exchange | float, Any, Result]  # a float asks for a sleep

_MAX_RESENDS = 10
_GUIDES_ASKED = 3  # in one search, which takes a timeout at most
_SEARCH_INTERVAL = 0.1  # seconds


@dataclass(slots=True)
class Rest:
    """Of a server that has failed."""

    until: float
    failure: Failure
    triers: dict[float, object] = field(default_factory=dict)

    def try_end(self, now: float, timeout: float) -> bool:
        """True for one of the threads that ask at once. Should that one vanish, another gets to try in `timeout`."""
        me = object()
        return now >= self.until and self.triers.setdefault((now - self.until) // timeout, me) is me


class Router:
    def __init__(self, settings: Settings, timeout: float) -> None:
        self.settings, self.timeout = settings, timeout
        self.is_cluster = bool(settings.guides) and settings.service is None
        self.servers: dict[Address, Server] = {}
        self.owners: list[Server | None] = [None] * (REDIS_CLUSTER_HASH_SLOTS if self.is_cluster else 1)  # by slot
        if not settings.guides:
            self.owners[0] = settings.server
        self.guides = list(settings.guides)
        self.in_doubt, self.next_search = False, 0.0
        self.resting: dict[Server, Rest] = {}

    def slot(self, name: bytes) -> int:
        return key_slot(name) if self.is_cluster else 0

    def one_slot_per_server(self) -> Steps[list[int]]:
        if self.guides:
            yield from self._search()
        return list({owner: slot for slot, owner in enumerate(self.owners)}.values())

    def send(self, slot: int, message: bytes) -> Steps[Any]:
        """The reply to one command, or a Failure."""
        known = None if self.in_doubt else self.owners[slot]
        server = known or (yield from self._find(slot))
        if isinstance(server, Failure):
            return server
        (reply,) = yield from self._exchange(server, (message,), self.timeout)
        return (yield from self._persist(server, slot, message, reply)) if isinstance(reply, Failure) else reply

    def send_all(self, messages: Sequence[tuple[int, bytes]]) -> Steps[list[Any]]:
        """The same for commands whose order does not matter, with one round trip to each server."""
        replies: list[Any] = [None] * len(messages)
        shares: defaultdict[Server | None, list[int]] = defaultdict(list)
        for index, (slot, _) in enumerate(messages):
            shares[self.owners[slot]].append(index)
        for indices in shares.values():
            server = yield from self._find(messages[indices[0]][0])
            if isinstance(server, Failure):
                for index in indices:
                    replies[index] = server
                continue
            share = yield from self._exchange(server, [messages[index][1] for index in indices], self.timeout)
            for index, reply in zip(indices, share, strict=True):
                replies[index] = yield from self._persist(server, *messages[index], reply)
        return replies

    def _persist(self, server: Server, slot: int, message: bytes, reply: Any) -> Steps[Any]:
        """Follow up a reply which says that the command did not run, but might."""
        preamble: tuple[bytes, ...] = ()
        for _ in range(_MAX_RESENDS):
            if not isinstance(reply, Failure):
                return reply
            if reply.code == "NOSCRIPT":
                message = with_source(message)
            elif reply.code in ("MOVED", "ASK") and self.is_cluster:
                host, _, port = reply.text.split()[2].rpartition(":")
                server, preamble = self._server_at(host, int(port), server), ()
                if reply.code == "ASK":
                    preamble = (command(b"ASKING"),)
                else:
                    self.owners[slot], self.in_doubt = server, True
            elif reply.code == "TRYAGAIN":  # the slot is on its way to another node
                yield self.timeout / _MAX_RESENDS
                server, preamble = self.owners[slot] or server, ()
            elif reply.code in ("READONLY", "CLUSTERDOWN", UNSENT) and self.guides:
                self.in_doubt = True
                successor = yield from self._find(slot)
                if successor is server or isinstance(successor, Failure):
                    break
                server = successor
            else:
                break
            *_, reply = yield from self._exchange(server, (*preamble, message), self.timeout)
        if not isinstance(reply, Failure):
            return reply
        hint = " (for a cluster, add ?cluster=true to the URL)" * (reply.code in ("MOVED", "CROSSSLOT"))
        return Failure(reply.code, f"Redis at {server} failed: {reply.text}{hint}")

    def _exchange(self, server: Server, commands: Sequence[bytes], timeout: float) -> Steps[list[Any]]:
        """A server that failed is left alone for twice as long as it took to. Then one caller tries it."""
        start = monotonic()
        if rest := self.resting.get(server):
            if not rest.try_end(start, timeout):
                return [rest.failure] * len(commands)
            self.resting[server] = Rest(start + timeout, rest.failure)
        replies: list[Any] | Failure = yield Exchange(server, commands, timeout)
        if isinstance(replies, Failure):
            end = monotonic()
            self.resting[server] = Rest(end + 2 * min(end - start, timeout), Failure(UNSENT, replies.text))
            self.in_doubt = bool(self.guides)
            return [replies] * len(commands)
        if rest:
            self.resting.pop(server, None)
        return replies

    def _find(self, slot: int) -> Steps[Server | Failure]:
        failure = None
        if self.owners[slot] is None or (self.in_doubt and monotonic() >= self.next_search):
            failure = yield from self._search()
        return self.owners[slot] or failure or Failure(UNSENT, f"no node of {self.settings} serves slot {slot}")

    def _search(self) -> Steps[Failure | None]:
        """Ask the guides who owns what. If none answers, the last answer stands."""
        service, guides = self.settings.service, self.guides
        question = (b"SENTINEL", b"GET-MASTER-ADDR-BY-NAME", service.encode()) if service else (b"CLUSTER", b"SLOTS")
        self.next_search = monotonic() + self.timeout  # while one caller searches, the rest go on
        asked = sorted(guides, key=lambda guide: (guide in self.resting, random.random()))[:_GUIDES_ASKED]
        for guide in asked:
            (reply,) = yield from self._exchange(guide, (command(*question),), self.timeout / len(asked))
            if reply and not isinstance(reply, Failure):
                self._learn(reply, guide)
                self.in_doubt, self.next_search = False, monotonic() + _SEARCH_INTERVAL
                return None
        return Failure(UNSENT, f"cannot find {self.settings}: {reply.text if reply else 'it is not known there'}")

    def _learn(self, reply: list[Any], guide: Server) -> None:
        if not self.is_cluster:
            self.owners[0] = self._server_at(reply[0].decode(), int(reply[1]), guide)
            return
        guides = {guide.address: guide for guide in self.settings.guides}
        for first, last, *nodes in reply:
            servers = [self._server_at((host or b"").decode(), port, guide) for host, port, *_ in nodes]
            self.owners[first : last + 1] = servers[:1] * (last + 1 - first)
            guides.update((server.address, server) for server in servers)
        self.guides = list(guides.values())

    def _server_at(self, host: str, port: int, named_by: Server) -> Server:
        address = host or named_by.address[0], port
        if self.settings.remap:
            address = self.settings.remap(address)
        return self.servers.setdefault(address, replace(self.settings.server, address=address))
