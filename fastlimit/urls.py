"""Stores named by URL. Each is imported only when it is used."""

from collections.abc import Callable
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from fastlimit.memory import MemoryStore
from fastlimit.store import Store

_TABLE_OPTIONS: dict[str, Callable[[str], Any]] = {"max_bytes": int, "when_full": str}


def store_from_url(url: str) -> Store:
    # Errors never quote the URL, which may hold a password.
    if url.strip().startswith(("redis://", "rediss://", "valkey://", "valkeys://", "unix://")):
        from fastlimit.redis import RedisStore

        return RedisStore(url)._shared()
    parts = urlsplit(url.strip())
    if parts.scheme == "memory" and not parts.netloc and parts.path in ("", "/"):
        return MemoryStore(**_options(parts.query, _TABLE_OPTIONS))
    if parts.scheme == "shared" and not parts.fragment:
        from fastlimit.shared import SharedStore
        from fastlimit.shared.files import app_directory

        if parts.netloc and parts.path in ("", "/"):
            return SharedStore(app_directory(parts.netloc), **_options(parts.query, _TABLE_OPTIONS))
        if parts.path and not parts.netloc:
            return SharedStore(unquote(parts.path), **_options(parts.query, _TABLE_OPTIONS))
    raise ValueError(
        "a store's URL is 'memory://', 'shared://myapp', 'shared:///a/directory' (with three slashes), 'redis://host', "
        "'rediss://host', 'valkey://host' or 'unix:///a/redis.sock', and any options as a query"
    )


def _options(query: str, parsers: dict[str, Callable[[str], Any]]) -> dict[str, Any]:
    options = {}
    for name, text in parse_qsl(query, keep_blank_values=True):
        if name not in parsers:
            raise ValueError(f"this store has no option {name!r}, only {', '.join(parsers)}")
        try:
            options[name] = parsers[name](text)
        except ValueError:
            raise ValueError(f"the store's {name} must be a number, not {text!r}") from None
    return options
