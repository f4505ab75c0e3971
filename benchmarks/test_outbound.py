"""Outgoing requests.

Four processes share a limiter and call, with 16 tasks each, a local server that enforces its own limits.
"""

import asyncio
import random
import statistics
import threading
import time
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import httpx
import httpx2
import pytest
import requests
from yarl import URL

import fastlimit.aiohttp
import fastlimit.httpx
import fastlimit.httpx2
import fastlimit.requests
from fastlimit import Limiter, TokenBucket
from tests.outbound.fleet import anthropic_caller, github_worker, llm_worker, openai_caller, run_fleet
from tests.outbound.upstream import GitHub, Llm, serving
from tests.redis.servers import Server

SECONDS, TASKS, JITTER = 20, 16, 0.03
REQUESTS, TOKENS, PERIOD = 250, 70_000, 4  # A call uses 350 tokens on average, so tokens run out first.
MEAN_CALL = 350
MARGIN = 0.98
SDKS = {"OpenAI": openai_caller, "Anthropic": anthropic_caller}


@pytest.fixture(params=["a shared file", "Redis"])
def store(request, tmp_path):
    if request.param == "Redis":
        with Server() as server:
            yield request.param, server.url
    else:
        yield request.param, f"shared://{tmp_path}"


@contextmanager
def other_user(server, share):
    """Calls at random moments, for its share of the tokens. Yields its start, and the tokens that it got."""
    stop, got, gaps = threading.Event(), [], random.Random(2)

    def keep_calling():
        due = time.monotonic()
        while share and not stop.wait(due - time.monotonic()):
            due += gaps.expovariate(share * TOKENS / PERIOD / MEAN_CALL)
            if not server.charge(MEAN_CALL):
                got.append((time.time(), MEAN_CALL))

    thread = threading.Thread(target=keep_calling)
    try:
        yield thread.start, got
    finally:
        stop.set()
        if thread.ident:
            thread.join()


@pytest.mark.parametrize(
    ("share", "looseness", "most_refused", "most_unused"),
    [(0, 1, 0, 5), (0.4, 1, 1, 10), (0.4, 100, 1, 10)],
    ids=["alone", "other-user", "loose"],
)
@pytest.mark.parametrize("sdk", SDKS)
def test_llm(record, store, sdk, share, looseness, most_refused, most_unused):
    server = Llm(REQUESTS, TOKENS, PERIOD, JITTER, latency=0.4)
    rates = (f"{int(count * MARGIN * looseness)}/{PERIOD}s" for count in (REQUESTS, TOKENS))
    limiter = Limiter(*map(TokenBucket, rates), name="llm", store=store[1])
    with serving(server.handle) as url, other_user(server, share) as (start_other, others):
        run_fleet(llm_worker, SDKS[sdk], url, limiter, SECONDS, TASKS, on_start=start_other)

    start = server.served[0][0]
    ours, theirs = (sum(n for at, n in calls if at < start + SECONDS) for calls in (server.served, others))
    left = TOKENS + TOKENS / PERIOD * SECONDS - theirs  # The bucket began full.
    work = f"{sdk}'s SDK on {store[0]}" + f", another user taking {share:.0%}" * bool(share)
    work += f", our limits {looseness} times too high" * (looseness > 1)
    refused = 100 * len(server.refused) / (len(server.refused) + len(server.served))
    record(f"{work}: refused", refused, {}, unit="%", target=most_refused)
    record(f"{work}: quota unused", 100 - 100 * ours / left, {}, unit="%", target=most_unused)


@pytest.mark.parametrize("rate", ["300/3s", "1000/second", "100000/day"])
def test_github(record, store, rate):
    server = GitHub(limit=300, period=3, spent=180, jitter=JITTER)
    with serving(server.handle) as url:
        run_fleet(github_worker, url, Limiter(rate, name="github", store=store[1]), SECONDS, TASKS)

    ended = sorted(set(server.served))[:-1]
    used = sum(window in ended for window in server.served) / (300 * len(ended) - 180)
    work = f"A part-spent window of 300 in 3 s, our limit {rate} on {store[0]}"
    record(f"{work}: refused", len(server.refused), {}, unit="calls", target=0)
    record(f"{work}: quota unused", 100 - 100 * used, {}, unit="%")


USUAL = {"date": "Sat, 02 Jan 2027 09:45:00 GMT", "content-type": "text/plain", "server": "nginx", "vary": "Accept"}
REPLIES = {
    "no limit headers": USUAL,
    "X-RateLimit headers": USUAL
    | {"x-ratelimit-limit": "1000000000", "x-ratelimit-remaining": "900000000", "x-ratelimit-reset": "60"},
}
ADDRESS, ROUNDS, CALLS = "http://127.0.0.1/", 40, 200  # Nothing is sent: each library's own sender is replaced.


def httpx_senders(library, adapters, limiter, headers, monkeypatch):
    request = library.Request("GET", ADDRESS)
    bare = library.MockTransport(lambda request: library.Response(200, headers=headers))
    return [
        partial(each.handle_request, request) for each in (bare, adapters.RateLimitTransport(limiter, transport=bare))
    ]


def requests_senders(limiter, headers, monkeypatch):
    def send(*arguments, **options):
        response = requests.Response()
        response.status_code, response.headers = 200, requests.structures.CaseInsensitiveDict(headers)
        return response

    monkeypatch.setattr(requests.adapters.HTTPAdapter, "send", send)
    request = requests.Request("GET", ADDRESS).prepare()
    return [partial(send, request), partial(fastlimit.requests.RateLimitAdapter(limiter).send, request)]


def aiohttp_senders(limiter, headers, monkeypatch):
    async def send(request):
        return SimpleNamespace(status=200, headers=headers, connection=None)

    connector = SimpleNamespace(limit=100, limit_per_host=0)  # aiohttp's defaults
    request = SimpleNamespace(url=URL(ADDRESS), session=SimpleNamespace(connector=connector))
    return [partial(send, request), partial(fastlimit.aiohttp.RateLimitMiddleware(limiter), request, send)]


SENDERS = {
    "httpx": partial(httpx_senders, httpx, fastlimit.httpx),
    "httpx2": partial(httpx_senders, httpx2, fastlimit.httpx2),
    "requests": requests_senders,
    "aiohttp": aiohttp_senders,
}


@pytest.mark.parametrize("reply", REPLIES)
@pytest.mark.parametrize("library", SENDERS)
def test_time_added(record, monkeypatch, library, reply):
    async def microseconds(send):
        start = time.process_time()
        for _ in range(CALLS):
            await send() if library == "aiohttp" else send()
        return (time.process_time() - start) / CALLS * 1e6

    async def added():
        bare, paced = SENDERS[library](Limiter("1000000/second"), REPLIES[reply], monkeypatch)
        return statistics.median([await microseconds(paced) - await microseconds(bare) for _ in range(ROUNDS)])

    record(f"Time added to a request by the {library} adapter, with {reply}", asyncio.run(added()), {}, unit="µs")
