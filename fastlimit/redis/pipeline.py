"""Sharing round trips among the concurrent calls of an event loop."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fastlimit.redis.client.loops import LoopConnections, LoopId, loop_id
from fastlimit.redis.client.resp import Failure
from fastlimit.redis.client.routing import Steps
from fastlimit.redis.codec import Codec, Request, Ticket, to_settle

# It comes with each call, since a pipeline that kept it would keep its backend's connections open.
Ask = Callable[[Sequence[Request]], Steps[tuple[Codec, list[bytes | Failure]]]]


@dataclass(slots=True)
class _Call:
    request: Request
    charges: tuple[int, ...] | None  # to give back if the caller leaves
    answer: "asyncio.Future[tuple[Codec, bytes | Failure]]"


class Pipeline:
    """A call goes at once, unless another is under way. Those that gather meanwhile go together after it."""

    def __init__(self, loops: LoopConnections, most_at_once: int) -> None:
        self.loops, self.most_at_once = loops, most_at_once
        self.lines: dict[LoopId, deque[_Call]] = {}  # only while a call is under way

    async def call(self, ask: Ask, request: Request, charges: tuple[int, ...] | None) -> tuple[Codec, bytes | Failure]:
        call = self.post(ask, request, charges)
        try:
            return await call.answer
        except asyncio.CancelledError:
            if not call.answer.cancelled():  # It was answered, but had not yet resumed.
                self._give_back(ask, call, *call.answer.result())
            raise

    def post(self, ask: Ask, request: Request, charges: tuple[int, ...] | None = None, *, first: bool = False) -> _Call:
        _, loop = here = loop_id()
        call = _Call(request, charges, loop.create_future())
        if (line := self.lines.get(here)) is None:
            self.lines[here] = deque((call,))
            self.loops.start(self._sending(ask, here))
        elif first:
            line.appendleft(call)
        else:
            line.append(call)
        return call

    def _sending(self, ask: Ask, here: LoopId) -> Steps[None]:
        line, sent = self.lines[here], []
        try:
            while line:
                taken = [line.popleft() for _ in range(min(len(line), self.most_at_once))]
                if sent := [call for call in taken if not call.answer.cancelled()]:
                    codec, answers = yield from ask([call.request for call in sent])
                    for call, answer in zip(sent, answers, strict=True):
                        if call.answer.cancelled():
                            self._give_back(ask, call, codec, answer)
                        else:
                            call.answer.set_result((codec, answer))
        except BaseException:  # No caller may be left waiting.
            for call in (*sent, *line):
                call.answer.cancel()
            raise
        finally:
            del self.lines[here]

    def _give_back(self, ask: Ask, call: _Call, codec: Codec, answer: bytes | Failure) -> None:
        if call.charges and not isinstance(answer, Failure):
            ticket = Ticket(call.request.names, call.charges, answer)
            if codec.decision(ticket, consume=True):
                self.post(ask, to_settle(ticket, (0,) * len(call.charges)), first=True)
