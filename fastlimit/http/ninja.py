"""The Django decorator inside a django-ninja operation, whose view returns data and not a response.

Pagination and streaming would take a returned refusal for that data. So it is raised, and a wrapper around the whole
operation sends it. Only a program that has imported django-ninja imports this.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import Any

from ninja import NinjaAPI, Router
from ninja.decorators import decorate_view
from ninja.errors import Throttled
from ninja.operation import Operation

from fastlimit.http.stacking import check_stacking

View = Callable[..., Any]
Finish = Callable[[Any, Any], Any]  # gives the response to send, from the request and a response

_OUTCOME = "fastlimit.outcome"  # in META while an operation runs
_PREPARED = "_fastlimit_prepared"  # on a limited view, and through functools.wraps on all that wraps it


class _Refused(Throttled):
    pass


def prepare(view: View, limited: View, finish: Finish) -> None:
    """This has no effect on a view that django-ninja never routes."""
    check_stacking(view, _views_of)
    # functools.wraps has copied a routed view's operation, which decorate_view would change in place of the next one.
    limited.__dict__ = {name: value for name, value in vars(limited).items() if not issubclass(type(value), Operation)}
    if not hasattr(limited, _PREPARED):
        setattr(limited, _PREPARED, True)
        decorate_view(functools.partial(_around_operation, finish))(limited)
    # django-ninja would look up postponed annotations among the wrapper's globals.
    with suppress(Exception):  # a hint that only a type checker can evaluate
        if any(isinstance(hint, str) for hint in limited.__annotations__.values()):
            vars(limited)["__signature__"] = inspect.signature(limited, eval_str=True)


def raise_if_in_operation(request: Any, refusal: Any) -> None:
    if outcome := request.META.get(_OUTCOME):
        outcome.refusal = refusal
        raise _Refused(wait=None)


def _views_of(value: Any) -> list[View]:
    if issubclass(type(value), NinjaAPI):
        value = value.default_router
    if issubclass(type(value), Router):
        return [operation.view_func for path in value.path_operations.values() for operation in path.operations]
    return [value.view_func] if issubclass(type(value), Operation) else []


def _around_operation(finish: Finish, run: View) -> View:
    def operation(request: Any, **parameters: Any) -> Any:
        with _running(request) as outcome:
            outcome.response = run(request, **parameters)
        return finish(request, outcome.refusal or outcome.response)

    async def async_operation(request: Any, **parameters: Any) -> Any:
        with _running(request) as outcome:
            outcome.response = await run(request, **parameters)
        return finish(request, outcome.refusal or outcome.response)

    return functools.wraps(run)(async_operation if inspect.iscoroutinefunction(run) else operation)


@contextmanager
def _running(request: Any) -> Iterator[SimpleNamespace]:
    request.META[_OUTCOME] = outcome = SimpleNamespace(refusal=None, response=None)
    try:
        with suppress(_Refused):  # from a limit that decorate_view has put between this and the operation
            yield outcome
    finally:
        request.META.pop(_OUTCOME, None)
