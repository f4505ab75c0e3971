"""What a limiter asks of its store. Arguments have been checked by the time that they get here."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple, Protocol

from fastlimit._core import Batch, Decision, TableBackend
from fastlimit.clock import ManualClock
from fastlimit.policies import Policy


class Stats(NamedTuple):
    """How full a store is."""

    keys: int
    """Keys held, counting idle ones that have not been reclaimed yet."""
    bytes: int
    overflowed: int
    """Decisions that found the store full."""


class PythonBackend(Protocol):
    """One limiter's state, kept by Python code. The core's TableBackend has the same verbs, but decides in C."""

    @property
    def policies(self) -> tuple[Policy, ...]: ...

    @property
    def aio(self) -> "AsyncBackend": ...

    def allow(self, key: bytes, costs: tuple[int, ...], /) -> bool: ...

    def decide(self, key: bytes, costs: tuple[int, ...], consume: bool, max_delay_ns: int, /) -> Decision:
        """Answer with `make_decision`. A leaky bucket whose delay is over `max_delay_ns` refuses for that long."""

    def allow_many(self, batch: Batch, /) -> None:
        """Decide `batch.requests` in order, into `batch.answers`."""

    def settle(self, decision: Decision, costs: tuple[int, ...], /) -> None:
        """Called at most once for each admitted hit. `decision._ticket` is what `decide` left there."""

    def reset(self, key: bytes, /) -> None: ...

    def clear(self) -> None: ...

    def update(self, policies: tuple[Policy, ...], /) -> None: ...

    def stats(self) -> tuple[int, int, int]: ...


Backend = TableBackend | PythonBackend


class AsyncBackend(Protocol):
    """The same state for an event loop, which none of these may block."""

    async def decide(self, key: bytes, costs: tuple[int, ...], consume: bool, max_delay_ns: int, /) -> Decision: ...

    async def allow_many(self, batch: Batch, /) -> None: ...

    async def settle(self, decision: Decision, costs: tuple[int, ...], /) -> None: ...

    async def reset(self, key: bytes, /) -> None: ...

    async def clear(self) -> None: ...


class Store(ABC):
    """A place for state, with its settings. One store may serve many limiters, each with a backend of its own."""

    __slots__ = ()

    _spans_processes: ClassVar[bool] = False  # then its limiters need a name, and can be pickled

    @abstractmethod
    def _open(self, policies: tuple[Policy, ...], name: str | None, clock: ManualClock | None) -> Backend: ...

    def _reopen(self, policies: tuple[Policy, ...], name: str | None, clock: ManualClock | None) -> Backend:
        """For an unpickled limiter, whose numbers may be out of date."""
        return self._open(policies, name, clock)
