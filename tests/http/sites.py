"""The same small site behind each inbound adapter, and a client that calls it without a socket."""

import asyncio
import sys
from functools import partial
from unittest.mock import patch

import django
import fastapi
import flask
import httpx
from django.conf import settings
from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.wsgi import WSGIHandler
from django.http import HttpResponse
from django.test import override_settings
from django.urls import path

import fastlimit.django
import fastlimit.drf
import fastlimit.flask
from fastlimit import Limiter, asgi, wsgi
from fastlimit.fastapi import RateLimit
from fastlimit.http import decision_of

if not settings.configured:
    settings.configure(
        ALLOWED_HOSTS=["*"],
        SECRET_KEY="only for tests",
        LOGGING_CONFIG=None,
        ROOT_URLCONF=None,
        REST_FRAMEWORK={"DEFAULT_AUTHENTICATION_CLASSES": [], "UNAUTHENTICATED_USER": None},
    )
    django.setup()

OTHER = "203.0.113.8"  # a second client
ORIGIN = "https://app.example.com"
PREFLIGHT = {"method": "OPTIONS", "headers": {"Origin": ORIGIN, "Access-Control-Request-Method": "GET"}}


def limiter(*policies, **options):
    return Limiter(*policies, store="memory://", **options)


def call_wsgi(app, url="/", *, method="GET", peer="203.0.113.7", headers=None):
    with httpx.Client(transport=httpx.WSGITransport(app, remote_addr=peer), base_url="http://site") as client:
        return client.request(method, url, headers=headers)


def call_asgi(app, url="/", *, method="GET", peer="203.0.113.7", headers=None, json=None):
    async def call():
        transport = httpx.ASGITransport(app, client=(peer, 5000))
        async with httpx.AsyncClient(transport=transport, base_url="http://site") as client:
            return await client.request(method, url, headers=headers, json=json)

    return asyncio.run(call())


def statuses(get, times, *arguments, **options):
    return [get(*arguments, **options).status_code for _ in range(times)]


def django_app(handler, view, middleware=None, before=()):
    """`view` may be a list of URL patterns. `before` names the middleware that is outside the limit."""

    class Handler(handler):
        def resolve_request(self, request):
            request.urlconf = urls
            return super().resolve_request(request)

    urls = type("urls", (), {"urlpatterns": view if isinstance(view, list) else [path("", view)]})
    listed = [f"{__name__}.site_limit"] if middleware else []
    with (
        patch.object(sys.modules[__name__], "site_limit", middleware, create=True),
        override_settings(MIDDLEWARE=[*before, *listed]),
    ):
        return Handler()


def report(request):
    """Each site's body: what its view knows of the decision."""
    decision = decision_of(request)
    return "exempt" if decision is None else f"{decision.remaining} left"


async def asgi_view(scope, receive, send):
    await fastapi.Response(report(scope))(scope, receive, send)


def wsgi_view(environ, start_response):
    return flask.Response(report(environ))(environ, start_response)


def django_view(request):
    return HttpResponse(report(request))


async def async_django_view(request):
    return django_view(request)


def flask_view():
    return report(flask.request)


async def async_flask_view():
    return flask_view()


async def fastapi_view(request: fastapi.Request):
    return report(request)


def asgi_site(*arguments, **options):
    return partial(call_asgi, asgi.RateLimitMiddleware(asgi_view, *arguments, **options))


def wsgi_site(*arguments, **options):
    return partial(call_wsgi, wsgi.RateLimitMiddleware(wsgi_view, *arguments, **options))


def fastapi_app(*dependencies):
    app = fastapi.FastAPI(default_response_class=fastapi.responses.PlainTextResponse)
    app.get("/", dependencies=dependencies)(fastapi_view)
    return app


def flask_app(view):
    app = flask.Flask(__name__)
    app.get("/")(view)
    return app


def fastapi_site(*arguments, **options):
    return partial(call_asgi, fastapi_app(fastapi.Depends(RateLimit(*arguments, **options))))


def flask_site(view, *arguments, **options):
    return partial(call_wsgi, flask_app(fastlimit.flask.rate_limit(*arguments, **options)(view)))


def django_site(handler, view, whole, *arguments, **options):
    limit = fastlimit.django.rate_limit(*arguments, **options)
    app = django_app(handler, view, limit) if whole else django_app(handler, limit(view))
    return partial(call_asgi if handler is ASGIHandler else call_wsgi, app)


def drf_view(view, *throttles, **attributes):
    from rest_framework.views import APIView  # It reads the settings.

    attributes |= {"get": staticmethod(view), "throttle_classes": throttles}
    return type("View", (APIView,), attributes).as_view()


def drf_site(*arguments, **options):
    return partial(
        call_wsgi, django_app(WSGIHandler, drf_view(django_view, fastlimit.drf.throttle(*arguments, **options)))
    )


def django_response(body, status):
    return HttpResponse(body, status=status)


# Each adapter's site, and its framework's response class, which takes a body and then a status.
SITES = {
    "asgi": (asgi_site, fastapi.Response),
    "wsgi": (wsgi_site, flask.Response),
    "fastapi": (fastapi_site, fastapi.Response),
    "flask": (partial(flask_site, flask_view), flask.Response),
    "flask-async": (partial(flask_site, async_flask_view), flask.Response),
    "drf": (drf_site, django_response),
    **{
        f"django{mode}{place}": (
            partial(django_site, handler, view, bool(place)),
            django_response,
        )
        for mode, handler, view in [("", WSGIHandler, django_view), ("-async", ASGIHandler, async_django_view)]
        for place in ("", "-middleware")
    },
}
