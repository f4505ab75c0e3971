"""The Lua script, put together from the files beside this one."""

import re
from functools import cache
from importlib.resources import files

from fastlimit.policies import Algorithm
from fastlimit.redis.client.commands import by_digest

_CONSTANT = re.compile(r'^local (\w+) = ("[^"]*"|[\w.]+) *$', re.MULTILINE)
_USERS = {
    "bucket": {Algorithm.TOKEN_BUCKET, Algorithm.LEAKY_BUCKET},
    "expiry": {Algorithm.WINDOW, Algorithm.LOG},
    "window": {Algorithm.WINDOW},
    "log": {Algorithm.LOG},
}


def source_of(*parts: str) -> str:
    """Constants and aliases are replaced by their values, since the server would allocate each anew for every call."""
    source = "".join(files("fastlimit.redis").joinpath("lua", f"{part}.lua").read_text() for part in parts)
    source = re.sub(r"--.*", "", source)
    constants = dict(_CONSTANT.findall(source))
    return re.sub(r"(?<![\w.])\w+", lambda word: constants.get(word[0], word[0]), _CONSTANT.sub("", source))


@cache
def script_for(algorithms: frozenset[Algorithm], *, counter: bool) -> bytes:
    """How a call begins. The server defines every function anew for each call, so unused parts are left out."""
    used = (part for part, users in _USERS.items() if users & algorithms)
    return by_digest(source_of(*["counter"] * counter, "numbers", "call", *used, "reply").encode())
