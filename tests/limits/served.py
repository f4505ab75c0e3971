"""Apps that know of fastlimit only by one import and a URI."""

import os

import fastlimit.limits  # noqa: F401

RATE = "25/year"  # A window of the sliding counter is then most unlikely to end during a test.


def settings():
    return {"storage_uri": os.environ["STORE"], "strategy": os.environ["STRATEGY"], "headers_enabled": True}


def flask_app():
    from flask import Flask
    from flask_limiter import Limiter
    from flask_limiter.util import get_remote_address

    app = Flask(__name__)
    limiter = Limiter(get_remote_address, app=app, **settings())

    @app.get("/limited")
    @limiter.limit(RATE)
    def limited():
        return "ok"

    @app.after_request
    def sign(response):
        response.headers["worker"] = os.getpid()
        return response

    return app


def fastapi_app():
    from fastapi import FastAPI, Request, Response
    from slowapi import Limiter, _rate_limit_exceeded_handler  # slowapi's documented set-up
    from slowapi.errors import RateLimitExceeded
    from slowapi.util import get_remote_address

    app = FastAPI()
    app.state.limiter = limiter = Limiter(key_func=get_remote_address, **settings())
    app.add_exception_handler(RateLimitExceeded, _rate_limit_exceeded_handler)

    @app.get("/limited")
    @limiter.limit(RATE)
    async def limited(request: Request):
        return Response("ok")

    @app.middleware("http")
    async def sign(request, call_next):
        response = await call_next(request)
        response.headers["worker"] = str(os.getpid())
        return response

    return app
