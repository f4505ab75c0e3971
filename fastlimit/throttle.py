"""`acquire` as a decorator or a block."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from fastlimit._checks import Seconds
from fastlimit._core import Decision, LimiterBase
from fastlimit.aio import AsyncLimiter
from fastlimit.arguments import Cost, Key, check_constants
from fastlimit.waiting.acquire import timeout_ns, wait_in_task

Function = TypeVar("Function", bound=Callable[..., Any])


class Throttle:
    """What `limiter.throttle()` returns. It keeps no state, so it can be reused, nested and shared."""

    __slots__ = ("_cost", "_key", "_limiter", "_timeout")

    def __init__(
        self,
        limiter: LimiterBase,
        key: Key | Callable[..., Key],
        cost: Cost | Callable[..., Cost],
        timeout: Seconds | None,
    ) -> None:
        self._limiter, self._timeout = limiter, timeout
        self._key: Any = key
        self._cost: Any = cost

    def __enter__(self) -> Decision:
        if callable(self._key) or callable(self._cost):
            raise _no_arguments()
        return self._limiter.acquire(self._key, self._cost, self._timeout)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        pass

    async def __aenter__(self) -> Decision:
        limiter, key, cost, timeout = self._limiter, self._key, self._cost, self._timeout
        if callable(key) or callable(cost):
            raise _no_arguments()
        return limiter._try_acquire(key, cost, timeout) or await wait_in_task(limiter, key, cost, timeout)

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        pass

    def __call__(self, function: Function) -> Function:
        self._check(function)
        limiter, key, cost, timeout = self._limiter, self._key, self._cost, self._timeout
        keyed, weighed, acquire = callable(key), callable(cost), AsyncLimiter(limiter).acquire

        def throttled(*args: Any, **kwargs: Any) -> Any:
            limiter.acquire(key(*args, **kwargs) if keyed else key, cost(*args, **kwargs) if weighed else cost, timeout)
            return function(*args, **kwargs)

        async def throttled_async(*args: Any, **kwargs: Any) -> Any:
            await acquire(key(*args, **kwargs) if keyed else key, cost(*args, **kwargs) if weighed else cost, timeout)
            return await function(*args, **kwargs)

        wrapper = throttled_async if is_async(function) else throttled
        return cast("Function", functools.wraps(function)(wrapper))

    def _check(self, function: object) -> None:
        """Fail where the function is defined, not at its first call."""
        if isinstance(function, staticmethod | classmethod | property):
            raise TypeError(f"put @{type(function).__name__} above the throttle, not below it")
        if isinstance(function, type) or not callable(function):
            raise TypeError(f"throttle decorates a function, not {function!r}")
        if _is(inspect.isgeneratorfunction, function) or _is(inspect.isasyncgenfunction, function):
            raise TypeError(
                "throttle cannot tell whether to pace a generator's calls or its items; "
                "put `with limiter.throttle():` or `async with` in its body, around what is to be paced"
            )
        check_constants(self._limiter, self._key, self._cost)
        timeout_ns(self._timeout)


def is_async(function: object) -> bool:
    return _is(inspect.iscoroutinefunction, function)


def _is(test: Callable[[object], bool], function: object) -> bool:
    return test(function) or test(type(function).__call__)


def _no_arguments() -> TypeError:
    return TypeError("a block has no arguments to pass to a callable key or cost; give throttle the value itself")
