"""The default key of a request: who sent it."""

import logging
import re
from bisect import bisect
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from fastlimit._checks import whole
from fastlimit.http.addresses import Network, edges_of, group, parse
from fastlimit.http.forwarding import forwarded_hops, listed_hops

_log = logging.getLogger("fastlimit")

_NO_ADDRESS = "unknown"
_PRIVATE_IPV4 = "10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "169.254.0.0/16", "172.16.0.0/12", "192.168.0.0/16"
_PRIVATE = edges_of([*_PRIVATE_IPV4, "::1", "fc00::/7", "fe80::/10"])


class _Headers:
    """Reads the named headers from a scope or an environ, as one list."""

    def __init__(self, *names: str) -> None:
        self.in_scope = {name.lower().encode() for name in names}
        self.in_environ = [f"HTTP_{name.upper().replace('-', '_')}" for name in names]

    def read(self, source: dict[str, Any]) -> str:
        if "type" in source:
            wanted = self.in_scope
            return b",".join([value for name, value in source["headers"] if name.lower() in wanted]).decode("latin-1")
        return ",".join([source[name] for name in self.in_environ if name in source])


class ClientIP:
    """A request's key: the client's IPv4 address, or its IPv6 network. Takes a request, a scope or an environ.

    `trusted_proxies` is your proxies' networks, or how many of them each request passes through. Without it the
    key is the socket's peer. With it, `header` is the one that your proxies write; no other is read.
    """

    __slots__ = ("_header", "_hops", "_hops_in", "_prefix", "_proxies", "_unexpected")

    def __init__(
        self, trusted_proxies: Iterable[Network] | int = (), ipv6_prefix: int = 56, *, header: str = "X-Forwarded-For"
    ) -> None:
        if isinstance(trusted_proxies, str | bytes):
            raise TypeError(f"trusted_proxies takes a list of networks or a number of hops, not {trusted_proxies!r}")
        if isinstance(trusted_proxies, Iterable):
            self._hops, self._proxies = 0, _trusted(list(trusted_proxies))
        else:
            self._hops, self._proxies = whole("trusted_proxies", trusted_proxies, 0, 100), []
        if not re.fullmatch(r"[A-Za-z0-9-]+", header):
            raise ValueError(f"header must be a name as it is sent, such as 'X-Forwarded-For', not {header!r}")
        self._prefix = whole("ipv6_prefix", ipv6_prefix, 1, 128)
        self._header = _Headers(header)
        self._hops_in = forwarded_hops if header.lower() == "forwarded" else listed_hops
        # To warn of, until that is done
        self._unexpected = None if self._proxies else _Headers(header, "X-Forwarded-For", "Forwarded", "X-Real-IP")

    def __call__(self, request: Any) -> str:
        source = request if isinstance(request, dict) else _source_of(request)
        address = self._counted_hop(source) if self._hops else self._first_untrusted(source)
        return _NO_ADDRESS if address is None else group(address, self._prefix)

    def _counted_hop(self, source: dict[str, Any]) -> int | None:
        address = parse(next(islice(self._forwarded(source), self._hops - 1, None), ""))
        return _peer(source) if address is None else address

    def _first_untrusted(self, source: dict[str, Any]) -> int | None:
        address, proxies = _peer(source), self._proxies
        if address is not None and bisect(proxies, address) & 1:
            for hop in map(parse, self._forwarded(source)):
                if hop is None:  # whatever a proxy could not name shares that proxy's key
                    break
                address = hop
                if not bisect(proxies, hop) & 1:
                    break
        elif self._unexpected and (address is None or bisect(_PRIVATE, address) & 1):
            self._warn_if_proxied(source)
        return address

    def _forwarded(self, source: dict[str, Any]) -> Iterator[str]:
        return self._hops_in(self._header.read(source))

    def _warn_if_proxied(self, source: dict[str, Any]) -> None:
        if (unexpected := self._unexpected) and unexpected.read(source):
            self._unexpected = None
            _log.warning(
                "a private peer sent a forwarding header, which is ignored. If that peer is your proxy, all its "
                "clients share one limit: pass key=ClientIP(trusted_proxies=...)"
            )


def _trusted(networks: list[Network]) -> list[int]:
    if any(isinstance(network, int) or str(network).endswith("/0") for network in networks):
        raise ValueError(
            f"trusted_proxies must list your proxies' own networks, not {networks!r}. "
            "If their addresses are not known, give the number of hops: trusted_proxies=1"
        )
    return edges_of(networks)


def _source_of(request: Any) -> dict[str, Any]:
    for name in ("environ", "META", "scope"):
        source: dict[str, Any] | None = getattr(request, name, None)
        if source is not None:
            return source
    raise TypeError(f"expected a request, an ASGI scope or a WSGI environ, not {type(request).__name__}")


def _peer(source: dict[str, Any]) -> int | None:
    client = source.get("client")
    return parse((client[0] if client else source.get("REMOTE_ADDR")) or "")
