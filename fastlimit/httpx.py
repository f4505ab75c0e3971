"""Pacing an httpx client."""

from collections.abc import Callable

from fastlimit._checks import Seconds
from fastlimit.arguments import Cost, Key
from fastlimit.http.extras import needs
from fastlimit.http.pacer import Pacer
from fastlimit.limiter import Limiter

with needs("httpx"):
    from httpx import AsyncBaseTransport, AsyncHTTPTransport, BaseTransport, HTTPTransport, Request, Response

__all__ = ["AsyncRateLimitTransport", "RateLimitTransport"]


def _host(request: Request) -> bytes:
    return request.url.raw_host


class RateLimitTransport(BaseTransport):
    """Acquires before each request that `transport` sends, and pauses the key when a 429 or 503 names a wait."""

    def __init__(
        self,
        limiter: Limiter,
        *,
        key: Key | Callable[[Request], Key] = _host,
        cost: Cost | Callable[[Request], Cost] = 1,
        timeout: Seconds | None = None,
        transport: BaseTransport | None = None,
    ) -> None:
        self._pacer = Pacer(limiter, key, cost, timeout)
        self._transport = transport or HTTPTransport()

    def handle_request(self, request: Request) -> Response:
        key = self._pacer.acquire(request)
        response = self._transport.handle_request(request)
        self._pacer.heed(key, response.status_code, response.headers)
        return response

    def close(self) -> None:
        self._transport.close()


class AsyncRateLimitTransport(AsyncBaseTransport):
    """RateLimitTransport for an AsyncClient."""

    def __init__(
        self,
        limiter: Limiter,
        *,
        key: Key | Callable[[Request], Key] = _host,
        cost: Cost | Callable[[Request], Cost] = 1,
        timeout: Seconds | None = None,
        transport: AsyncBaseTransport | None = None,
    ) -> None:
        self._pacer = Pacer(limiter, key, cost, timeout)
        self._transport = transport or AsyncHTTPTransport()

    async def handle_async_request(self, request: Request) -> Response:
        key = await self._pacer.acquire_async(request)
        response = await self._transport.handle_async_request(request)
        self._pacer.heed(key, response.status_code, response.headers)
        return response

    async def aclose(self) -> None:
        await self._transport.aclose()
