"""One limit on outgoing requests, for every client library."""

import re
from collections.abc import Callable, Mapping
from datetime import UTC
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from typing import Generic, TypeVar

from fastlimit._checks import SECOND, Seconds
from fastlimit.arguments import Cost, Key, check_constants
from fastlimit.clock import reader
from fastlimit.http.fields import RETRY_AFTER
from fastlimit.http.options import check_callable, check_limiter
from fastlimit.limiter import Limiter
from fastlimit.waiting.acquire import timeout_ns

Request = TypeVar("Request")

_MAX_PAUSE = 3600.0  # seconds, so that one absurd answer cannot stop a client for good
_THROTTLED = {HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE}


class Pacer(Generic[Request]):
    def __init__(
        self,
        limiter: Limiter,
        key: Key | Callable[[Request], Key],
        cost: Cost | Callable[[Request], Cost],
        timeout: Seconds | None,
    ) -> None:
        check_limiter(limiter)
        check_constants(limiter, key, cost)
        for name, term in (("key", key), ("cost", cost)):
            if callable(term):
                check_callable(name, term, "request", blocking=True)
        timeout_ns(timeout)
        self._limiter, self._key, self._cost, self._timeout = limiter, key, cost, timeout

    def acquire(self, request: Request) -> Key:
        """Wait for the request's turn, and return its key."""
        key, cost = self._terms(request)
        self._limiter.acquire(key, cost, self._timeout)
        return key

    async def acquire_async(self, request: Request) -> Key:
        key, cost = self._terms(request)
        await self._limiter.aio.acquire(key, cost, self._timeout)
        return key

    def heed(self, key: Key, status: int, headers: Mapping[str, str]) -> None:
        """Pause the key if the response asks for that. Some servers put Retry-After on successes too."""
        if status in _THROTTLED and (seconds := self._named_wait(headers)) > 0:
            self._limiter.pause(key, seconds=min(seconds, _MAX_PAUSE))

    def _terms(self, request: Request) -> tuple[Key, Cost]:
        key, cost = self._key, self._cost
        return key(request) if callable(key) else key, cost(request) if callable(cost) else cost

    def _named_wait(self, headers: Mapping[str, str]) -> float:
        text = headers.get(RETRY_AFTER, "").strip()
        if re.fullmatch(r"[0-9]+(\.[0-9]+)?", text):
            return float(text)
        # A date is on the server's clock, which may differ from ours.
        now = _unix_time(headers.get("Date", "")) or reader(self._limiter._backend.clock)() / SECOND
        return (_unix_time(text) or now) - now


def _unix_time(date: str) -> float | None:
    try:
        moment = parsedate_to_datetime(date)
    except (ValueError, OverflowError):
        return None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()  # the asctime form names no zone
