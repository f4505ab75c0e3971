"""The apps that the end-to-end tests serve. Each path has a limit of its own, and each response names its worker."""

import os
import time

from fastlimit import Limiter, asgi, wsgi

RATES = {"/hourly": "25/hour", "/brief": "3/second", "/socket": "1/hour"}


def limits():
    return {
        path: Limiter(rate, name=f"{os.environ['RUN']}{path}", store=os.environ["STORE"])
        for path, rate in RATES.items()
    }


def busy_worker():
    time.sleep(0.005)  # so that the others take connections too
    return str(os.getpid())


def asgi_app():
    async def view(scope, receive, send):
        if scope["type"] == "websocket":
            await receive()
            await send({"type": "websocket.accept"})
            await send({"type": "websocket.send", "text": "hello"})
            await receive()
        elif scope["type"] == "http":
            await send({"type": "http.response.start", "status": 200})
            await send({"type": "http.response.body"})

    async def app(scope, receive, send):
        async def signed(message):
            await send({**message, "headers": [*message.get("headers", ()), (b"worker", worker)]})

        worker = busy_worker().encode()
        await limited(scope, receive, signed)

    by_path = limits()
    limited = asgi.RateLimitMiddleware(view, lambda scope: by_path.get(scope["path"]))
    return app


def wsgi_app():
    def view(environ, start_response):
        start_response("200 OK", [])
        return []

    def app(environ, start_response):
        return limited(environ, lambda status, headers: start_response(status, [*headers, ("Worker", busy_worker())]))

    by_path = limits()
    limited = wsgi.RateLimitMiddleware(view, lambda environ: by_path.get(environ["PATH_INFO"]))
    return app
