"""A limiter's verbs for asyncio."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar, TypeVarTuple

from fastlimit._checks import SECOND, Seconds
from fastlimit._core import FOREVER, Batch, Decision, TableBackend, key_bytes, now_ns
from fastlimit.arguments import Cost, Costs, Key, Keys
from fastlimit.errors import LockTimeout, StoreError
from fastlimit.waiting.acquire import wait_in_task

if TYPE_CHECKING:
    from fastlimit.limiter import Limiter

_SHORTEST_NAP_NS = SECOND // 1000
_LONGEST_NAP_NS = SECOND // 20  # less than the tick by which a lock ages

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")


class AsyncLimiter:
    """`limiter.aio`: each verb does what the limiter's own does, and never blocks the event loop.

    It belongs to no loop, so any number may share it.
    """

    __slots__ = ("_backend", "_limiter", "_local")

    def __init__(self, limiter: "Limiter") -> None:
        backend = limiter._backend
        self._limiter = limiter
        self._local = isinstance(backend, TableBackend)
        self._backend = _AsyncTable(backend) if isinstance(backend, TableBackend) else backend.aio

    async def allow(self, key: Key = "", cost: Cost = 1) -> bool:
        decision = self._hit_at_once(key, cost)
        return (await self._decide(key, cost, True, FOREVER) if decision is None else decision).allowed

    async def hit(self, key: Key = "", cost: Cost = 1) -> Decision:
        decision = self._hit_at_once(key, cost)
        return await self._decide(key, cost, True, FOREVER) if decision is None else decision

    async def peek(self, key: Key = "", cost: Cost = 1) -> Decision:
        return await self._decide(key, cost, False, FOREVER)

    async def acquire(self, key: Key = "", cost: Cost = 1, timeout: Seconds | None = None) -> Decision:
        return self._limiter._grant(key, cost, timeout) or await wait_in_task(self._limiter, key, cost, timeout)

    async def allow_many(self, keys: Keys, costs: Costs = 1) -> "memoryview[bool]":
        batch = Batch(keys, costs, len(self._limiter.policies))
        await self._backend.allow_many(batch)
        return batch.answers

    async def settle(self, decision: Decision, cost: Cost) -> None:
        costs = self._limiter._claim(decision, cost)
        if costs is not None:
            try:
                await self._backend.settle(decision, costs)
            except (StoreError, asyncio.CancelledError):
                self._limiter._unclaim(decision)
                raise
            self._limiter._changed(decision._key)

    async def reset(self, key: Key = "") -> None:
        await self._backend.reset(key_bytes(key))
        self._limiter._changed(key, forgotten=True)

    async def clear(self) -> None:
        await self._backend.clear()
        self._limiter._changed(None, forgotten=True)

    def _hit_at_once(self, key: Key, cost: Cost) -> Decision | None:
        try:
            return self._limiter._decide(key, cost, True, FOREVER, 0) if self._local else None
        except LockTimeout:
            return None

    async def _decide(
        self, key: Key, cost: Cost, consume: bool, max_delay_ns: int, block_ns: int = FOREVER
    ) -> Decision:
        limiter, backend, key = self._limiter, self._backend, key_bytes(key)
        if isinstance(backend, _AsyncTable):
            return await backend.persist(limiter._decide, key, cost, consume, max_delay_ns, block_ns=block_ns)
        answer = await backend.decide(key, limiter._costs(cost), consume, max_delay_ns)
        return limiter._issue(answer, key, cost, consume)


class _AsyncTable:
    """Calls a table so that the loop runs on while a lock is taken, and between the slices of a batch."""

    def __init__(self, table: TableBackend) -> None:
        self.table = table

    async def persist(
        self, verb: Callable[[*Arguments, int], Result], *arguments: *Arguments, block_ns: int = FOREVER
    ) -> Result:
        start = now_ns()
        while True:
            try:
                return verb(*arguments, 0)
            except LockTimeout:
                if (waited := now_ns() - start) >= block_ns:
                    raise
            await asyncio.sleep(min(max(waited // 4, _SHORTEST_NAP_NS), _LONGEST_NAP_NS) / SECOND)

    async def allow_many(self, batch: Batch) -> None:
        while await self.persist(self.table.allow_many, batch):
            await asyncio.sleep(0)

    async def settle(self, decision: Decision, costs: tuple[int, ...]) -> None:
        await self.persist(self.table.settle, decision, costs)

    async def reset(self, key: bytes) -> None:
        await self.persist(self.table.reset, key)

    async def clear(self) -> None:
        await self.persist(self.table.clear)
