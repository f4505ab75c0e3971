"""Pacing a requests session."""

from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from fastlimit._checks import Seconds
from fastlimit.arguments import Cost, Key
from fastlimit.http.extras import needs
from fastlimit.http.pacer import Pacer
from fastlimit.limiter import Limiter

with needs("requests"):
    from requests import PreparedRequest, Response
    from requests.adapters import HTTPAdapter

__all__ = ["RateLimitAdapter"]


def _host(request: PreparedRequest) -> str:
    return urlsplit(request.url or "").hostname or ""


class RateLimitAdapter(HTTPAdapter):
    """Acquires before each request sent, and pauses the key when a 429 or 503 names a wait.

    Other keywords, such as `pool_maxsize`, go to HTTPAdapter.
    """

    __attrs__ = [*HTTPAdapter.__attrs__, "_pacer"]  # noqa: RUF012 - what a pickled session keeps

    def __init__(
        self,
        limiter: Limiter,
        *,
        key: Key | Callable[[PreparedRequest], Key] = _host,
        cost: Cost | Callable[[PreparedRequest], Cost] = 1,
        timeout: Seconds | None = None,
        **pool_options: Any,
    ) -> None:
        if pool_options.get("max_retries"):
            raise ValueError(
                "urllib3 would send max_retries below this adapter, where they escape the limit; "
                "retry in a loop around the session's call instead"
            )
        self._pacer = Pacer(limiter, key, cost, timeout)
        super().__init__(**pool_options)

    def send(self, request: PreparedRequest, *args: Any, **kwargs: Any) -> Response:
        key = self._pacer.acquire(request)
        response = super().send(request, *args, **kwargs)
        self._pacer.heed(key, response.status_code, response.headers)
        return response
