"""The Limiter. Its hot verbs (allow, hit, peek, allow_many and acquire) are inherited from the core."""

from collections.abc import Callable

from fastlimit import calls
from fastlimit._checks import Seconds, nanoseconds
from fastlimit._core import Decision, LimiterBase, adopt_methods, key_bytes
from fastlimit.aio import AsyncLimiter, wake
from fastlimit.arguments import Cost, Key
from fastlimit.backend import Backend
from fastlimit.clock import ManualClock
from fastlimit.memory import MemoryStore
from fastlimit.policies import Policy, check_update, gather
from fastlimit.store import Stats, Store
from fastlimit.throttle import Throttle
from fastlimit.urls import store_from_url
from fastlimit.waiting.acquire import wait_in_thread
from fastlimit.waiting.queue import WaitQueue

_DEFAULT_STORE = MemoryStore()

_Pickled = tuple[tuple[Policy, ...], str | None, Store, ManualClock | None]


class Limiter(LimiterBase):
    """Holds each key to all of its policies. Safe from any thread, event loop or forked child.

    Use `allow` for a quick yes or no, `hit` to learn what remains and when to retry, `peek` to ask without
    consuming, `allow_many` for a batch, and `acquire` or `throttle` to wait rather than be refused. `aio` has
    the awaitable verbs. A string stands for a SlidingLog of each rate in it.
    """

    __slots__ = ("__weakref__", "_aio", "_name", "_store")

    def __init__(
        self,
        *policies: Policy | str,
        name: str | None = None,
        store: Store | str | None = None,
        clock: ManualClock | None = None,
    ) -> None:
        if not isinstance(name, str | None):
            raise TypeError(f"name must be a string, not {type(name).__name__}")
        if not isinstance(clock, ManualClock | None):
            raise TypeError(f"clock must be a ManualClock, not {type(clock).__name__}")
        if isinstance(store, str):
            store = store_from_url(store)
        if not isinstance(store, Store | None):
            raise TypeError(f"store must be a store such as MemoryStore(), or a URL, not {type(store).__name__}")
        if store and store._spans_processes and not name:
            raise ValueError(f"a limiter on a {type(store).__name__} needs a name=, by which other processes find it")
        self._attach((store or _DEFAULT_STORE)._open(gather(policies), name, clock), name, store)

    def _attach(self, backend: Backend, name: str | None, store: Store | None) -> None:
        self._bind(backend, WaitQueue, wait_in_thread)
        self._name, self._store = name, store
        self._aio: AsyncLimiter | None = None

    @property
    def policies(self) -> tuple[Policy, ...]:
        """The policies in force."""
        return self._backend.policies

    @property
    def name(self) -> str | None:
        return self._name

    @property
    def aio(self) -> AsyncLimiter:
        """The same limiter, with verbs to await."""
        if self._aio is None:
            self._aio = AsyncLimiter(self)
        return self._aio

    def throttle(
        self,
        *,
        key: Key | Callable[..., Key] = "",
        cost: Cost | Callable[..., Cost] = 1,
        timeout: Seconds | None = None,
    ) -> Throttle:
        """`acquire` as a decorator, or as a `with` or `async with` block that yields the Decision.

        On a function, `key` and `cost` may be callables of its arguments.
        """
        return Throttle(self, key, cost, timeout)

    def pause(self, key: Key = "", *, seconds: Seconds) -> None:
        """Hold back this process's `acquire`s on the key, as for an upstream Retry-After. Never shortens a pause."""
        self._need_queue().pause(key_bytes(key), nanoseconds("seconds", seconds))

    def settle(self, decision: Decision, cost: Cost) -> None:
        """Correct an admitted hit to its real cost; 0 refunds it. Only a decision's first settling counts."""
        if calls.settle(self._backend, decision, cost):
            wake(self, decision._key)

    def reset(self, key: Key = "") -> None:
        """Forget what one key has spent. Budgets with `per_key=False` keep their count."""
        self._backend.reset(key_bytes(key))
        wake(self, key, forgotten=True)

    def clear(self) -> None:
        """Forget everything."""
        self._backend.clear()
        wake(self, None, forgotten=True)

    def update(self, *policies: Policy | str) -> None:
        """Give the same kinds of policy new numbers. What keys have spent stays spent."""
        new = gather(policies)
        check_update(self.policies, new)
        self._backend.update(new)
        wake(self, None)

    def stats(self) -> Stats:
        """How full the store is."""
        return Stats(*self._backend.stats())

    def __getstate__(self) -> _Pickled:
        if not (self._store and self._store._spans_processes):
            raise TypeError(
                "a limiter in this process's memory cannot be pickled or copied: a copy would count alone. "
                "Give it a SharedStore or a RedisStore."
            )
        policies, store = self._store._for_copy(self._backend)
        return policies, self._name, store, self._backend.clock

    def __setstate__(self, state: _Pickled) -> None:
        policies, name, store, clock = state
        self._attach(store._reopen(policies, name, clock), name, store)

    def __repr__(self) -> str:
        named = [f"name={self._name!r}"] if self._name is not None else []
        return f"Limiter({', '.join([*map(repr, self.policies), *named])})"


adopt_methods(Limiter)
