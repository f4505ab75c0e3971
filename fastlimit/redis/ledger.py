"""One limiter's verbs on Redis. Each is written once, as steps that a thread or an event loop runs."""

from collections import defaultdict
from collections.abc import Sequence

from fastlimit._core import FOREVER, Batch, Decision
from fastlimit.policies import Policy
from fastlimit.redis.aio import AsyncRedisLedger
from fastlimit.redis.fallback import Fallback
from fastlimit.redis.names import Names
from fastlimit.redis.resp import Failure, command
from fastlimit.redis.routing import Router, Steps
from fastlimit.redis.script import Era, Request, Ticket, to_settle
from fastlimit.redis.wires import Wires

_KEYS_PER_CALL = 256  # of Redis's; the server does nothing else during a call
_SCAN_STEP = b"1000"


class RedisLedger:
    def __init__(self, era: Era, names: Names, router: Router, wires: Wires, fallback: Fallback) -> None:
        self.era, self.names, self.router, self.wires, self.fallback = era, names, router, wires, fallback
        self.requests_per_call = _KEYS_PER_CALL // len(era.policies)

    @property
    def policies(self) -> tuple[Policy, ...]:
        return self.era.policies

    @property
    def aio(self) -> AsyncRedisLedger:
        return AsyncRedisLedger(self)

    def decide(self, key: bytes, costs: tuple[int, ...], consume: bool, max_delay_ns: int) -> Decision:
        era, names = self.era, self.names.of(key)
        answer = self.wires.run(self.ask_one(era, era.to_decide(names, costs, consume, max_delay_ns)))
        return self.conclude(era, names, answer, key, costs, consume, max_delay_ns)

    def allow_many(self, batch: Batch) -> None:
        self.wires.run(self.allowing(batch))

    def settle(self, decision: Decision, costs: tuple[int, ...]) -> None:
        if request := self.begin_settling(decision, costs):
            self.check(self.wires.run(self.ask_one(self.era, request)))

    def reset(self, key: bytes) -> None:
        self.wires.run(self.resetting(key))

    def clear(self) -> None:
        self.wires.run(self.clearing())

    def update(self, policies: tuple[Policy, ...]) -> None:
        self.era = Era(policies, self.era.clock, as_update=True, after=self.era)
        if self.fallback.local:
            self.fallback.local.update(*policies)

    def stats(self) -> tuple[int, int, int]:
        raise TypeError("stats() is for MemoryStore and SharedStore; for a RedisStore, see the server's INFO")

    def ask_one(self, era: Era, request: Request) -> Steps[bytes | Failure]:
        return self.router.send(self.router.slot(request.names[0]), era.command((request,)))

    def ask(self, era: Era, requests: Sequence[Request]) -> Steps[list[bytes | Failure]]:
        """With one script call for each slot, which keeps in order any requests that share a key."""
        by_slot: defaultdict[int, list[int]] = defaultdict(list)
        if self.router.is_cluster:
            for index, request in enumerate(requests):
                by_slot[self.router.slot(request.names[0])].append(index)
        else:
            by_slot[0].extend(range(len(requests)))
        calls = [(slot, era.command([requests[index] for index in indices])) for slot, indices in by_slot.items()]
        answers: list[bytes | Failure] = [b""] * len(requests)
        for indices, reply in zip(by_slot.values(), (yield from self.router.send_all(calls)), strict=True):
            end, failed = 0, isinstance(reply, Failure)
            for index in indices:
                start, end = end, end + requests[index].answer_size
                answers[index] = reply if failed else reply[start:end]
        return answers

    def conclude(
        self,
        era: Era,
        names: list[bytes],
        answer: bytes | Failure,
        key: bytes,
        costs: tuple[int, ...],
        consume: bool,
        max_delay_ns: int,
    ) -> Decision:
        if isinstance(answer, Failure):
            self.fallback.report(answer)
            return self.fallback.decide(era.policies, key, costs, consume, max_delay_ns)
        return era.decision(Ticket(names, costs, answer), consume)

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
        hits, names_of = batch.requests(), self.names.of
        for start in range(0, len(hits), self.requests_per_call):
            era, chunk = self.era, hits[start : start + self.requests_per_call]
            answers = yield from self.ask(era, [era.to_allow(names_of(key), costs) for key, costs in chunk])
            flags = batch.answers
            for index, answer in enumerate(answers, start):
                if isinstance(answer, Failure):
                    flags[index] = self.conclude(era, [], answer, *hits[index], True, FOREVER).allowed
                else:
                    flags[index] = answer == b"\1"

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
