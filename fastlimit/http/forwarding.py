"""Reading RFC 7239's Forwarded header, of which only the right end was written by proxies."""

import re

# One `name=value` and the separator before it, written backwards. A quoted value may hold separators and \" escapes.
_REVERSED_PAIR = re.compile(r'((?:[^",;]++|"(?:[^"]++|"\\)*+")*+)([,;]|\Z)')


def forwarded_hops(header: str) -> list[str]:
    """Each hop's `for`. The text is read backwards, so that a client's open quote cannot swallow a proxy's entry."""
    backwards, position, hops = header[::-1], 0, [""]
    while match := _REVERSED_PAIR.match(backwards, position):
        pair, separator = match.groups()
        name, _, value = pair[::-1].strip().partition("=")
        if name.lower() == "for":
            hops[-1] = value.strip('"')
        if not separator:
            break
        if separator == ",":
            hops.append("")
        position = match.end()
    return hops[::-1]
