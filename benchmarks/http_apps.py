"""One small site on each framework: bare, under fastlimit, and under the framework's usual limiter.

Every limiter keeps its counts in memory, sends its X-RateLimit headers and admits every request.
"""

import os

import fastapi
import flask
import flask_limiter
import flask_limiter.util
import slowapi
import slowapi.middleware
import slowapi.util
from django.core.handlers.wsgi import WSGIHandler
from django.http import HttpResponse

import fastlimit.django
import fastlimit.flask
from fastlimit import Limiter, asgi, wsgi
from fastlimit.fastapi import RateLimit
from fastlimit.http import ClientIP
from tests.http import sites

RATE = "100000000/minute"


def _ours(proxied):
    return {"limiter": Limiter(RATE, store="memory://"), "key": ClientIP(["10.0.0.0/8"] if proxied else ())}


def fastapi_app(limiter=None, whole_site=True, proxied=False):
    app, dependencies = fastapi.FastAPI(openapi_url=None), []

    async def view(request: fastapi.Request, response: fastapi.Response):
        return "hello"

    if limiter == "fastlimit" and whole_site:
        app.add_middleware(asgi.RateLimitMiddleware, **_ours(proxied))
    elif limiter == "fastlimit":
        dependencies.append(fastapi.Depends(RateLimit(**_ours(proxied))))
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

    if limiter == "fastlimit" and whole_site:
        app.wsgi_app = wsgi.RateLimitMiddleware(app.wsgi_app, **_ours(proxied))
    elif limiter == "fastlimit":
        view = fastlimit.flask.rate_limit(**_ours(proxied))(view)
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

    limit = limiter and fastlimit.django.rate_limit(**_ours(proxied))
    if whole_site or not limit:
        return sites.django_app(WSGIHandler, view, limit)
    return sites.django_app(WSGIHandler, limit(view))


def served():
    """For a server's command line."""
    make = {"fastapi": fastapi_app, "flask": flask_app}[os.environ["FRAMEWORK"]]
    return make(os.environ["LIMITER"], proxied=True)
