"""The errors that are fastlimit's own. Bad arguments raise TypeError or ValueError."""

import math

from fastlimit._core import Decision


class FastlimitError(Exception):
    """The base of fastlimit's errors."""


class RateLimitExceeded(FastlimitError):
    """A wait could not end within its timeout. Nothing was consumed."""

    def __init__(self, decision: Decision) -> None:
        super().__init__(decision)
        self.decision = decision

    @property
    def retry_after(self) -> float:
        """Seconds; infinity if the cost can never fit."""
        return self.decision.retry_after

    def __str__(self) -> str:
        if self.retry_after == math.inf:
            return f"the cost can never fit {self.decision.policy}"
        return f"{self.decision.policy} is exceeded; retry after {self.retry_after:g} seconds"


class StoreError(FastlimitError):
    """The store could not be opened or could not answer."""


class BatchError(StoreError):
    """The keys of a batch at `indices` could not be decided. The others before `batch.done` were."""

    def __init__(self, message: str, indices: list[int] | None = None) -> None:
        super().__init__(message)
        self.indices = indices or []
