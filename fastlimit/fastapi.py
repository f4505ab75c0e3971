"""A limit on a FastAPI route or router."""

import inspect
import sys
from functools import partial
from inspect import Parameter
from types import UnionType
from typing import Annotated, Any, Union, Unpack, get_args, get_origin

from fastlimit._core import Decision, fields_of
from fastlimit.asgi import App, problem_app, refuse
from fastlimit.http.choosing import counts_in_memory, not_kept
from fastlimit.http.extras import needs
from fastlimit.http.hits import hits_of, write_fields
from fastlimit.http.options import Limiters, Options, as_application
from fastlimit.http.request_limit import RequestLimit

with needs("fastapi"):
    from fastapi import Depends, HTTPException, Response, params
    from fastapi.requests import HTTPConnection

__all__ = ["RateLimit"]

_SOLVED = "fastlimit.solved"  # in the scope: the values of the running RateLimit's own dependencies


class RateLimit(params.Depends):
    """A dependency that limits its route, and gives the Decision, or None if the request is exempt.

    `limiter`, `key` and `cost` may be callables of the request, or dependencies: functions with parameters
    such as `Depends(...)` or `Header()`.
    """

    # It is its own Depends, so that forgetting to wrap it in one cannot leave a route unlimited.
    __eq__ = object.__eq__
    __hash__ = object.__hash__
    __repr__ = object.__repr__

    def __init__(self, limiter: Limiters, **options: Unpack[Options]) -> None:
        super().__init__(self)
        given: dict[str, Any] = {"limiter": limiter, **options}
        parameters = [
            Parameter("request", Parameter.KEYWORD_ONLY, annotation=HTTPConnection),
            Parameter("response", Parameter.KEYWORD_ONLY, annotation=Response),
        ]
        for name in ("limiter", "key", "cost"):
            if dependency := _as_dependency(given.get(name)):
                parameters.append(Parameter(name, Parameter.KEYWORD_ONLY, default=Depends(dependency)))
                given[name] = partial(_solved, name)
                if name == "limiter":
                    parameters.append(Parameter("unkept", Parameter.KEYWORD_ONLY, default=Depends(_unkept)))
        self.__signature__ = inspect.Signature(parameters)
        self._limit = RequestLimit(problem_app, as_application, given.pop("limiter"), blocking=False, **given)

    async def __call__(self, *, request: HTTPConnection, response: Response, **solved: Any) -> Decision | None:
        limit, hits = self._limit, hits_of(request.scope)
        request.scope[_SOLVED] = solved
        if counts_in_memory(solved.get("limiter")) and _holders(solved, "limiter") <= _holders(solved, "unkept"):
            raise not_kept()
        refusal = await limit.check(request, hits)
        if refusal is not None:
            # A dependency can answer only by raising, and add_exception_handler does nothing once the app runs.
            handlers, _ = request.scope.get("starlette.exception_handlers", ({}, {}))
            handlers[_Refused] = _send_refusal
            raise _Refused(refusal, 429 if limit in hits else 503, fields_of(hits))
        write_fields(hits, response.headers)
        return hits[limit].decision if limit in hits else None


class _Refused(HTTPException):
    """An HTTPException, so that an application's own handler for the status takes precedence."""

    def __init__(self, response: App, status: int, headers: dict[str, str]) -> None:
        super().__init__(status, headers=headers)
        self.response = response


async def _send_refusal(request: HTTPConnection, refused: _Refused) -> App:
    return partial(refuse, refused.response)


def _solved(name: str, request: HTTPConnection) -> Any:
    return request.scope[_SOLVED][name]


async def _unkept() -> object:
    """FastAPI holds a dependency's value. A limiter with no more holders than this has dies with the request."""
    return object()


def _holders(solved: dict[str, Any], name: str) -> int:
    return sys.getrefcount(solved[name])


def _as_dependency(function: Any) -> Any:
    """None for a constant or a plain callable of the request, which need nothing from FastAPI."""
    if isinstance(function, type) or not callable(function):
        return None
    try:
        signature = inspect.signature(function, eval_str=True)
    except (ValueError, NameError):  # a builtin with no signature, or a hint that only a type checker knows
        return None
    parameters = list(signature.parameters.values())
    # FastAPI fills any parameter that it is not told about from the query string, so clients would choose their keys.
    shown = [parameters.pop(0).replace(annotation=HTTPConnection)] if parameters and _is_request(parameters[0]) else []
    if shown and not any(_is_declared(other) or (_is_required(other) and _is_typed(other)) for other in parameters):
        return None
    for parameter in parameters:
        typed = _is_typed(parameter)
        if _is_declared(parameter) or (typed and (_is_required(parameter) or len(signature.parameters) == 1)):
            shown.append(parameter)
        elif _is_required(parameter) or (typed and parameter.name not in getattr(function, "keywords", ())):
            raise TypeError(
                f"any client could set {parameter.name!r} of {function!r} in the query string. Write Query() if that "
                "is meant, and otherwise bind it with functools.partial or a closure."
            )
    if shown == list(signature.parameters.values()):
        return function  # itself, so that FastAPI's cache and overrides apply to it
    dependency: Any = partial(function)
    dependency.__signature__ = signature.replace(parameters=shown)
    return dependency


def _is_declared(parameter: Parameter) -> bool:
    marks = parameter.default, *get_args(parameter.annotation)
    return any(isinstance(mark, params.Depends | params.Param | params.Body) for mark in marks)


def _is_typed(parameter: Parameter) -> bool:
    return parameter.annotation is not Parameter.empty


def _is_required(parameter: Parameter) -> bool:
    variadic = parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
    return parameter.default is Parameter.empty and not variadic


def _is_request(parameter: Parameter) -> bool:
    """Whether its type, if it has one, is one that a request has."""
    hint = parameter.annotation
    kinds = get_args(hint) if get_origin(hint) in (Annotated, Union, UnionType) else (hint,)
    suits = any(
        kind in (Parameter.empty, Any, *HTTPConnection.__mro__)
        or (isinstance(kind, type) and issubclass(kind, HTTPConnection))
        for kind in (get_origin(kind) or kind for kind in kinds)
    )
    return suits and not _is_declared(parameter)
