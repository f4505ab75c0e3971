"""IP addresses as 128-bit integers, with IPv4 in its mapped place so that each address has one value."""

from collections.abc import Iterable
from ipaddress import IPv4Network, IPv6Network, collapse_addresses, ip_network
from socket import AF_INET, AF_INET6, inet_ntop, inet_pton

Network = str | IPv4Network | IPv6Network

_IPV4 = 0xFFFF << 32


def parse(text: str) -> int | None:
    """Any port, brackets or zone are dropped. None if the text is not an address."""
    host, _, rest = text.partition(":")
    try:
        if ":" not in rest:
            return _IPV4 | int.from_bytes(inet_pton(AF_INET, host))
        host = text[1:].partition("]")[0] if text[0] == "[" else text
        return int.from_bytes(inet_pton(AF_INET6, host.partition("%")[0]))
    except (OSError, ValueError):
        return None


def group(address: int, ipv6_prefix: int) -> str:
    """An IPv4 address as text, or the network that an IPv6 address is in."""
    if address >> 32 == 0xFFFF:
        return inet_ntop(AF_INET, (address - _IPV4).to_bytes(4))
    host_bits = 128 - ipv6_prefix
    return f"{inet_ntop(AF_INET6, (address >> host_bits << host_bits).to_bytes(16))}/{ipv6_prefix}"


def edges_of(networks: Iterable[Network]) -> list[int]:
    """Where the networks begin and end, in order: an address is in one if an odd number of edges are not above it."""
    merged = collapse_addresses(_as_ipv6(ip_network(network)) for network in networks)
    return [edge for network in merged for edge in (int(network[0]), int(network[-1]) + 1)]


def _as_ipv6(network: IPv4Network | IPv6Network) -> IPv6Network:
    if isinstance(network, IPv6Network):
        return network
    return IPv6Network((_IPV4 | int(network[0]), 96 + network.prefixlen))
