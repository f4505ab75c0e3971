"""The ASGI and WSGI protocols."""

import asyncio
import io
import sys
from functools import partial
from wsgiref.util import FileWrapper, setup_testing_defaults
from wsgiref.validate import validator

import fastapi
import pytest

from fastlimit import LeakyBucket, asgi, wsgi
from tests.helpers import run_python
from tests.http.sites import asgi_view, call_asgi, fastapi_view, limiter, statuses, wsgi_view

DENIAL = {"extensions": {"websocket.http.response": {}}}


async def exchange(app, kind="http", sent=None, **more):
    sent = [] if sent is None else sent
    scope = {"type": kind, "headers": [], **more}

    async def receive():
        return {"type": "websocket.connect"}

    async def send(message):
        sent.append(message)

    await app(scope, receive, send)
    assert scope == {"type": kind, "headers": [], **more}
    return sent


def test_a_streams_start_is_passed_on_at_once_and_its_chunks_untouched():
    sent, start = [], {"type": "http.response.start", "status": 200}
    chunks = [{"type": "http.response.body", "body": b"x", "more_body": more} for more in (True, True, False)]

    async def stream(scope, receive, send):
        await send(start)
        assert dict(sent[0]["headers"])[b"x-ratelimit-remaining"] == b"4"
        for chunk in chunks:
            await send(chunk)

    asyncio.run(exchange(asgi.RateLimitMiddleware(stream, limiter("5/hour")), sent=sent))
    assert list(map(id, sent[1:])) == list(map(id, chunks))
    assert "headers" not in start


def test_an_applications_own_fields_are_left_as_they_are():
    async def proxy(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": iter([[b"x-ratelimit-limit", b"1"]])})

    [start] = asyncio.run(exchange(asgi.RateLimitMiddleware(proxy, limiter("5/hour"))))
    assert [value for name, value in start["headers"] if name == b"x-ratelimit-limit"] == [b"1"]


def test_lifespan_passes_through():
    seen, arguments = [], ({"type": "lifespan"}, object(), object())

    async def app(*given):
        seen.extend(given)

    asyncio.run(asgi.RateLimitMiddleware(app, limiter("0/s"))(*arguments))
    assert list(map(id, seen)) == list(map(id, arguments))


@pytest.mark.parametrize("on_refused", [None, lambda scope, decision: fastapi.Response("no", 429)])
def test_handshakes_are_limited(on_refused):
    async def accept(scope, receive, send):
        await send({"type": "websocket.accept"})

    app = asgi.RateLimitMiddleware(accept, limiter("1/hour"), on_refused=on_refused)
    [accepted] = asyncio.run(exchange(app, "websocket"))
    assert (b"x-ratelimit-remaining", b"0") in accepted["headers"]
    assert asyncio.run(exchange(app, "websocket")) == [{"type": "websocket.close", "code": 1008}]
    start, body = asyncio.run(exchange(app, "websocket", **DENIAL))
    assert (start["type"], body["type"]) == ("websocket.http.response.start", "websocket.http.response.body")
    assert (start["status"], dict(start["headers"])[b"retry-after"]) == (429, b"3600")


def test_a_delay_leaves_the_loop_free_and_can_be_cancelled(clock):
    app = asgi.RateLimitMiddleware(asgi_view, limiter(LeakyBucket("1/hour", capacity=3), clock=clock))

    async def main():
        first, second, third = (asyncio.create_task(exchange(app)) for _ in range(3))
        await first
        third.cancel()
        assert not second.done()
        clock.advance(3600)
        assert (await second)[0]["status"] == 200

    asyncio.run(main())
    assert clock._alarms == {}


def test_no_route_escapes_the_sites_limit():
    app, mounted, outer, inner = fastapi.FastAPI(), fastapi.FastAPI(), fastapi.APIRouter(), fastapi.APIRouter()
    for router in (mounted, outer, inner):
        router.get("/page")(fastapi_view)
    outer.include_router(inner, prefix="/inner")
    app.include_router(outer, prefix="/outer")
    app.mount("/mounted", mounted)
    app.add_middleware(asgi.RateLimitMiddleware, limiter=limiter("1/hour"), key=lambda scope: scope["path"])
    for url in ("/outer/page", "/outer/inner/page", "/mounted/page"):
        assert statuses(partial(call_asgi, app), 2, url) == [200, 429]
    assert statuses(partial(call_asgi, app), 2, "/unknown") == [404, 429]


def environ(method="GET"):
    setup_testing_defaults(made := {"REQUEST_METHOD": method, "QUERY_STRING": ""})
    return made


@pytest.mark.parametrize("method", ["GET", "HEAD"])
def test_admissions_and_refusals_are_valid_wsgi(method):
    app, started = validator(wsgi.RateLimitMiddleware(wsgi_view, limiter("1/hour"))), []
    for _ in range(2):
        body = app(environ(method), lambda status, headers: started.append(status))
        assert bool(b"".join(body)) is (method == "GET")
        body.close()
    assert started == ["200 OK", "429 Too Many Requests"]


def test_a_wsgi_body_is_returned_as_it_is():
    file = FileWrapper(io.BytesIO())
    assert wsgi.RateLimitMiddleware(lambda *_: file, limiter("1/hour"))(environ(), None) is file


def test_start_response_may_come_late_and_again_and_gives_write():
    started, written, failure = [], [], (ValueError, ValueError(), None)

    def app(environ, start_response):
        start_response("200 OK", [("x-ratelimit-limit", "its own")])
        start_response("500 Oops", [], failure)(b"written")
        yield b""

    def start_response(status, headers, exc_info=None):
        started.append(([value for name, value in headers if name.lower() == "x-ratelimit-limit"], exc_info))
        return written.append

    list(wsgi.RateLimitMiddleware(app, limiter("1/hour"))(environ(), start_response))
    assert (started, written) == ([(["its own"], None), (["1"], failure)], [b"written"])


@pytest.mark.parametrize(
    ("key", "error", "message"),
    [
        (lambda environ: asyncio.sleep(0), TypeError, "cannot await"),
        (lambda environ: next(iter(())), RuntimeError, "StopIteration"),
    ],
)
def test_a_callable_that_suspends_or_stops_under_wsgi_admits_no_one(key, error, message):
    app = wsgi.RateLimitMiddleware(wsgi_view, limiter("1/hour"), key=key)
    with pytest.raises(error, match=message):
        app(environ(), None)


def test_the_middleware_imports_no_framework():
    loaded = run_python("import sys, fastlimit.asgi, fastlimit.wsgi; print(*sys.modules)").split()
    assert not {"asgiref", "django", "fastapi", "flask", "httpx", "requests", "starlette"} & set(loaded)


@pytest.mark.parametrize("extra", ["django", "fastapi", "flask", "httpx", "requests", "drf"])
def test_a_missing_extra_says_how_to_install_it(extra, monkeypatch):
    package = "rest_framework" if extra == "drf" else extra
    for name in [name for name in sys.modules if name.partition(".")[0] == package]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.delitem(sys.modules, f"fastlimit.{extra}", raising=False)
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=rf'pip install "\.\[{extra}\]"'):
        __import__(f"fastlimit.{extra}")
