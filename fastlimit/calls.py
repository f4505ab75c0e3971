"""A user's calls on a backend, with their arguments checked. The core has `decide` and `try_hit`."""

from fastlimit._core import FOREVER, Decision, check_costs, claim, issue, key_bytes, unclaim
from fastlimit.arguments import Cost, Key
from fastlimit.backend import Backend
from fastlimit.errors import StoreError


async def decide_async(
    backend: Backend, key: Key, cost: Cost, consume: bool = True, max_delay_ns: int = FOREVER, block_ns: int = FOREVER
) -> Decision:
    key = key_bytes(key)
    answer = await backend.decide_async(key, check_costs(backend, cost), consume, max_delay_ns, block_ns)
    return issue(backend, answer, key, cost, consume)


def settle(backend: Backend, decision: Decision, cost: Cost) -> bool:
    """Returns whether there was anything to settle."""
    if costs := claim(backend, decision, cost):
        try:
            backend.settle(decision, costs)
        except StoreError:
            unclaim(decision)
            raise
    return bool(costs)


async def settle_async(backend: Backend, decision: Decision, cost: Cost) -> bool:
    if costs := claim(backend, decision, cost):
        try:
            await backend.settle_async(decision, costs)
        except BaseException:  # The store failed or the task was cancelled.
            unclaim(decision)
            raise
    return bool(costs)
