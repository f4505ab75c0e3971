"""The hits that one request has made, which travel in its scope or environ from one limit to the next."""

from collections.abc import Reversible
from typing import Any, Protocol

from fastlimit._core import Decision, RequestHit, fields_of
from fastlimit.http.fields import RETRY_AFTER
from fastlimit.http.outbound.responses import Hit, hits_on, status_of
from fastlimit.limiter import Limiter

HITS = "fastlimit.hits"

Hits = dict[object, RequestHit]  # by the limit that made each


class Headers(Protocol):
    def __contains__(self, name: str, /) -> bool: ...

    def __setitem__(self, name: str, value: str, /) -> None: ...


def decision_of(request: Any, limiter: Limiter | None = None) -> Decision | None:
    """The latest Decision, or the latest on `limiter`'s counts, with any numbers, or None.

    It takes an incoming request, scope or environ, or the response to an outgoing request.
    """
    hits: Reversible[Hit | RequestHit] = hits_on(request) if status_of(request) else hits_of(request).values()
    for hit in reversed(hits):
        if limiter is None or limiter._backend.origin is hit.limiter._backend.origin:
            return hit.decision
    return None


def hits_of(request: Any) -> Hits:
    if not isinstance(request, dict):
        # The scope comes first: Django's META leaves out what ASGI middleware put there.
        request = getattr(request, "scope", None) or getattr(request, "environ", None) or request.META
    hits: Hits = request.setdefault(HITS, {})
    return hits


def write_fields(hits: Hits, headers: Headers) -> None:
    """Into a framework's response, which may hold stale ones from a cache. A custom refusal's Retry-After stays."""
    for name, value in fields_of(hits).items():
        if name != RETRY_AFTER or name not in headers:
            headers[name] = value
