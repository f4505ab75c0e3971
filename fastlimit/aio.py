"""A limiter's verbs for asyncio."""

from fastlimit import calls
from fastlimit._checks import Seconds
from fastlimit._core import Batch, Decision, LimiterBase, key_bytes, try_hit
from fastlimit.arguments import BatchCosts, Cost, Key, Keys
from fastlimit.waiting.acquire import wait_in_task


class AsyncLimiter:
    """`limiter.aio`: each verb does what the limiter's own does, and never blocks the event loop.

    It belongs to no loop, so any number may share it.
    """

    __slots__ = ("_backend", "_limiter")

    def __init__(self, limiter: LimiterBase) -> None:
        self._limiter, self._backend = limiter, limiter._backend

    async def allow(self, key: Key = "", cost: Cost = 1) -> bool:
        decision = try_hit(self._backend, key, cost)
        return (await calls.decide_async(self._backend, key, cost) if decision is None else decision).allowed

    async def hit(self, key: Key = "", cost: Cost = 1) -> Decision:
        decision = try_hit(self._backend, key, cost)
        return await calls.decide_async(self._backend, key, cost) if decision is None else decision

    async def peek(self, key: Key = "", cost: Cost = 1) -> Decision:
        return await calls.decide_async(self._backend, key, cost, consume=False)

    async def acquire(self, key: Key = "", cost: Cost = 1, timeout: Seconds | None = None) -> Decision:
        limiter = self._limiter
        return limiter._try_acquire(key, cost, timeout) or await wait_in_task(limiter._need_queue(), key, cost, timeout)

    async def allow_many(self, keys: Keys, costs: BatchCosts = 1) -> "memoryview[bool]":
        batch = Batch(keys, costs, self._backend.policy_count)
        await self._backend.allow_many_async(batch)
        return batch.answers

    async def settle(self, decision: Decision, cost: Cost) -> None:
        if await calls.settle_async(self._backend, decision, cost):
            wake(self._limiter, decision._key)

    async def reset(self, key: Key = "") -> None:
        await self._backend.reset_async(key_bytes(key))
        wake(self._limiter, key, forgotten=True)

    async def clear(self) -> None:
        await self._backend.clear_async()
        wake(self._limiter, None, forgotten=True)


def wake(limiter: LimiterBase, key: Key | None, *, forgotten: bool = False) -> None:
    """Make the key's waiters, or all waiters, look again after a change to the counts."""
    if queue := limiter._queue:
        queue.wake(None if key is None else key_bytes(key), unpause=forgotten)
