"""Sharing round trips among the concurrent calls of an event loop."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from fastlimit.errors import StoreError
from fastlimit.redis.client.loops import LoopConnections, LoopId, loop_id
from fastlimit.redis.client.routing import Steps
from fastlimit.redis.codec import HIT, Request, corrections

# It comes with each call, since a pipeline that kept it would keep its backend's connections open.
Ask = Callable[[Sequence[Request]], Steps[list[Any]]]


class Pipeline:
    """The calls made in one turn of the loop go together, without waiting for any that are under way."""

    def __init__(self, loops: LoopConnections, most_at_once: int) -> None:
        self.loops, self.most_at_once = loops, most_at_once
        self.gathering: dict[LoopId, list[tuple[Request, asyncio.Future[Any]]]] = {}

    def post(self, ask: Ask, request: Request) -> "asyncio.Future[Any]":
        """Cancelling the reply withdraws the request, or refunds it if it is a hit that has been sent."""
        here = loop_id()
        reply = here[1].create_future()
        if (calls := self.gathering.get(here)) is None:
            self.loops.start(self._sending(ask, here), here)
            calls = self.gathering[here] = []
        calls.append((request, reply))
        return reply

    def give_back(self, ask: Ask, request: Request, reply: Any) -> None:
        with suppress(StoreError):
            if request.verb == HIT and request.codec.decision(request, reply):
                for refund in corrections(request, (0,) * len(request.costs), request.codec):
                    self.post(ask, refund)

    def _sending(self, ask: Ask, here: LoopId) -> Steps[None]:
        calls = self.gathering.pop(here)
        try:
            for start in range(0, len(calls), self.most_at_once):
                sent = [call for call in calls[start : start + self.most_at_once] if not call[1].cancelled()]
                replies = yield from ask([request for request, _ in sent])
                for (request, future), reply in zip(sent, replies, strict=True):
                    if future.cancelled():
                        self.give_back(ask, request, reply)
                    else:
                        future.set_result(reply)
        except Exception as error:  # No caller may be left waiting.
            for _, future in calls:
                if not future.done():
                    future.set_exception(error)
