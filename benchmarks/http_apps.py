"""One small site on each framework: bare, under fastlimit, and under the framework's usual limiter.

Every limiter keeps its counts in memory and admits every request.
All but REST framework's own send X-RateLimit headers.
"""

import itertools
import os

import fastapi
import flask
import flask_limiter
import flask_limiter.util
import slowapi
import slowapi.middleware
import slowapi.util
from django.core.cache.backends.locmem import LocMemCache
from django.core.handlers.wsgi import WSGIHandler
from django.http import HttpResponse

import fastlimit.django
import fastlimit.drf
import fastlimit.flask
from fastlimit import Concurrency, Limiter, asgi, wsgi
from fastlimit.fastapi import RateLimit
from fastlimit.http import ClientIP
from tests.http import sites

RATE = "100000000/minute"


def _plain():
    return Limiter(RATE, store="memory://")


def _for_tenants():
    plan, rates = _plain(), itertools.cycle([f"{100_000_000 + number}/minute" for number in range(1000)])
    return lambda request: plan.using(next(rates))


OURS = {
    "fastlimit": _plain,
    "Concurrency": lambda: Limiter(Concurrency(10, timeout=60), store="memory://"),
    "using": _for_tenants,
}


def _ours(limiter, proxied):
    return {"limiter": OURS[limiter](), "key": ClientIP(["10.0.0.0/8"] if proxied else ())}


def fastapi_app(limiter=None, whole_site=True, proxied=False):
    app, dependencies = fastapi.FastAPI(openapi_url=None), []

    async def view(request: fastapi.Request, response: fastapi.Response):
        return "hello"

    if limiter in OURS and whole_site:
        app.add_middleware(asgi.RateLimitMiddleware, **_ours(limiter, proxied))
    elif limiter in OURS:
        dependencies.append(fastapi.Depends(RateLimit(**_ours(limiter, proxied))))
    elif limiter == "slowapi":

        def last_hop(request):  # the least that a peer could do behind a proxy
            return request.headers["x-forwarded-for"].rpartition(",")[2]

        key = last_hop if proxied else slowapi.util.get_remote_address
        app.state.limiter = slowapi.Limiter(key, default_limits=[RATE] if whole_site else [], headers_enabled=True)
        if whole_site:
            app.add_middleware(slowapi.middleware.SlowAPIASGIMiddleware)
        else:
            view = app.state.limiter.limit(RATE)(view)
    app.get("/", dependencies=dependencies)(view)
    return app


def flask_app(limiter=None, whole_site=True, proxied=False):
    app = flask.Flask(__name__)

    def view():
        return "hello"

    if limiter in OURS and whole_site:
        app.wsgi_app = wsgi.RateLimitMiddleware(app.wsgi_app, **_ours(limiter, proxied))
    elif limiter in OURS:
        view = fastlimit.flask.rate_limit(**_ours(limiter, proxied))(view)
    elif limiter == "Flask-Limiter":

        def last_hop():
            return flask.request.environ["HTTP_X_FORWARDED_FOR"].rpartition(",")[2]

        key = last_hop if proxied else flask_limiter.util.get_remote_address
        defaults = [RATE] if whole_site else []
        peer = flask_limiter.Limiter(
            key, app=app, default_limits=defaults, headers_enabled=True, storage_uri="memory://"
        )
        view = view if whole_site else peer.limit(RATE)(view)
    app.get("/")(view)
    return app


def django_app(limiter=None, whole_site=True, proxied=False):
    def view(request):
        return HttpResponse("hello")

    limit = limiter and fastlimit.django.rate_limit(**_ours(limiter, proxied))
    if whole_site or not limit:
        return sites.django_app(WSGIHandler, view, limit)
    return sites.django_app(WSGIHandler, limit(view))


def drf_app(limiter=None, whole_site=False, proxied=False):
    from rest_framework.renderers import JSONRenderer  # These read the settings.
    from rest_framework.response import Response
    from rest_framework.throttling import AnonRateThrottle

    throttles = []
    if limiter in OURS:
        throttles.append(fastlimit.drf.throttle(**_ours(limiter, proxied)))
    elif limiter:
        cache = LocMemCache("throttle", {"OPTIONS": {"MAX_ENTRIES": 10**6}})
        throttles.append(type("Peer", (AnonRateThrottle,), {"rate": RATE, "cache": cache}))
    view = sites.drf_view(lambda request: Response("hello"), *throttles, renderer_classes=[JSONRenderer])
    return sites.django_app(WSGIHandler, view)


def served():
    """For a server's command line."""
    make = {"fastapi": fastapi_app, "flask": flask_app}[os.environ["FRAMEWORK"]]
    return make(os.environ["LIMITER"], proxied=True)
