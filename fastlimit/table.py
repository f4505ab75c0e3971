"""The backend of MemoryStore and SharedStore, which passes calls on to a compiled table."""

from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple, TypeVar

from fastlimit._checks import SECOND, whole
from fastlimit._core import FOREVER, Batch, Decision, LockTimeout, TableBase, now_ns
from fastlimit.backend import Backend, Costs
from fastlimit.clock import ManualClock
from fastlimit.errors import StoreError
from fastlimit.policies import Policy, Rule

DEFAULT_MAX_BYTES = 256 * 2**20

_SHORTEST_NAP_NS = SECOND // 1000
_LONGEST_NAP_NS = SECOND // 20  # less than the tick by which a lock ages

WhenFull = Literal["deny", "allow"]
Result = TypeVar("Result")


class Hooks(NamedTuple):
    """All the Python that a table calls."""

    rule_of: Callable[[Policy], Rule]
    with_numbers: Callable[[Policy, int, int, int], Policy]  # count, period and limit
    error: type[Exception]
    warn: Callable[[str], None]


def _warn(problem: str) -> None:
    import logging

    logging.getLogger("fastlimit").warning(
        "%s; raise max_bytes. This is logged once: stats().overflowed counts on.", problem
    )


HOOKS = Hooks(Policy._rule, Policy._with_numbers, StoreError, _warn)


def check_table_options(max_bytes: int, when_full: WhenFull) -> None:
    whole("max_bytes", max_bytes, 2**12, 2**40)
    if when_full not in ("deny", "allow"):
        raise ValueError(f"when_full must be 'deny' or 'allow', not {when_full!r}")


class TableBackend(Backend):
    """The async verbs let the loop run while a lock is taken, and between the slices of a batch."""

    __slots__ = ("spans_processes", "table")

    def __init__(self, table: TableBase, clock: ManualClock | None, *, spans_processes: bool = False) -> None:
        super().__init__(len(table.policies), clock, direct=table)
        self.table, self.spans_processes = table, spans_processes

    @property
    def policies(self) -> tuple[Policy, ...]:
        return self.table.policies

    def decide(self, key: bytes, costs: Costs, consume: bool, max_delay_ns: int, block_ns: int) -> Decision:
        decision = self.table.decide(key, costs, consume, max_delay_ns, block_ns)
        assert decision is not None
        return decision

    def try_decide(self, key: bytes, costs: Costs, consume: bool, max_delay_ns: int) -> Decision | None:
        return self.table.decide(key, costs, consume, max_delay_ns, 0)

    async def decide_async(self, key: bytes, costs: Costs, consume: bool, max_delay_ns: int, block_ns: int) -> Decision:
        return await _retry(partial(self.try_decide, key, costs, consume, max_delay_ns), block_ns)

    def allow_many(self, batch: Batch) -> None:
        self.table.allow_many(batch, FOREVER)

    async def allow_many_async(self, batch: Batch) -> None:
        while await _retry(partial(self.table.allow_many, batch, 0)) and batch.done < len(batch.answers):
            await _sleep(0)

    def settle(self, decision: Decision, costs: Costs) -> None:
        self.table.settle(decision, costs, FOREVER)

    async def settle_async(self, decision: Decision, costs: Costs) -> None:
        await _retry(partial(self.table.settle, decision, costs, 0))

    def reset(self, key: bytes) -> None:
        self.table.reset(key, FOREVER)

    async def reset_async(self, key: bytes) -> None:
        await _retry(partial(self.table.reset, key, 0))

    def clear(self) -> None:
        self.table.clear(FOREVER)

    async def clear_async(self) -> None:
        await _retry(partial(self.table.clear, 0))

    def update(self, policies: tuple[Policy, ...]) -> None:
        self.table.update(policies)

    def stats(self) -> tuple[int, int, int]:
        return self.table.stats()


async def _retry(attempt: Callable[[], Result | None], block_ns: int = FOREVER) -> Result:
    start = now_ns()
    while (result := attempt()) is None or result is False:
        if (waited := now_ns() - start) >= block_ns:
            raise LockTimeout
        await _sleep(min(max(waited // 4, _SHORTEST_NAP_NS), _LONGEST_NAP_NS))
    return result


async def _sleep(ns: int) -> None:
    import asyncio  # It is slow to load, and many programs never need it.

    await asyncio.sleep(ns / SECOND)
