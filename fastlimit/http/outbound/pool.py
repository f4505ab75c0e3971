"""A client's pool of connections, as far as pacing needs to know it: who has a permit but still waits for one."""

import threading
from itertools import islice
from time import monotonic

_GRACE = 0.05  # seconds between a permit and its connection that are not worth correcting


class PoolQueue:
    def __init__(self) -> None:
        self._waiting: dict[object, dict[object, float]] = {}  # by key, each request's time of joining, oldest first
        self._lock = threading.Lock()
        self.is_watched = False  # Some transports have no pool, or never say that a request has its connection.
        self._last_freed = 0.0

    def join(self, key: object, request: object) -> None:
        with self._lock:
            self._waiting.setdefault(key, {})[request] = monotonic()

    def leave(self, key: object, request: object) -> None:
        with self._lock:
            waiting = self._waiting.get(key, {})
            waiting.pop(request, None)
            if not waiting:
                self._waiting.pop(key, None)

    def connection_freed(self) -> None:
        self._last_freed = monotonic()

    def connected_late(self, key: object, request: object) -> bool:
        """Whether a request that has just got its connection had to wait for another to finish with it."""
        self.is_watched = True
        joined = self._waiting.get(key, {}).get(request)
        return joined is not None and joined < self._last_freed and monotonic() - joined > _GRACE

    def is_jammed(self, key: object) -> bool:
        if not (self.is_watched and key in self._waiting):
            return False
        with self._lock:
            return any(monotonic() - joined > _GRACE for joined in islice(self._waiting.get(key, {}).values(), 1))
