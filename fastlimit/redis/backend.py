"""One limiter's verbs on Redis. Each is written once, as steps that a thread or an event loop runs."""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import Any

from fastlimit._core import FOREVER, Batch, Decision, Terms
from fastlimit.backend import Backend, CallKeys, Costs, Name
from fastlimit.errors import BatchError, StoreError
from fastlimit.policies import Policy
from fastlimit.redis.client.commands import Failure, command
from fastlimit.redis.client.loops import LoopConnections
from fastlimit.redis.client.routing import Router, Steps
from fastlimit.redis.client.threads import ThreadConnections
from fastlimit.redis.codec import ALLOW, FETCH, HIT, PEEK, Codec, Request, corrections, failure, undoing, verdict
from fastlimit.redis.earlier import ask_with_earlier
from fastlimit.redis.names import label_of
from fastlimit.redis.pipeline import Pipeline

_VALUES_PER_TRIP = 256
_SCAN_STEP = b"1000"
# Some proxies place a script by its first name, so this gets the same names as a decision. It skips the global ones.
_RESET = b"for i = ARGV[1] + 1, #KEYS do redis.call('UNLINK', KEYS[i]) end return 1"


class RedisBackend(Backend):
    """Raises StoreError when the server cannot answer."""

    spans_processes = True

    def __init__(self, codec: Codec, router: Router, threads: ThreadConnections, loops: LoopConnections) -> None:
        super().__init__(codec.layout.policies, codec.clock)
        self.first_codec, self.router, self.threads, self.loops = codec, router, threads, loops
        self.requests_per_trip = _VALUES_PER_TRIP // self.policy_count
        self.pipeline = Pipeline(loops, self.requests_per_trip, router.timeout)

    @property
    def policies(self) -> tuple[Policy, ...]:
        return self.first_codec.layout.policies

    def codec(self) -> Codec:
        codec = self.first_codec
        while codec.lapses_at != FOREVER and codec.lapses_at <= codec.now():
            codec = codec.successor
        return codec

    def allow(self, key: CallKeys, costs: Costs) -> bool:
        return verdict(self.threads.run(self.ask([Request(self.codec(), ALLOW, label_of(key[0]), costs)]))[0])

    def decide(self, key: CallKeys, costs: Costs, terms: Terms) -> Decision:
        request = Request(
            self.codec(), HIT if terms.consume else PEEK, label_of(key[0]), costs, terms.max_delay_ns, key
        )
        return request.codec.decision(request, self.threads.run(self.ask([request]))[0])

    async def decide_async(self, key: CallKeys, costs: Costs, terms: Terms) -> Decision:
        request = Request(
            self.codec(), HIT if terms.consume else PEEK, label_of(key[0]), costs, terms.max_delay_ns, key
        )
        reply = self.pipeline.post(self.ask, request)
        try:
            return request.codec.decision(request, await reply)
        except asyncio.CancelledError:
            if not reply.cancelled():  # It was answered, but had not yet resumed.
                for refund in undoing(request, reply.result()):
                    self.pipeline.post(self.ask, refund)
            raise

    def allow_many(self, batch: Batch) -> None:
        self.threads.run(self.allowing(batch))

    async def allow_many_async(self, batch: Batch) -> None:
        await self.loops.run(self.allowing(batch))

    def settle(self, decision: Decision, costs: Costs) -> None:
        if requests := corrections(decision._ticket, costs, self.codec()):
            for reply in self.threads.run(self.ask(requests)):
                verdict(reply)

    async def settle_async(self, decision: Decision, costs: Costs) -> None:
        requests = corrections(decision._ticket, costs, self.codec())
        # A decision settles only once, so this must go through even if the caller leaves.
        for reply in [self.pipeline.post(self.ask, request) for request in requests]:
            verdict(await asyncio.shield(reply))

    def reset(self, name: Name, key: bytes) -> None:
        self.threads.run(self.resetting(key))

    async def reset_async(self, name: Name, key: bytes) -> None:
        await self.loops.run(self.resetting(key))

    def clear(self) -> None:
        self.threads.run(self.clearing())

    async def clear_async(self) -> None:
        await self.loops.run(self.clearing())

    def update(self, policies: tuple[Policy, ...]) -> None:
        codec = self.codec()
        self.first_codec = Codec(codec.layout.updated(policies, codec.now()), self.clock)

    def stats(self) -> tuple[int, int, int]:
        raise TypeError("stats() is for MemoryStore and SharedStore; for a RedisStore, see the server's INFO")

    def ask(self, requests: Sequence[Request]) -> Steps[list[Any]]:
        """Each request is a script call of its own, since any address may lead to a sharded service or a proxy."""
        slot = self.router.slot
        messages = [(slot(each.codec.tag or each.label), each.codec.command(each)) for each in requests]
        replies = yield from self.router.send(messages)
        if FETCH in replies:
            indices = [index for index, reply in enumerate(replies) if reply == FETCH]
            seeded = yield from ask_with_earlier(self.router, [requests[index] for index in indices])
            for index, reply in zip(indices, seeded, strict=True):
                replies[index] = reply
        return replies

    def allowing(self, batch: Batch) -> Steps[None]:
        while chunk := batch.requests(start := batch.done, self.requests_per_trip):
            codec = self.codec()
            # A key that had to be asked for twice would lose its turn at a global budget.
            ask = partial(ask_with_earlier, self.router) if codec.tag and any(codec.layout.look_until) else self.ask
            replies = yield from ask([Request(codec, ALLOW, label_of(key[0]), costs) for key, costs in chunk])
            batch.done += len(chunk)
            batch.answers.cast("B")[start : batch.done] = bytes([reply == 1 for reply in replies])
            if failed := [index for index, reply in enumerate(replies, start) if reply not in (0, 1)]:
                raise BatchError(str(failure(replies[failed[0] - start])), failed)

    def resetting(self, key: bytes) -> Steps[None]:
        """The earlier values go first, or a call in between would bring them back."""
        layout, label = self.codec().layout, label_of(key)
        own = [count for count in layout.counts if not count.rule.is_global]
        earlier = {label.join(pattern) for count in own for pattern in layout.earlier(count)}
        _check((yield from self.router.send([self.router.on(name, b"UNLINK") for name in earlier])))
        names = [label.join(pattern) for pattern in sorted(layout.patterns, key=len)]
        reset = command(b"EVAL", _RESET, b"%d" % len(names), *names, b"%d" % (len(names) - len(own)))
        _check((yield from self.router.send([(self.router.slot(names[0]), reset)])))

    def clearing(self) -> Steps[None]:
        """A server that fails does not keep the others from being cleared."""
        names, replies = self.first_codec.layout.names, []
        for slot in (yield from self.router.one_slot_per_server()):
            cursor = b""
            while cursor != b"0":
                scan = command(b"SCAN", cursor or b"0", b"MATCH", names.glob, b"COUNT", _SCAN_STEP)
                match (yield from self.router.send([(slot, scan)])):
                    case [[bytes(cursor), list(page)]] if all(type(name) is bytes for name in page):
                        unlinks = [self.router.on(name, b"UNLINK") for name in page if name.startswith(names.stems)]
                        replies += [each for each in (yield from self.router.send(unlinks)) if type(each) is not int]
                    case [other]:
                        replies.append(other if isinstance(other, Failure) else None)
                        break
        _check(replies)
        if (yield from self.router.is_one_node_of_several()):
            raise StoreError("only one node of a cluster was cleared; add ?cluster=true to the URL")


def _check(replies: list[Any]) -> None:
    for reply in replies:
        if type(reply) is not int:
            raise failure(reply)
