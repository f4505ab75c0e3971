"""One limit on incoming requests. Every inbound adapter decides here, and only translates the outcome."""

import logging
import math
from collections.abc import Callable, Iterator
from types import CoroutineType
from typing import Any, Generic, TypeVar

from fastlimit._checks import flag
from fastlimit._core import Decision, now_ns
from fastlimit.errors import StoreError
from fastlimit.http.client_ip import ClientIP
from fastlimit.http.fields import DIALECTS, Dialect, retry_after
from fastlimit.http.hits import Hits
from fastlimit.http.options import Limiters, check_callable, check_constants, check_site_limiter
from fastlimit.http.problems import EXCEEDED, NEVER_FITS, UNAVAILABLE, Problem
from fastlimit.limiter import Limiter
from fastlimit.waiting.turn import Turn
from fastlimit.waiting.waiters import TaskWaiter, ThreadWaiter, Waiter

Response = TypeVar("Response")

_log = logging.getLogger("fastlimit")
_CLIENT_IP = ClientIP()


class Guard(Generic[Response]):
    """`respond` makes the framework's response of a problem. A `blocking` guard is for threads, not event loops."""

    __slots__ = ("_blocking", "_describe", "_enforce", "_on_refused", "_respond", "_terms")

    def __init__(
        self,
        respond: Callable[[Problem], Response],
        limiter: Limiters,
        /,
        *,
        blocking: bool,
        key: Any = _CLIENT_IP,
        cost: Any = 1,
        on_refused: Callable[[Any, Decision], Any] | None = None,
        enforce: bool = True,
        headers: Dialect = "x-ratelimit",
    ) -> None:
        self._terms: tuple[Any, Any, Any] = limiter, key, cost
        if not callable(limiter):
            check_site_limiter(limiter)
        check_constants(*self._terms)
        for name, term in zip(("limiter", "key", "cost"), self._terms, strict=True):
            if callable(term):
                check_callable(name, term, "request", blocking=blocking)
        if on_refused is not None:
            check_callable("on_refused", on_refused, "request", "decision", blocking=blocking)
        if headers not in DIALECTS:
            raise ValueError(f"headers must be one of {', '.join(map(repr, DIALECTS))}, not {headers!r}")
        self._respond, self._blocking, self._on_refused = respond, blocking, on_refused
        self._enforce, self._describe = flag("enforce", enforce), DIALECTS[headers]

    async def check(self, request: Any, hits: Hits) -> Response | None:
        """Charge the request and add it to `hits`. Returns the refusal, or None once the request may go on."""
        limiter, key, cost = self._terms
        if callable(limiter):
            if type(limiter := limiter(request)) is CoroutineType:
                limiter = await limiter
            if limiter is None:
                return None
            check_site_limiter(limiter)
        if callable(key) and type(key := key(request)) is CoroutineType:
            key = await key
        if callable(cost) and type(cost := cost(request)) is CoroutineType:
            cost = await cost
        # Read before the hit: a later reading would round the end of an aligned window up to the next second.
        now = limiter._clock.now_ns if limiter._clock else now_ns()
        try:
            decision = limiter.hit(key, cost) if self._blocking else await limiter.aio.hit(key, cost)
        except StoreError as error:
            _log.error("%s could not decide on a request: %s", limiter, error)
            return self._respond(UNAVAILABLE) if self._enforce else None
        fields = self._describe(limiter, decision, now)
        if decision or not self._enforce:
            hits[self] = decision.remaining, fields, limiter, decision
        else:
            hits[self] = -1, fields | retry_after(decision), limiter, decision
        if not decision:
            return await self._refuse(request, decision)
        if decision._delay_ns and self._enforce:
            await self._wait_out(limiter, decision._delay_ns)
        return None

    def check_blocking(self, request: Any, hits: Hits) -> Response | None:
        """`check`, which in a blocking guard has nothing to suspend for."""
        try:
            self.check(request, hits).send(None)
        except StopIteration as finished:
            refusal: Response | None = finished.value
            return refusal
        raise TypeError("this adapter cannot await its callables; write them with def, not async def")

    async def _refuse(self, request: Any, decision: Decision) -> Response | None:
        custom: Any = self._on_refused(request, decision) if self._on_refused else None
        response: Response | None = await custom if type(custom) is CoroutineType else custom
        if not self._enforce:
            return None
        if response is None:
            return self._respond(NEVER_FITS if decision.retry_after == math.inf else EXCEEDED)
        return response

    async def _wait_out(self, limiter: Limiter, delay_ns: int) -> None:
        if self._blocking:
            thread = ThreadWaiter(b"")
            for seconds in _naps(limiter, thread, delay_ns):
                thread.sleep(seconds)
        else:
            task = TaskWaiter(b"")
            for seconds in _naps(limiter, task, delay_ns):
                await task.sleep(seconds)


def _naps(limiter: Limiter, waiter: Waiter, delay_ns: int) -> Iterator[Any]:
    """The sleeps with which `acquire` passes a delay, on the limiter's own clock."""
    turn = Turn(limiter, waiter, 0, None)
    release = turn.room.now() + delay_ns
    while turn.room.now() < release:
        yield from turn._sleep(release)
