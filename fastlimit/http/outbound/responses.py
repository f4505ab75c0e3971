"""Any client library's response: its status, the hits that were made for it, and closing it."""

from typing import Any, NamedTuple

from fastlimit._core import Decision
from fastlimit.http.outbound.verbs import Verbs, in_task
from fastlimit.limiter import Limiter


class Hit(NamedTuple):
    limiter: Limiter
    decision: Decision


def status_of(response: Any) -> int | None:
    """None for what is not a response."""
    status = getattr(response, "status_code", None) or getattr(response, "status", None)
    return status if isinstance(status, int) else None


def hits_on(response: Any) -> list[Hit]:
    response = getattr(response, "http_response", response)  # An SDK's raw response wraps httpx2's.
    # A transport that wraps another may make a new response, but it passes the extensions on.
    notes = response.extensions if hasattr(response, "extensions") else vars(response)
    hits: list[Hit] = notes.setdefault("fastlimit.hits", [])
    return hits


async def discard(response: Any, verbs: Verbs) -> None:
    if verbs is in_task and hasattr(response, "aclose"):
        await response.aclose()
    else:
        response.close()
