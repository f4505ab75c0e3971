"""A limit on a Flask view."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Unpack
from weakref import WeakSet

from fastlimit.http.extras import needs
from fastlimit.http.guard import Guard
from fastlimit.http.hits import Hits, hits_of, write_fields
from fastlimit.http.options import Limiters, Options
from fastlimit.http.problems import Problem

with needs("flask"):
    from flask import Flask, Response, after_this_request, current_app, request, request_started

__all__ = ["rate_limit"]

View = Callable[..., Any]

_OUTERMOST = "_fastlimit_outermost"  # on a plain function: the last limited view made of it
_repaired: WeakSet[Flask] = WeakSet()


def rate_limit(limiter: Limiters, **options: Unpack[Options]) -> Callable[[View], View]:
    """A decorator for a sync or async view, a method of a class-based view, or that class's `decorators`.

    `limiter`, `key` and `cost` may be callables of the request. `on_refused(request, decision)` may return
    whatever a view may.
    """
    guard = Guard(_response, limiter, blocking=True, **options)

    def decorate(view: View) -> View:
        if isinstance(view, type | Flask) or not callable(view):
            raise TypeError(
                f"rate_limit(...) decorates a view function, not {view!r}. In a class-based view write "
                "`decorators = [rate_limit(...)]`; for a whole app use fastlimit.wsgi.RateLimitMiddleware."
            )
        is_async = inspect.iscoroutinefunction(view)

        @functools.wraps(view)
        def limited(*args: Any, **kwargs: Any) -> Any:
            current = request._get_current_object()  # type: ignore[attr-defined]
            hits = hits_of(current.environ)
            after_this_request(functools.partial(_with_fields, hits))  # which reaches error pages too
            refusal = guard.check_blocking(current, hits)
            if refusal is not None:
                return refusal
            return (current_app.ensure_sync(view) if is_async else view)(*args, **kwargs)

        vars(limited)["required_methods"] = _RouteDetector(getattr(view, "required_methods", ()))
        if inspect.isfunction(plain := inspect.unwrap(view)):
            vars(plain)[_OUTERMOST] = limited
        request_started.connect(_repair_routes)
        return limited

    return decorate


def _response(problem: Problem) -> Response:
    return Response(problem.body, problem.status, problem.headers)


def _with_fields(hits: Hits, response: Response) -> Response:
    write_fields(hits, response.headers)
    return response


class _RouteDetector:
    """A view's `required_methods`, which Flask goes through when it gives that view a route."""

    def __init__(self, methods: Iterable[str]) -> None:
        self.methods, self.routed = methods, False

    def __iter__(self) -> Iterator[str]:
        self.routed = True
        return iter(self.methods)


def _repair_routes(app: Flask) -> None:
    """A limit written above `@app.route` wraps a view that is already routed. Route to the limited one instead."""
    if app not in _repaired:
        for endpoint, view in app.view_functions.items():
            limited = getattr(inspect.unwrap(view), _OUTERMOST, None)
            if limited and not limited.required_methods.routed and not _wraps(view, limited):
                if not _wraps(limited, view):
                    raise RuntimeError(f"the limit on {endpoint!r} is not in its route; put rate_limit below the route")
                app.view_functions[endpoint] = limited
        _repaired.add(app)


def _wraps(outer: View, inner: View) -> bool:
    return inspect.unwrap(outer, stop=lambda layer: layer is inner) is inner
