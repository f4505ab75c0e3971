"""The names of a limiter's keys in Redis. Every release must agree on them."""

import hashlib
import re
from urllib.parse import quote

from fastlimit.policies import Policy, identity

_LONGEST_KEY = 200  # bytes; a longer one is named by its digest


def hash_tag(name: bytes) -> bytes:
    """The first braces and what is in them, by which a cluster or a proxy places the name."""
    return name[name.index(b"{") : name.index(b"}") + 1]


class Names:
    """`prefix:name:digest:{:key}:policy`. A cluster places a name by what is in its first braces.

    A `per_key=False` budget must be on the same node as every key, so then `name:digest` is in braces too.
    """

    def __init__(self, prefix: str, name: str, policies: tuple[Policy, ...]) -> None:
        limiter = f"{quote(name[:64], safe='', errors='surrogatepass')}:{identity(name, policies)[:12].hex()}"
        if not all(policy.per_key for policy in policies):
            limiter = f"{{{limiter}}}"
        self.stem = f"{prefix}:{limiter}:".encode("utf-8", "surrogatepass")
        self.pattern = re.sub(rb"[\\*?\[\]]", rb"\\\g<0>", self.stem) + b"*"
        self.endings = [(policy.per_key, b":%d" % index) for index, policy in enumerate(policies)]

    def of(self, key: bytes) -> list[bytes]:
        """One for each policy."""
        if len(key) > _LONGEST_KEY:
            own = b"%b{#%b}" % (self.stem, hashlib.sha256(key).hexdigest().encode())
        else:
            own = b"%b{:%b}" % (self.stem, key.replace(b"%", b"%25").replace(b"}", b"%7D"))
        return [(own if per_key else self.stem + b"all") + ending for per_key, ending in self.endings]

    def owned_by(self, key: bytes) -> list[bytes]:
        return [name for name, (per_key, _) in zip(self.of(key), self.endings, strict=True) if per_key]
