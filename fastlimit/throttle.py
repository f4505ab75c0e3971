"""`acquire` as a decorator or a block."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from fastlimit._core import ThrottleBase
from fastlimit.arguments import check_constants
from fastlimit.waiting.acquire import log_failure, release_quietly_async, timeout_ns, wait_in_task

Function = TypeVar("Function", bound=Callable[..., Any])


class Throttle(ThrottleBase):
    """What `limiter.throttle()` returns. It can be reused, nested and shared, and releases its places on leaving."""

    __slots__ = ()

    _wait_async = staticmethod(wait_in_task)
    _release_async = staticmethod(release_quietly_async)
    _log_failure = staticmethod(log_failure)

    def __call__(self, function: Function) -> Function:
        self._check(function)
        limiter, key, cost, timeout = self._limiter, self._key, self._cost, self._timeout
        keyed, weighed, holds_places = callable(key), callable(cost), bool(limiter._backend.places)

        def holding(*args: Any, **kwargs: Any) -> Any:
            with self._for_call(args, kwargs):
                return function(*args, **kwargs)

        # With nothing to release, this is quicker than a block.
        def paced(*args: Any, **kwargs: Any) -> Any:
            limiter.acquire(key(*args, **kwargs) if keyed else key, cost(*args, **kwargs) if weighed else cost, timeout)
            return function(*args, **kwargs)

        async def holding_async(*args: Any, **kwargs: Any) -> Any:
            async with self._for_call(args, kwargs) if keyed or weighed else self:
                return await function(*args, **kwargs)

        wrapper = holding_async if is_async(function) else holding if holds_places else paced
        return cast("Function", functools.wraps(function)(wrapper))

    def _for_call(self, args: Any, kwargs: Any) -> "Throttle":
        key = self._key(*args, **kwargs) if callable(self._key) else self._key
        cost = self._cost(*args, **kwargs) if callable(self._cost) else self._cost
        return Throttle(self._limiter, key, cost, self._timeout)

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
