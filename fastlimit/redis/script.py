"""The Lua script, put together from the files beside this one."""

import hashlib
from functools import cache
from importlib.resources import files

from fastlimit.policies import Algorithm
from fastlimit.redis.client.resp import bulk

_sources: dict[bytes, bytes] = {}  # by digest


@cache
def script_for(algorithms: frozenset[Algorithm]) -> bytes:
    """How a call begins. The server defines every function anew for each call, so unused parts are left out."""
    users = {
        "bucket": {Algorithm.TOKEN_BUCKET, Algorithm.LEAKY_BUCKET},
        "window": {Algorithm.WINDOW, Algorithm.LOG},
        "log": {Algorithm.LOG},
    }
    parts = ["numbers", "state", *(part for part in users if users[part] & algorithms), "requests"]
    source = b"\n".join(files("fastlimit.redis").joinpath("lua", f"{part}.lua").read_bytes() for part in parts)
    digest = hashlib.sha1(source, usedforsecurity=False).hexdigest().encode()
    _sources[digest] = source
    return bulk(b"EVALSHA") + bulk(digest)


def with_source(command: bytes) -> bytes:
    """The same call, for a server that does not have the script."""
    header, *by_digest, rest = command.split(b"\r\n", 5)
    return b"%b\r\n%b%b%b" % (header, bulk(b"EVAL"), bulk(_sources[by_digest[-1]]), rest)
