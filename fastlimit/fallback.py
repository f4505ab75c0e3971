"""A backend that answers for another when that one fails: a store's `on_error`."""

import asyncio
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic
from typing import Literal, NamedTuple

from fastlimit._checks import SECOND
from fastlimit._core import FOREVER, HIT, Batch, Decision, Terms, make_decision
from fastlimit.backend import Backend, CallKeys, Costs, Name
from fastlimit.errors import BatchError, StoreError
from fastlimit.policies import Policy

OnError = Literal["raise", "allow", "deny", "local"]

_log = logging.getLogger("fastlimit")

_LOG_INTERVAL = 10.0  # seconds
_DENIED_WAIT_NS = SECOND  # This is also how often a waiter asks again.


class _Ticket(NamedTuple):
    """Of a decision that the fallback made. A hit is settled only where it was counted."""

    local: Decision | None = None


class FallbackBackend(Backend):
    def __init__(self, inner: Backend, name: str, on_error: OnError, local: Backend | None) -> None:
        super().__init__(inner.policies, inner.clock)
        self.inner, self.name, self.on_error, self.local = inner, name, on_error, local
        self.spans_processes, self.logged_at = inner.spans_processes, -math.inf

    @property
    def policies(self) -> tuple[Policy, ...]:
        return self.inner.policies

    def allow(self, key: CallKeys, costs: Costs) -> bool:
        try:
            return self.inner.allow(key, costs)
        except StoreError as error:
            return self._decide_instead(error, key, costs).allowed

    def decide(self, key: CallKeys, costs: Costs, terms: Terms) -> Decision:
        try:
            return self.inner.decide(key, costs, terms)
        except StoreError as error:
            return self._decide_instead(error, key, costs, terms)

    async def decide_async(self, key: CallKeys, costs: Costs, terms: Terms) -> Decision:
        try:
            return await self.inner.decide_async(key, costs, terms)
        except StoreError as error:
            return self._decide_instead(error, key, costs, terms)

    def allow_many(self, batch: Batch) -> None:
        while True:
            with self._finishing(batch):
                return self.inner.allow_many(batch)

    async def allow_many_async(self, batch: Batch) -> None:
        while True:
            with self._finishing(batch):
                return await self.inner.allow_many_async(batch)
            await asyncio.sleep(0)  # There may have been no round trip in which the loop could run.

    def settle(self, decision: Decision, costs: Costs) -> None:
        if not self._settled_locally(decision, costs):
            with self._logged():
                self.inner.settle(decision, costs)

    async def settle_async(self, decision: Decision, costs: Costs) -> None:
        if not self._settled_locally(decision, costs):
            with self._logged():
                await self.inner.settle_async(decision, costs)

    def reset(self, name: Name, key: bytes) -> None:
        if self.local:
            self.local.reset(name, key)
        with self._logged():
            self.inner.reset(name, key)

    async def reset_async(self, name: Name, key: bytes) -> None:
        if self.local:
            await self.local.reset_async(name, key)
        with self._logged():
            await self.inner.reset_async(name, key)

    def clear(self) -> None:
        if self.local:
            self.local.clear()
        with self._logged():
            self.inner.clear()

    async def clear_async(self) -> None:
        if self.local:
            await self.local.clear_async()
        with self._logged():
            await self.inner.clear_async()

    def update(self, policies: tuple[Policy, ...]) -> None:
        for backend in filter(None, (self.inner, self.local)):
            backend.update(policies)

    def stats(self) -> tuple[int, int, int]:
        return self.inner.stats()

    def _log(self, error: StoreError) -> None:
        if monotonic() - self.logged_at >= _LOG_INTERVAL:
            self.logged_at = monotonic()
            _log.warning("limiter %r applies on_error=%r: %s", self.name, self.on_error, str(error))

    @contextmanager
    def _logged(self) -> Iterator[None]:
        try:
            yield
        except StoreError as error:
            self._log(error)

    @contextmanager
    def _finishing(self, batch: Batch) -> Iterator[None]:
        try:
            yield
        except BatchError as error:
            first = error.indices[0]
            requests = batch.requests(first, batch.done - first)
            for index in error.indices:
                batch.answers[index] = self._decide_instead(error, *requests[index - first]).allowed

    def _settled_locally(self, decision: Decision, costs: Costs) -> bool:
        ticket = decision._ticket
        if isinstance(ticket, _Ticket) and self.local and ticket.local:
            self.local.settle(ticket.local, costs)
        return isinstance(ticket, _Ticket)

    def _decide_instead(self, error: StoreError, key: CallKeys, costs: Costs, terms: Terms = HIT) -> Decision:
        self._log(error)
        if self.local:
            hit = self.local.decide(key, costs, terms)
            times = hit._wait_ns, round(hit.reset_after * SECOND), hit._delay_ns
            return make_decision(hit.policy, hit.limit, hit.remaining, *times, _Ticket(hit), "store_error")
        policies = self.policies
        for policy, cost in zip(policies, costs, strict=True):
            if cost > policy.limit:
                return make_decision(policy, policy.limit, 0, FOREVER, 0, 0)
        if self.on_error == "deny" and any(costs):
            return make_decision(
                policies[0], policies[0].limit, 0, _DENIED_WAIT_NS, _DENIED_WAIT_NS, 0, None, "store_error"
            )
        least = min(policies, key=lambda policy: policy.limit)
        return make_decision(least, least.limit, least.limit, 0, 0, 0, _Ticket(), "store_error")
