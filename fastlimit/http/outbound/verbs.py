"""Steps are written once, as coroutines over a limiter's verbs. A task awaits them, and a thread runs them."""

from collections.abc import Callable, Coroutine
from typing import Any, TypeVar, cast

from fastlimit.aio import AsyncLimiter
from fastlimit.limiter import Limiter

Result = TypeVar("Result")
Verbs = Callable[[Limiter], AsyncLimiter]


def in_task(limiter: Limiter) -> AsyncLimiter:
    return limiter.aio


def in_thread(limiter: Limiter) -> AsyncLimiter:
    return cast("AsyncLimiter", _Blocking(limiter))


def run(steps: Coroutine[Any, Any, Result]) -> Result:
    """Steps that use `in_thread` never suspend, so they need no event loop."""
    try:
        steps.send(None)
    except StopIteration as done:
        return cast("Result", done.value)
    raise AssertionError("a thread's steps awaited an event loop")


class _Blocking:
    __slots__ = ("_limiter",)

    def __init__(self, limiter: Limiter) -> None:
        self._limiter = limiter

    def __getattr__(self, name: str) -> Callable[..., Coroutine[Any, Any, Any]]:
        async def verb(*args: Any, **kwargs: Any) -> Any:
            return getattr(self._limiter, name)(*args, **kwargs)

        return verb
