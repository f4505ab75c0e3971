"""A limit on a Django view, or on the whole site."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, Unpack, cast

from fastlimit.http.client_ip import ClientIP
from fastlimit.http.extras import needs
from fastlimit.http.guard import Guard
from fastlimit.http.hits import hits_of, write_fields
from fastlimit.http.options import Limiters, Options
from fastlimit.http.problems import Problem

with needs("django"):
    from asgiref.sync import async_to_sync, iscoroutinefunction, sync_to_async
    from django.http import HttpResponse
    from django.utils.decorators import sync_and_async_middleware
    from django.views import View

__all__ = ["rate_limit"]

Handler = TypeVar("Handler", bound=Callable[..., Any])


def rate_limit(limiter: Limiters, **options: Unpack[Options]) -> Callable[[Handler], Handler]:
    """A decorator for a sync or async view or method. Assigned to a name, it can also be listed in MIDDLEWARE.

    `limiter`, `key` and `cost` may be callables of the request, and `on_refused(request, decision)` may return a
    response. Each may be sync or async, whichever the view is.
    """
    in_thread = _guard(limiter, options, blocking=True)
    in_task = _guard(limiter, options, blocking=False)

    @sync_and_async_middleware
    def decorate(view: Handler) -> Handler:
        if isinstance(view, type) or not callable(view):
            raise TypeError(
                f"rate_limit(...) decorates a view function, not {view!r}. On a class write "
                "`@method_decorator(rate_limit(...), name='dispatch')`; for MIDDLEWARE write "
                "`site_limit = rate_limit(...)` in a module, and list that name."
            )

        def limited(*args: Any, **kwargs: Any) -> Any:
            hits = hits_of(request := _request_in(args))
            response = in_thread.check_blocking(request, hits)
            if response is None:
                response = view(*args, **kwargs)
            write_fields(hits, response)
            return response

        async def limited_async(*args: Any, **kwargs: Any) -> Any:
            hits = hits_of(request := _request_in(args))
            response = await in_task.check(request, hits)
            if response is None:
                response = await view(*args, **kwargs)
            write_fields(hits, response)
            return response

        return cast("Handler", functools.wraps(view)(limited_async if _is_async(view) else limited))

    return decorate


def _guard(limiter: Limiters, options: Options, *, blocking: bool) -> Guard:
    """Callables are adapted as Django adapts views, so a sync one may use `request.user` before an async view."""

    def adapted(option: Any) -> Any:
        if not callable(option) or isinstance(option, ClientIP) or iscoroutinefunction(option) != blocking:
            return option
        return async_to_sync(option) if blocking else sync_to_async(option)

    keywords = {name: adapted(option) for name, option in options.items()}
    return Guard(_response, adapted(limiter), blocking=blocking, **keywords)


def _response(problem: Problem) -> HttpResponse:
    return HttpResponse(problem.body, status=int(problem.status), headers=problem.headers)


def _request_in(arguments: tuple[Any, ...]) -> Any:
    return arguments[1] if isinstance(arguments[0], View) else arguments[0]


def _is_async(view: Callable[..., Any]) -> bool:
    """An async class's `dispatch` is a plain function; method_decorator hands it over as a partial of the method."""
    method = getattr(inspect.unwrap(view, stop=lambda layer: isinstance(layer, functools.partial)), "func", None)
    if getattr(method, "__name__", None) == "dispatch":
        return bool(getattr(getattr(method, "__self__", None), "view_is_async", False))
    return iscoroutinefunction(view)
