"""Calling a script by its digest, or by its source where the server does not have it."""

import hashlib

from fastlimit.redis.client.resp import bulk

_sources: dict[bytes, bytes] = {}  # by digest


def by_digest(source: bytes) -> bytes:
    """The first two arguments of a call."""
    digest = hashlib.sha1(source, usedforsecurity=False).hexdigest().encode()
    _sources[digest] = source
    return bulk(b"EVALSHA") + bulk(digest)


def with_source(command: bytes) -> bytes:
    header, *arguments, rest = command.split(b"\r\n", 5)
    return b"%b\r\n%b%b%b" % (header, bulk(b"EVAL"), bulk(_sources[arguments[-1]]), rest)
