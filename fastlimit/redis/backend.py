"""One limiter's verbs on Redis. Each is written once, as steps that a thread or an event loop runs."""

from collections.abc import Sequence

from fastlimit._core import FOREVER, Batch, Decision
from fastlimit.policies import Policy
from fastlimit.redis.aio import AsyncRedisBackend
from fastlimit.redis.client.loops import LoopConnections
from fastlimit.redis.client.resp import Failure, command
from fastlimit.redis.client.routing import Router, Steps, positions
from fastlimit.redis.client.threads import ThreadConnections
from fastlimit.redis.codec import Codec, Request, Ticket, to_settle
from fastlimit.redis.fallback import Fallback
from fastlimit.redis.names import Names, hash_tag

_KEYS_PER_CALL = 256  # of Redis's, in one round trip; the server does nothing else during a script
_SCAN_STEP = b"1000"


class RedisBackend:
    def __init__(
        self,
        codec: Codec,
        names: Names,
        router: Router,
        threads: ThreadConnections,
        loops: LoopConnections,
        fallback: Fallback,
    ) -> None:
        self.codec, self.names, self.router, self.fallback = codec, names, router, fallback
        self.threads, self.loops = threads, loops
        self.requests_per_call = _KEYS_PER_CALL // len(codec.policies)

    @property
    def policies(self) -> tuple[Policy, ...]:
        return self.codec.policies

    @property
    def aio(self) -> AsyncRedisBackend:
        return AsyncRedisBackend(self)

    def allow(self, key: bytes, costs: tuple[int, ...]) -> bool:
        codec = self.codec
        (answer,) = self.threads.run(self.ask(codec, [codec.to_allow(self.names.of(key), costs)]))
        return self.is_allowed(answer, key, costs)

    def is_allowed(self, answer: bytes | Failure, key: bytes, costs: tuple[int, ...]) -> bool:
        if isinstance(answer, Failure):
            return self.fallback.decide(answer, self.policies, key, costs, True, FOREVER).allowed
        return answer == b"\1"

    def decide(self, key: bytes, costs: tuple[int, ...], consume: bool, max_delay_ns: int) -> Decision:
        codec, names = self.codec, self.names.of(key)
        (answer,) = self.threads.run(self.ask(codec, [codec.to_decide(names, costs, consume, max_delay_ns)]))
        if isinstance(answer, Failure):
            return self.fallback.decide(answer, codec.policies, key, costs, consume, max_delay_ns)
        return codec.decision(Ticket(names, costs, answer), consume)

    def allow_many(self, batch: Batch) -> None:
        self.threads.run(self.allowing(batch))

    def settle(self, decision: Decision, costs: tuple[int, ...]) -> None:
        if request := self.begin_settling(decision, costs):
            self.check(*self.threads.run(self.ask(self.codec, [request])))

    def reset(self, key: bytes) -> None:
        self.threads.run(self.resetting(key))

    def clear(self) -> None:
        self.threads.run(self.clearing())

    def update(self, policies: tuple[Policy, ...]) -> None:
        self.codec = Codec(policies, self.codec.clock, as_update=True, after=self.codec)
        if self.fallback.local:
            self.fallback.local.update(*policies)

    def stats(self) -> tuple[int, int, int]:
        raise TypeError("stats() is for MemoryStore and SharedStore; for a RedisStore, see the server's INFO")

    def ask(self, codec: Codec, requests: Sequence[Request]) -> Steps[list[bytes | Failure]]:
        """With one script call for each hash tag, since any address may lead to a sharded service or a proxy.

        Requests that share a key share a call, which keeps them in order.
        """
        router = self.router
        if len(requests) == 1:
            reply = yield from router.send(router.slot(requests[0].names[0]), codec.command(requests))
            return codec.answers(requests, reply)
        tags = [hash_tag(request.names[0]) for request in requests]
        shares = {tag: [requests[index] for index in indices] for tag, indices in positions(tags).items()}
        replies = yield from router.send_all(
            [(router.slot(tag), codec.command(share)) for tag, share in shares.items()]
        )
        answers = {tag: iter(codec.answers(shares[tag], reply)) for tag, reply in zip(shares, replies, strict=True)}
        return [next(answers[tag]) for tag in tags]

    def check(self, reply: object) -> None:
        if isinstance(reply, Failure):
            self.fallback.report(reply)

    def begin_settling(self, decision: Decision, costs: tuple[int, ...]) -> Request | None:
        """A hit is settled where it was counted. Returns what is left for Redis to do."""
        ticket = decision._ticket
        if isinstance(ticket, Ticket):
            return None if costs == ticket.costs else to_settle(ticket, costs)
        if self.fallback.local:
            self.fallback.local.settle(ticket, costs)
        return None

    def allowing(self, batch: Batch) -> Steps[None]:
        names_of, flags = self.names.of, batch.answers
        for start in range(0, len(flags), self.requests_per_call):
            codec, chunk = self.codec, batch.requests(start, self.requests_per_call)
            answers = yield from self.ask(codec, [codec.to_allow(names_of(key), costs) for key, costs in chunk])
            for index, (answer, (key, costs)) in enumerate(zip(answers, chunk, strict=True), start):
                flags[index] = self.is_allowed(answer, key, costs)
            if isinstance(answers[0], Failure):
                yield 0.0  # there may have been no round trip in which an event loop could run

    def resetting(self, key: bytes) -> Steps[None]:
        if self.fallback.local:
            self.fallback.local.reset(key)
        if names := self.names.owned_by(key):
            self.check((yield from self.router.send(self.router.slot(names[0]), command(b"UNLINK", *names))))

    def clearing(self) -> Steps[None]:
        if self.fallback.local:
            self.fallback.local.clear()
        for slot in (yield from self.router.one_slot_per_server()):
            cursor = None
            while cursor != b"0":
                scan = command(b"SCAN", cursor or b"0", b"MATCH", self.names.pattern, b"COUNT", _SCAN_STEP)
                page = yield from self.router.send(slot, scan)
                if isinstance(page, Failure):
                    self.fallback.report(page)
                    break
                cursor, names = page
                unlinks = [(self.router.slot(name), command(b"UNLINK", name)) for name in names]
                for reply in (yield from self.router.send_all(unlinks)):
                    self.check(reply)
