"""The default store."""

from dataclasses import dataclass
from typing import Literal

from fastlimit._checks import whole
from fastlimit._core import MemoryBackend
from fastlimit.clock import ManualClock
from fastlimit.policies import Policy
from fastlimit.store import Backend, Store

DEFAULT_MAX_BYTES = 256 * 2**20

WhenFull = Literal["deny", "allow"]


def check_table_options(max_bytes: int, when_full: WhenFull) -> None:
    whole("max_bytes", max_bytes, 2**12, 2**40)
    if when_full not in ("deny", "allow"):
        raise ValueError(f"when_full must be 'deny' or 'allow', not {when_full!r}")


@dataclass(frozen=True, slots=True)
class MemoryStore(Store):
    """State in this process, for all its threads. A forked child has its own copy.

    `max_bytes` bounds each limiter. When there is no room for a new key it is refused, or with
    `when_full="allow"` admitted uncounted; a key that still owes is never forgotten.
    """

    max_bytes: int = DEFAULT_MAX_BYTES
    when_full: WhenFull = "deny"

    def __post_init__(self) -> None:
        check_table_options(self.max_bytes, self.when_full)

    def _open(self, policies: tuple[Policy, ...], name: str | None, clock: ManualClock | None) -> Backend:
        label = f"the MemoryStore of limiter {name or policies!r}"
        return MemoryBackend(policies, clock, self.max_bytes, self.when_full == "allow", label)
