"""A RedisBackend for event loops, whose concurrent calls share round trips."""

import asyncio
from collections import deque
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fastlimit._core import Batch, Decision
from fastlimit.redis.client.loops import LoopId, loop_id
from fastlimit.redis.client.resp import Failure
from fastlimit.redis.client.routing import Steps
from fastlimit.redis.codec import Codec, Request, Ticket, to_settle

if TYPE_CHECKING:
    from fastlimit.redis.backend import RedisBackend


@dataclass(slots=True)
class _Call:
    request: Request
    charges: tuple[int, ...] | None  # to give back if the caller leaves
    answer: "asyncio.Future[tuple[Codec, bytes | Failure]]"


class AsyncRedisBackend:
    """A call goes at once, unless another is under way. Those that gather meanwhile go together after it."""

    def __init__(self, backend: "RedisBackend") -> None:
        self.backend = backend
        self.lines: dict[LoopId, deque[_Call]] = {}  # only while a call is under way

    async def decide(self, key: bytes, costs: tuple[int, ...], consume: bool, max_delay_ns: int) -> Decision:
        backend = self.backend
        names = backend.names.of(key)
        call = self._post(backend.codec.to_decide(names, costs, consume, max_delay_ns), costs if consume else None)
        try:
            codec, answer = await call.answer
        except asyncio.CancelledError:
            if not call.answer.cancelled():  # it was answered, but had not yet resumed
                self._give_back(call, *call.answer.result())
            raise
        if isinstance(answer, Failure):
            return backend.fallback.decide(answer, codec.policies, key, costs, consume, max_delay_ns)
        return codec.decision(Ticket(names, costs, answer), consume)

    async def allow_many(self, batch: Batch) -> None:
        await self.backend.loops.start(self.backend.allowing(batch))

    async def settle(self, decision: Decision, costs: tuple[int, ...]) -> None:
        if request := self.backend.begin_settling(decision, costs):
            # A decision settles only once, so this must go through even if the caller leaves.
            _, answer = await asyncio.shield(self._post(request).answer)
            self.backend.check(answer)

    async def reset(self, key: bytes) -> None:
        await self.backend.loops.start(self.backend.resetting(key))

    async def clear(self) -> None:
        await self.backend.loops.start(self.backend.clearing())

    def _post(self, request: Request, charges: tuple[int, ...] | None = None, *, first: bool = False) -> _Call:
        _, loop = here = loop_id()
        call = _Call(request, charges, loop.create_future())
        if (line := self.lines.get(here)) is None:
            self.lines[here] = deque((call,))
            self.backend.loops.start(self._sending(here))
        elif first:
            line.appendleft(call)
        else:
            line.append(call)
        return call

    def _sending(self, here: LoopId) -> Steps[None]:
        backend, line, sent = self.backend, self.lines[here], []
        try:
            while line:
                taken = [line.popleft() for _ in range(min(len(line), backend.requests_per_call))]
                codec, sent = backend.codec, [call for call in taken if not call.answer.cancelled()]
                answers = (yield from backend.ask(codec, [call.request for call in sent])) if sent else []
                for call, answer in zip(sent, answers, strict=True):
                    if call.answer.cancelled():
                        self._give_back(call, codec, answer)
                    else:
                        call.answer.set_result((codec, answer))
        except BaseException:  # no caller may be left waiting
            for call in (*sent, *line):
                call.answer.cancel()
            raise
        finally:
            del self.lines[here]

    def _give_back(self, call: _Call, codec: Codec, answer: bytes | Failure) -> None:
        if call.charges and not isinstance(answer, Failure):
            ticket = Ticket(call.request.names, call.charges, answer)
            if codec.decision(ticket, True):
                self._post(to_settle(ticket, (0,) * len(call.charges)), first=True)
