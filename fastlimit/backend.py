"""The interface that every store implements, and that everything above the stores depends on."""

from fastlimit._core import FOREVER, BackendBase, Batch, Decision
from fastlimit.policies import Policy

Costs = tuple[int, ...]  # one for each policy


class Backend(BackendBase):
    """One limiter's counts. Arguments have been checked by the time that they get here.

    A backend that never blocks needs only the verbs that raise NotImplementedError. A backend may wrap another.
    """

    __slots__ = ()

    spans_processes = False  # whether other processes can change the counts

    @property
    def policies(self) -> tuple[Policy, ...]:
        raise NotImplementedError

    def decide(self, key: bytes, costs: Costs, consume: bool, max_delay_ns: int, block_ns: int) -> Decision:
        """Answer with `make_decision`, whose ticket is for `settle`.

        A leaky bucket whose delay is over `max_delay_ns` refuses for that long. A wait for a lock that outlasts
        `block_ns` raises LockTimeout.
        """
        raise NotImplementedError

    def allow_many(self, batch: Batch) -> None:
        """Decide `batch.requests` in order from `batch.done`, into `batch.answers`."""
        raise NotImplementedError

    def settle(self, decision: Decision, costs: Costs) -> None:
        """This is called at most once for each admitted hit."""
        raise NotImplementedError

    def reset(self, key: bytes) -> None:
        raise NotImplementedError

    def clear(self) -> None:
        raise NotImplementedError

    def update(self, policies: tuple[Policy, ...]) -> None:
        raise NotImplementedError

    def stats(self) -> tuple[int, int, int]:
        raise NotImplementedError

    def allow(self, key: bytes, costs: Costs) -> bool:
        return self.decide(key, costs, True, FOREVER, FOREVER).allowed

    def try_decide(self, key: bytes, costs: Costs, consume: bool, max_delay_ns: int) -> Decision | None:
        """None if deciding might block."""
        return None

    async def decide_async(self, key: bytes, costs: Costs, consume: bool, max_delay_ns: int, block_ns: int) -> Decision:
        return self.decide(key, costs, consume, max_delay_ns, block_ns)

    async def allow_many_async(self, batch: Batch) -> None:
        self.allow_many(batch)

    async def settle_async(self, decision: Decision, costs: Costs) -> None:
        self.settle(decision, costs)

    async def reset_async(self, key: bytes) -> None:
        self.reset(key)

    async def clear_async(self) -> None:
        self.clear()
