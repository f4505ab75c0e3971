"""`acquire` as a decorator. The block that this builds on is compiled."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from fastlimit._core import Throttle, set_throttle_hooks
from fastlimit.arguments import check_constants
from fastlimit.waiting.acquire import timeout_ns, wait_in_task
from fastlimit.waiting.releasing import log_failure, release_quietly_async

__all__ = ["Throttle", "is_async"]


def is_async(function: object) -> bool:
    return _is(inspect.iscoroutinefunction, function)


def _decorate(throttle: Throttle, function: Callable[..., Any]) -> Callable[..., Any]:
    _check(throttle, function)
    limiter, key, cost, timeout = throttle._limiter, throttle._key, throttle._cost, throttle._timeout
    keyed, weighed = callable(key), callable(cost)

    def block(args: Any, kwargs: Any) -> Throttle:
        own_key, own_cost = key(*args, **kwargs) if keyed else key, cost(*args, **kwargs) if weighed else cost
        return limiter.throttle(key=own_key, cost=own_cost, timeout=timeout)

    def holding(*args: Any, **kwargs: Any) -> Any:
        own = block(args, kwargs)
        try:  # On Python 3.14, Ctrl-C can come between a `with` statement's __enter__ and its body.
            own.__enter__()
            return function(*args, **kwargs)
        finally:
            own.__exit__(None, None, None)

    async def holding_async(*args: Any, **kwargs: Any) -> Any:
        async with block(args, kwargs) if keyed or weighed else throttle:
            return await function(*args, **kwargs)

    # With nothing to release, this is quicker than a block.
    def paced(*args: Any, **kwargs: Any) -> Any:
        limiter.acquire(key(*args, **kwargs) if keyed else key, cost(*args, **kwargs) if weighed else cost, timeout)
        return function(*args, **kwargs)

    wrapper = holding_async if is_async(function) else holding if limiter._backend.places else paced
    return functools.wraps(function)(wrapper)


def _check(throttle: Throttle, function: object) -> None:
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
    check_constants(throttle._limiter, throttle._key, throttle._cost)
    timeout_ns(throttle._timeout)


def _is(test: Callable[[object], bool], function: object) -> bool:
    return test(function) or test(type(function).__call__)


set_throttle_hooks(_decorate, wait_in_task, release_quietly_async, log_failure)
