"""The verbs' arguments: their types, and checking those that are given ahead of any call."""

from collections.abc import Sequence
from typing import Any, Protocol, SupportsIndex

from fastlimit._core import LimiterBase, check_costs, key_bytes

Key = str | bytes | SupportsIndex
Cost = SupportsIndex | tuple[SupportsIndex, ...]


class Array(Protocol):
    """A NumPy array, or anything like one."""

    def __array__(self) -> object: ...


Keys = Sequence[Key] | Array
BatchCosts = SupportsIndex | Sequence[Cost] | Array


def check_constants(limiter: object, key: Any, cost: Any) -> None:
    """Each may be a callable, whose result can only be checked at the call."""
    if not callable(key):
        key_bytes(key)
    if isinstance(limiter, LimiterBase) and not callable(cost):
        check_costs(limiter._backend, cost)
