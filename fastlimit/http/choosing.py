"""The checks on a limiter that a callable chooses for each request."""

import functools
import weakref
from collections.abc import Awaitable, Callable
from types import CoroutineType
from typing import Any

from fastlimit.http.options import check_inbound_limiter
from fastlimit.limiter import Limiter

_passed: weakref.WeakSet[Limiter] = weakref.WeakSet()  # so that each limiter is checked once


def checked(choose: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Wrap the user's own callable, since a thread's future around it would keep any limiter alive."""

    @functools.wraps(choose, updated=())
    def choose_and_check(request: Any) -> Any:
        return _check(choose(request))

    return choose_and_check


def counts_in_memory(limiter: object) -> bool:
    return isinstance(limiter, Limiter) and limiter._store is not None and not limiter._backend.spans_processes


def not_kept() -> ValueError:
    return ValueError(
        "the limiter callable made a new limiter in memory for this request, which would never refuse; "
        "make limiters once, at start-up, and return one of those"
    )


def _check(chosen: Any) -> Any:
    if chosen is None or chosen in _passed:
        return chosen
    if type(chosen) is CoroutineType:
        return _check_later(chosen)
    check_inbound_limiter(chosen)
    if counts_in_memory(chosen):
        reference = weakref.ref(chosen)
        del chosen  # A limiter that nothing else holds dies here, as its counts would after the request.
        if (chosen := reference()) is None:
            raise not_kept()
    _passed.add(chosen)
    return chosen


async def _check_later(choice: Awaitable[Any]) -> Any:
    return _check(await choice)
