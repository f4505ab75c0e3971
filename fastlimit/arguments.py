"""The types of the verbs' arguments."""

from collections.abc import Sequence
from typing import Protocol, SupportsIndex

Key = str | bytes | SupportsIndex
Cost = SupportsIndex | tuple[SupportsIndex, ...]


class Array(Protocol):
    """A NumPy array, or anything like one."""

    def __array__(self) -> object: ...


Keys = Sequence[Key] | Array
Costs = SupportsIndex | Sequence[Cost] | Array
