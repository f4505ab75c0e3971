"""The Lua script, put together from the files beside this one."""

from functools import cache
from importlib.resources import files

from fastlimit.policies import Algorithm
from fastlimit.redis.client.scripts import by_digest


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
    return by_digest(source)
