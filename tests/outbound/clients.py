"""Each client library behind one async interface. The blocking ones run in threads."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from typing import NamedTuple

import aiohttp
import httpx
import httpx2
import requests

import fastlimit.aiohttp
import fastlimit.httpx
import fastlimit.httpx2
import fastlimit.requests


class Client(NamedTuple):
    get: object  # a whole response
    open: object  # one whose body is unread
    read: object
    close: object


def status(response):
    return getattr(response, "status_code", None) or response.status


@asynccontextmanager
async def threaded(*verbs):
    with ThreadPoolExecutor(64) as pool:
        yield Client(*(partial(asyncio.get_running_loop().run_in_executor, pool, verb) for verb in verbs))


@asynccontextmanager
async def with_httpx(library, adapters, limiter, connections=100, **options):
    inner = library.HTTPTransport(verify=False, limits=library.Limits(max_connections=connections))
    transport = adapters.RateLimitTransport(limiter, transport=inner, **options)
    with library.Client(transport=transport, follow_redirects=True, timeout=60) as client:
        verbs = client.get, lambda url: client.send(client.build_request("GET", url), stream=True)
        async with threaded(*verbs, library.Response.read, library.Response.close) as wrapped:
            yield wrapped


@asynccontextmanager
async def with_async_httpx(library, adapters, limiter, connections=100, **options):
    inner = library.AsyncHTTPTransport(verify=False, limits=library.Limits(max_connections=connections))
    transport = adapters.AsyncRateLimitTransport(limiter, transport=inner, **options)
    async with library.AsyncClient(transport=transport, follow_redirects=True, timeout=60) as client:
        verbs = client.get, lambda url: client.send(client.build_request("GET", url), stream=True)
        yield Client(*verbs, library.Response.aread, library.Response.aclose)


@asynccontextmanager
async def with_requests(limiter, connections=None, **options):
    pool = {"pool_maxsize": connections, "pool_block": True} if connections else {"pool_maxsize": 64}
    with requests.Session() as session:
        session.trust_env = False
        session.mount("http://", fastlimit.requests.RateLimitAdapter(limiter, **options, **pool))
        verbs = session.get, partial(session.get, stream=True), lambda response: response.content
        async with threaded(*verbs, requests.Response.close) as wrapped:
            yield wrapped


@asynccontextmanager
async def with_aiohttp(limiter, connections=100, **options):
    async def get(url):
        async with session.get(url) as response:
            await response.read()
        return response

    async def close(response):
        response.close()

    middleware = fastlimit.aiohttp.RateLimitMiddleware(limiter, **options)
    async with aiohttp.ClientSession(
        middlewares=[middleware], connector=aiohttp.TCPConnector(limit=connections)
    ) as session:
        yield Client(get, session.get, aiohttp.ClientResponse.read, close)


BLOCKING = {
    "httpx": partial(with_httpx, httpx, fastlimit.httpx),
    "httpx2": partial(with_httpx, httpx2, fastlimit.httpx2),
    "requests": with_requests,
}
ASYNC = {
    "httpx-async": partial(with_async_httpx, httpx, fastlimit.httpx),
    "httpx2-async": partial(with_async_httpx, httpx2, fastlimit.httpx2),
    "aiohttp": with_aiohttp,
}
CLIENTS = BLOCKING | ASYNC
