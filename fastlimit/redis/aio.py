"""A RedisLedger for event loops, whose concurrent calls share round trips."""

import asyncio
from collections import deque
from typing import TYPE_CHECKING, NamedTuple

from fastlimit._core import Batch, Decision
from fastlimit.redis.resp import Failure
from fastlimit.redis.script import Era, Request, Ticket, to_settle

if TYPE_CHECKING:
    from fastlimit.redis.ledger import RedisLedger

Answer = tuple[Era, bytes | Failure]


class _Call(NamedTuple):
    request: Request
    answer: "asyncio.Future[Answer]"
    charges: tuple[int, ...] | None  # to give back if the caller leaves


class _Line(NamedTuple):
    """One loop's calls that are yet to be sent. It exists only while its courier runs."""

    calls: deque[_Call]
    courier: "asyncio.Task[None]"


class AsyncRedisLedger:
    """A courier task sends whatever has gathered as soon as it is free, so a lone caller waits for nothing.

    It also outlives a caller who is cancelled, and gives back what that one was charged.
    """

    def __init__(self, ledger: "RedisLedger") -> None:
        self.ledger = ledger
        self.lines: dict[asyncio.AbstractEventLoop, _Line] = {}

    async def decide(self, key: bytes, costs: tuple[int, ...], consume: bool, max_delay_ns: int) -> Decision:
        ledger = self.ledger
        names = ledger.names.of(key)
        call = self._post(ledger.era.to_decide(names, costs, consume, max_delay_ns), costs if consume else None)
        try:
            era, answer = await call.answer
        except asyncio.CancelledError:
            if not call.answer.cancelled() and not call.answer.exception():  # answered, but not yet resumed
                self._give_back(call, *call.answer.result())
            raise
        return ledger.conclude(era, names, answer, key, costs, consume, max_delay_ns)

    async def allow_many(self, batch: Batch) -> None:
        await self.ledger.wires.run_async(self.ledger.allowing(batch))

    async def settle(self, decision: Decision, costs: tuple[int, ...]) -> None:
        if request := self.ledger.begin_settling(decision, costs):
            # A decision settles only once, so this must go through even if the caller leaves.
            _, answer = await asyncio.shield(self._post(request).answer)
            self.ledger.check(answer)

    async def reset(self, key: bytes) -> None:
        await self.ledger.wires.run_async(self.ledger.resetting(key))

    async def clear(self) -> None:
        await self.ledger.wires.run_async(self.ledger.clearing())

    def _post(self, request: Request, charges: tuple[int, ...] | None = None, *, first: bool = False) -> _Call:
        loop = asyncio.get_running_loop()
        line = self.lines.get(loop)
        if line is None or line.courier.done():
            line = self.lines[loop] = _Line(line.calls if line else deque(), loop.create_task(self._carry(loop)))
        call = _Call(request, loop.create_future(), charges)
        line.calls.appendleft(call) if first else line.calls.append(call)
        return call

    async def _carry(self, loop: asyncio.AbstractEventLoop) -> None:
        ledger, sent = self.ledger, []
        if loop not in self.lines:  # an eager task factory started this before the call was posted
            await asyncio.sleep(0)
        calls = self.lines[loop].calls
        try:
            while calls:
                taken = [calls.popleft() for _ in range(min(len(calls), ledger.requests_per_call))]
                era, sent = ledger.era, [call for call in taken if not call.answer.cancelled()]
                if sent:
                    answers = await ledger.wires.run_async(ledger.ask(era, [call.request for call in sent]))
                    for call, answer in zip(sent, answers, strict=True):
                        if call.answer.cancelled():
                            self._give_back(call, era, answer)
                        else:
                            call.answer.set_result((era, answer))
        except Exception as error:
            for call in (*sent, *calls):
                if not call.answer.done():
                    call.answer.set_exception(error)
        except asyncio.CancelledError:
            for call in (*sent, *calls):
                call.answer.cancel()
            raise
        finally:
            del self.lines[loop]

    def _give_back(self, call: _Call, era: Era, answer: bytes | Failure) -> None:
        if call.charges and not isinstance(answer, Failure):
            ticket = Ticket(call.request.names, call.charges, answer)
            if era.decision(ticket, True):
                self._post(to_settle(ticket, (0,) * len(call.charges)), first=True)
