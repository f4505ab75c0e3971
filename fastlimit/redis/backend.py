"""One limiter's verbs on Redis. Each is written once, as steps that a thread or an event loop runs."""

import asyncio
from collections.abc import Sequence

from fastlimit._core import Batch, Decision
from fastlimit.backend import Backend
from fastlimit.errors import BatchError, StoreError
from fastlimit.policies import Policy
from fastlimit.redis.client.loops import LoopConnections
from fastlimit.redis.client.resp import Failure, command
from fastlimit.redis.client.routing import Result, Router, Steps, positions
from fastlimit.redis.client.threads import ThreadConnections
from fastlimit.redis.codec import Codec, Request, Ticket, to_settle
from fastlimit.redis.names import Names, hash_tag
from fastlimit.redis.pipeline import Pipeline

_KEYS_PER_CALL = 256  # of Redis's, in one round trip; the server does nothing else during a script
_SCAN_STEP = b"1000"


class RedisBackend(Backend):
    """Raises StoreError when the server cannot answer."""

    spans_processes = True

    def __init__(
        self, codec: Codec, names: Names, router: Router, threads: ThreadConnections, loops: LoopConnections
    ) -> None:
        super().__init__(len(codec.policies), codec.clock)
        self.codec, self.names, self.router, self.threads, self.loops = codec, names, router, threads, loops
        self.requests_per_call = _KEYS_PER_CALL // self.policy_count
        self.pipeline = Pipeline(loops, self.requests_per_call)

    @property
    def policies(self) -> tuple[Policy, ...]:
        return self.codec.policies

    def allow(self, key: bytes, costs: tuple[int, ...]) -> bool:
        return self.run(self.codec.to_allow(self.names.of(key), costs))[1] == b"\1"

    def decide(self, key: bytes, costs: tuple[int, ...], consume: bool, max_delay_ns: int, block_ns: int) -> Decision:
        names = self.names.of(key)
        codec, answer = self.run(self.codec.to_decide(names, costs, consume, max_delay_ns))
        return codec.decision(Ticket(names, costs, answer), consume)

    async def decide_async(
        self, key: bytes, costs: tuple[int, ...], consume: bool, max_delay_ns: int, block_ns: int
    ) -> Decision:
        names = self.names.of(key)
        request = self.codec.to_decide(names, costs, consume, max_delay_ns)
        codec, answer = await self.pipeline.call(self.ask, request, costs if consume else None)
        return codec.decision(Ticket(names, costs, _checked(answer)), consume)

    def allow_many(self, batch: Batch) -> None:
        self.threads.run(self.allowing(batch))

    async def allow_many_async(self, batch: Batch) -> None:
        await self.loops.start(self.allowing(batch))

    def settle(self, decision: Decision, costs: tuple[int, ...]) -> None:
        if costs != decision._ticket.costs:
            self.run(to_settle(decision._ticket, costs))

    async def settle_async(self, decision: Decision, costs: tuple[int, ...]) -> None:
        if costs != decision._ticket.costs:
            # A decision settles only once, so this must go through even if the caller leaves.
            _, answer = await asyncio.shield(self.pipeline.post(self.ask, to_settle(decision._ticket, costs)).answer)
            _checked(answer)

    def reset(self, key: bytes) -> None:
        self.threads.run(self.resetting(key))

    async def reset_async(self, key: bytes) -> None:
        await self.loops.start(self.resetting(key))

    def clear(self) -> None:
        self.threads.run(self.clearing())

    async def clear_async(self) -> None:
        await self.loops.start(self.clearing())

    def update(self, policies: tuple[Policy, ...]) -> None:
        self.codec = Codec(policies, self.clock, as_update=True, after=self.codec)

    def stats(self) -> tuple[int, int, int]:
        raise TypeError("stats() is for MemoryStore and SharedStore; for a RedisStore, see the server's INFO")

    def run(self, request: Request) -> tuple[Codec, bytes]:
        codec, (answer,) = self.threads.run(self.ask([request]))
        return codec, _checked(answer)

    def ask(self, requests: Sequence[Request]) -> Steps[tuple[Codec, list[bytes | Failure]]]:
        """Sends one script call for each hash tag, since any address may lead to a sharded service or a proxy.

        Requests that share a key share a call, which keeps them in order. Also returns the codec that was used.
        """
        router, codec = self.router, self.codec
        if len(requests) == 1:
            reply = yield from router.send(router.slot(requests[0].names[0]), codec.command(requests))
            return codec, codec.answers(requests, reply)
        tags = [hash_tag(request.names[0]) for request in requests]
        shares = {tag: [requests[index] for index in indices] for tag, indices in positions(tags).items()}
        messages = [(router.slot(tag), codec.command(share)) for tag, share in shares.items()]
        replies = yield from router.send_all(messages)
        answers = {tag: iter(codec.answers(shares[tag], reply)) for tag, reply in zip(shares, replies, strict=True)}
        return codec, [next(answers[tag]) for tag in tags]

    def allowing(self, batch: Batch) -> Steps[None]:
        names_of, flags = self.names.of, batch.answers
        while chunk := batch.requests(start := batch.done, self.requests_per_call):
            _, answers = yield from self.ask([self.codec.to_allow(names_of(key), costs) for key, costs in chunk])
            batch.done += len(chunk)
            for index, answer in enumerate(answers, start):
                flags[index] = answer == b"\1"
            if failures := {index: each for index, each in enumerate(answers, start) if isinstance(each, Failure)}:
                raise BatchError(failures[min(failures)].text, list(failures))

    def resetting(self, key: bytes) -> Steps[None]:
        if names := self.names.owned_by(key):
            _checked((yield from self.router.send(self.router.slot(names[0]), command(b"UNLINK", *names))))

    def clearing(self) -> Steps[None]:
        """A server that fails does not keep the others from being cleared."""
        failures = []
        for slot in (yield from self.router.one_slot_per_server()):
            cursor = None
            while cursor != b"0":
                scan = command(b"SCAN", cursor or b"0", b"MATCH", self.names.pattern, b"COUNT", _SCAN_STEP)
                page = yield from self.router.send(slot, scan)
                if isinstance(page, Failure):
                    failures.append(page)
                    break
                cursor, names = page
                unlinks = [(self.router.slot(name), command(b"UNLINK", name)) for name in names]
                failures += [each for each in (yield from self.router.send_all(unlinks)) if isinstance(each, Failure)]
        if failures:
            raise StoreError(failures[0].text)


def _checked(reply: Result | Failure) -> Result:
    if isinstance(reply, Failure):
        raise StoreError(reply.text)
    return reply
