"""The hops that a forwarding header lists, nearest first. Only its right end was written by proxies."""

import re
from collections.abc import Iterator

# One `name=value` and the separator before it, written backwards. A quoted value may hold separators and \" escapes.
_REVERSED_PAIR = re.compile(r'((?:[^",;]++|"(?:[^"]++|"\\)*+")*+)([,;]|\Z)')


def listed_hops(header: str) -> Iterator[str]:
    """For X-Forwarded-For, and headers that hold one address."""
    return map(str.strip, reversed(header.split(",")))


def forwarded_hops(header: str) -> Iterator[str]:
    """For RFC 7239's Forwarded. It is read backwards, so that a client's open quote cannot swallow a proxy's entry."""
    backwards, position, hop = header[::-1], 0, ""
    while match := _REVERSED_PAIR.match(backwards, position):
        pair, separator = match.groups()
        name, _, value = pair[::-1].strip().partition("=")
        if name.lower() == "for":
            hop = value.strip('"')
        if separator != ";":
            yield hop
            hop = ""
        if not separator:
            return
        position = match.end()
