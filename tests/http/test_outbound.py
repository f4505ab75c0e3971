"""Each outbound adapter, against a server on loopback."""

import asyncio
import pickle
import threading
from contextlib import contextmanager
from functools import partial
from urllib.parse import parse_qsl, urlencode
from wsgiref.simple_server import WSGIRequestHandler, make_server

import httpx
import pytest
import requests

from fastlimit import Limiter, ManualClock, RateLimitExceeded, wsgi
from fastlimit.httpx import AsyncRateLimitTransport, RateLimitTransport
from fastlimit.requests import RateLimitAdapter
from tests.http.sites import limiter, statuses

NOW = "Sat, 02 Jan 2027 09:45:00 GMT"


def echo(environ, start_response):
    """Answers with the status and headers in the query."""
    asked = dict(parse_qsl(environ["QUERY_STRING"]))
    start_response(f"{asked.pop('status', 200)} As asked", list(asked.items()))
    return []


class QuietHandler(WSGIRequestHandler):
    def log_request(self, *details):
        pass


@contextmanager
def served(app):
    with make_server("127.0.0.1", 0, app, handler_class=QuietHandler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            thread.join()


@pytest.fixture(scope="module")
def url():
    with served(echo) as url:
        yield url


def with_httpx(url, *arguments, **options):
    transport = RateLimitTransport(*arguments, **options, transport=httpx.HTTPTransport(verify=False))
    with httpx.Client(transport=transport, follow_redirects=True) as client:
        return client.get(url)


def with_async_httpx(url, *arguments, **options):
    async def get():
        transport = AsyncRateLimitTransport(*arguments, **options, transport=httpx.AsyncHTTPTransport(verify=False))
        async with httpx.AsyncClient(transport=transport, follow_redirects=True) as client:
            return await client.get(url)

    return asyncio.run(get())


def with_requests(url, *arguments, **options):
    with requests.Session() as session:
        session.trust_env = False
        session.mount("http://", RateLimitAdapter(*arguments, **options))
        return session.get(url)


@pytest.fixture(params=[with_httpx, with_async_httpx, with_requests])
def get(request):
    return request.param


def held_for(budget):
    try:
        budget.acquire("127.0.0.1", timeout=0)
    except RateLimitExceeded as error:
        return error.retry_after
    return 0


def test_each_host_has_a_budget_and_redirects_count(get, url):
    budget, other = Limiter("3/hour"), url.replace("127.0.0.1", "LOCALHOST")
    assert get(f"{url}?status=302&Location={other}", budget).status_code == 200
    assert get(f"{url}?status=307&Location=/", budget).status_code == 200
    assert (budget.peek("127.0.0.1").remaining, budget.peek("localhost").remaining) == (0, 2)
    with pytest.raises(RateLimitExceeded):
        get(url, budget, timeout=5)


def test_key_and_cost_may_follow_the_request(get, url):
    budget = Limiter("10/hour")
    get(url, budget, key=lambda request: request.method, cost=lambda request: len(request.method))
    get(url, budget, key="GET", cost=2)
    assert budget.peek("GET").remaining == 5


@pytest.mark.parametrize(
    ("status", "wait", "date", "seconds"),
    [
        (429, "120", NOW, 120),
        (503, "1.5", NOW, 1.5),
        (429, "Sat, 02 Jan 2027 09:46:00 GMT", NOW, 60),
        (429, "Saturday, 02-Jan-27 09:46:00 GMT", NOW, 60),
        (429, "Sat Jan  2 09:46:00 2027", NOW, 60),
        (429, "Thu, 01 Jan 1970 00:01:00 GMT", "no date", 50),
        (429, "9" * 5000, NOW, 3600),
        (429, "Fri, 31 Dec 9999 23:59:59 GMT", NOW, 3600),
        (429, "Sat, 02 Jan 2027 09:44:00 GMT", NOW, 0),
        *[(429, junk, NOW, 0) for junk in ("", "-5", "nan", "inf", "soon", "²", f"1 Jan {'9' * 30} 0:0")],
        (200, "120", NOW, 0),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_named_wait_pauses_the_host(get, url, status, wait, date, seconds):
    budget = Limiter("100/s", clock=ManualClock(10))
    query = urlencode({"status": status, "Retry-After": wait, "Date": date})
    assert get(f"{url}?{query}", budget).status_code == status
    assert held_for(budget) == seconds


def test_a_paced_client_is_never_refused_by_our_middleware(get):
    with served(wsgi.RateLimitMiddleware(echo, limiter("4/200ms"))) as url:
        assert statuses(get, 7, url, Limiter("1/150ms")) == [200] * 7


def test_an_eager_client_is_refused_once_and_then_waits(get, clock):
    budget = Limiter("100/s", clock=clock)
    with served(wsgi.RateLimitMiddleware(echo, limiter("2/minute", clock=clock))) as url:
        send = partial(get, url, budget, timeout=0)
        assert statuses(send, 3) == [200, 200, 429]
        clock.advance(59)
        with pytest.raises(RateLimitExceeded):
            send()
        clock.advance(1)
        assert send().status_code == 200


def test_an_async_client_waits_without_blocking_the_loop(url, clock):
    async def main():
        async with httpx.AsyncClient(transport=AsyncRateLimitTransport(Limiter("1/hour", clock=clock))) as client:
            await client.get(url)
            second = asyncio.create_task(client.get(url))
            assert not (await asyncio.wait([second], timeout=0.05))[0]
            clock.advance(3600)
            assert (await second).status_code == 200

    asyncio.run(main())


@pytest.mark.parametrize("adapter", [RateLimitTransport, AsyncRateLimitTransport, RateLimitAdapter])
def test_misuse_fails_at_start_up(adapter):
    with pytest.raises(TypeError, match="expected a limiter"):
        adapter("5/s")
    with pytest.raises(TypeError, match=r"key\(request\)"):
        adapter(Limiter("5/s"), key=lambda: "")
    with pytest.raises(ValueError, match="timeout"):
        adapter(Limiter("5/s"), timeout=-1)


def test_retries_that_would_escape_the_limit_are_refused():
    with pytest.raises(ValueError, match="escape the limit"):
        RateLimitAdapter(Limiter("5/s"), max_retries=3)


def test_a_pickled_adapter_keeps_its_limit(url, shared_store):
    budget = Limiter("5/hour", name="api", store=shared_store())
    with requests.Session() as session:
        session.trust_env = False
        session.mount("http://", pickle.loads(pickle.dumps(RateLimitAdapter(budget))))
        session.get(url)
    assert budget.peek("127.0.0.1").remaining == 4
