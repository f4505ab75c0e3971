"""A RedisLedger for event loops, whose concurrent calls share round trips."""

import asyncio
from collections import deque
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fastlimit._core import Batch, Decision
from fastlimit.redis.era import Era, Request, Ticket, to_settle
from fastlimit.redis.loops import Home, home
from fastlimit.redis.resp import Failure
from fastlimit.redis.routing import Steps

if TYPE_CHECKING:
    from fastlimit.redis.ledger import RedisLedger


@dataclass(slots=True)
class _Call:
    request: Request
    charges: tuple[int, ...] | None  # to give back if the caller leaves
    answer: "asyncio.Future[tuple[Era, bytes | Failure]]"


class AsyncRedisLedger:
    """A call goes at once, unless another is under way. Those that gather meanwhile go together after it."""

    def __init__(self, ledger: "RedisLedger") -> None:
        self.ledger = ledger
        self.lines: dict[Home, deque[_Call]] = {}  # only while a call is under way

    async def decide(self, key: bytes, costs: tuple[int, ...], consume: bool, max_delay_ns: int) -> Decision:
        ledger = self.ledger
        names = ledger.names.of(key)
        call = self._post(ledger.era.to_decide(names, costs, consume, max_delay_ns), costs if consume else None)
        try:
            era, answer = await call.answer
        except asyncio.CancelledError:
            if not call.answer.cancelled():  # it was answered, but had not yet resumed
                self._give_back(call, *call.answer.result())
            raise
        if isinstance(answer, Failure):
            return ledger.fallback.decide(answer, era.policies, key, costs, consume, max_delay_ns)
        return era.decision(Ticket(names, costs, answer), consume)

    async def allow_many(self, batch: Batch) -> None:
        await self.ledger.loops.start(self.ledger.allowing(batch))

    async def settle(self, decision: Decision, costs: tuple[int, ...]) -> None:
        if request := self.ledger.begin_settling(decision, costs):
            # A decision settles only once, so this must go through even if the caller leaves.
            _, answer = await asyncio.shield(self._post(request).answer)
            self.ledger.check(answer)

    async def reset(self, key: bytes) -> None:
        await self.ledger.loops.start(self.ledger.resetting(key))

    async def clear(self) -> None:
        await self.ledger.loops.start(self.ledger.clearing())

    def _post(self, request: Request, charges: tuple[int, ...] | None = None, *, first: bool = False) -> _Call:
        _, loop = here = home()
        call = _Call(request, charges, loop.create_future())
        if (line := self.lines.get(here)) is None:
            self.lines[here] = deque((call,))
            self.ledger.loops.start(self._sending(here))
        elif first:
            line.appendleft(call)
        else:
            line.append(call)
        return call

    def _sending(self, here: Home) -> Steps[None]:
        ledger, line, sent = self.ledger, self.lines[here], []
        try:
            while line:
                taken = [line.popleft() for _ in range(min(len(line), ledger.requests_per_call))]
                era, sent = ledger.era, [call for call in taken if not call.answer.cancelled()]
                answers = (yield from ledger.ask(era, [call.request for call in sent])) if sent else []
                for call, answer in zip(sent, answers, strict=True):
                    if call.answer.cancelled():
                        self._give_back(call, era, answer)
                    else:
                        call.answer.set_result((era, answer))
        except BaseException:  # no caller may be left waiting
            for call in (*sent, *line):
                call.answer.cancel()
            raise
        finally:
            del self.lines[here]

    def _give_back(self, call: _Call, era: Era, answer: bytes | Failure) -> None:
        if call.charges and not isinstance(answer, Failure):
            ticket = Ticket(call.request.names, call.charges, answer)
            if era.decision(ticket, True):
                self._post(to_settle(ticket, (0,) * len(call.charges)), first=True)
