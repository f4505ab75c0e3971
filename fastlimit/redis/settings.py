"""Where the servers are and how to log in to them, read from a URL or from a redis-py client."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import redis
import redis.asyncio
import redis.asyncio.sentinel
import redis.sentinel
from redis.connection import parse_url

Client = redis.Redis | redis.RedisCluster | redis.asyncio.Redis | redis.asyncio.RedisCluster
Address = tuple[str, int] | str  # a host and port, or the path of a Unix socket

_LOGIN_OPTIONS = ("db", "username", "password", "credential_provider", "client_name")
# A URL that other code uses too may tune that code's connections.
_OTHERS_OPTIONS = {
    *("socket_timeout", "socket_connect_timeout", "socket_keepalive", "retry_on_timeout", "health_check_interval"),
    *("max_connections", "protocol", "decode_responses"),
}
_TLS_SWITCHES = ("ssl_cert_reqs", "ssl_check_hostname")  # the options for which None or False is not the default
_TLS_CLASSES = (redis.SSLConnection, redis.asyncio.SSLConnection)
_STOCK_CLASSES = (
    *_TLS_CLASSES,
    *(redis.Connection, redis.UnixDomainSocketConnection),
    *(redis.asyncio.Connection, redis.asyncio.UnixDomainSocketConnection),
    *(redis.sentinel.SentinelManagedConnection, redis.sentinel.SentinelManagedSSLConnection),
    *(redis.asyncio.sentinel.SentinelManagedConnection, redis.asyncio.sentinel.SentinelManagedSSLConnection),
)


@dataclass(frozen=True, slots=True, eq=False)
class Server:
    address: Address
    tls: bool
    options: Mapping[str, Any] = field(repr=False)  # for a redis-py connection

    def __str__(self) -> str:
        return self.address if isinstance(self.address, str) else "{}:{}".format(*self.address)


@dataclass(frozen=True, slots=True)
class Settings:
    """One server; or, given `seed_nodes`, the servers that those lead to, with the same login."""

    server: Server
    seed_nodes: tuple[Server, ...] = ()  # sentinels, or a cluster's first nodes
    service: str | None = None  # the sentinels' name for it; None in a cluster
    remap: Callable[[tuple[str, int]], tuple[str, int]] | None = None

    def __str__(self) -> str:
        if not self.seed_nodes:
            return f"<{self.server}>"
        return f"<{self.service or 'a cluster'} through {', '.join(map(str, self.seed_nodes))}>"


def read_url(url: str, store_options: dict[str, Any]) -> Settings:
    """Also overwrites those of `store_options` that the query names."""
    url = re.sub(r"^valkey(?=s?://)", "redis", url.strip())
    try:
        parts = urlsplit(url)
        given: dict[str, Any] = dict(parse_url(url))  # type: ignore[no-untyped-call]
        if parts.fragment or (parts.netloc and "@" in parts.path + parts.query):
            raise ValueError  # a password has spilled out of its place
        if parts.scheme != "unix" and parts.path.strip("/"):
            int(parts.path.strip("/"))  # redis-py would take anything else for database 0
        if "timeout" in given:
            given["timeout"] = float(given["timeout"])
    except ValueError:  # whose text may quote the password
        raise ValueError(
            "a Redis URL is redis://user:password@host:port/db, rediss://... or unix:///path, with any special "
            "characters percent-encoded, and with numbers for its port, db and timeout"
        ) from None
    for name in store_options.keys() & given.keys():
        store_options[name] = given.pop(name)
    cluster = given.pop("cluster", "false")
    if cluster not in ("true", "false"):
        raise ValueError(f"the store's cluster must be true or false, not {cluster!r}")
    connection_class = given.pop("connection_class", redis.Connection)
    if connection_class is redis.SSLConnection:  # redis-py 5 would not check the name
        demand = given["ssl_cert_reqs"] = given.get("ssl_cert_reqs", "required").lower().removeprefix("cert_")
        given.setdefault("ssl_check_hostname", demand != "none")
    server = _server(given, connection_class)
    for name in given.keys() - {"host", "port", "path", *_LOGIN_OPTIONS, *_OTHERS_OPTIONS, *server.options}:
        raise ValueError(
            f"this store has no option {name!r}, only {', '.join(store_options)}, cluster, db, client_name and, "
            "with rediss://, ssl_*"
        )
    try:  # or a mistake would pass for an outage at each call
        connection_class(**server.options)
    except (redis.RedisError, TypeError) as error:
        raise ValueError(f"redis-py refuses the URL's options: {error}") from None
    return Settings(server, (server,) if cluster == "true" else ())


def read_client(client: Any) -> Settings:
    if isinstance(client, redis.RedisCluster | redis.asyncio.RedisCluster):
        nodes: Any = client.nodes_manager
        options = nodes.connection_kwargs
        connection_class = options.get("connection_class", redis.Connection)
        seed_nodes = tuple(
            _server({**options, "host": node.host, "port": node.port}, connection_class)
            for node in nodes.startup_nodes.values()
        )
        return Settings(seed_nodes[0], seed_nodes, remap=nodes.address_remap)
    if not isinstance(client, redis.Redis | redis.asyncio.Redis):
        raise TypeError(f"expected a URL or a redis-py client, not {type(client).__name__}")
    pool: Any = client.connection_pool
    server = _server(pool.connection_kwargs, pool.connection_class)
    if not hasattr(pool, "sentinel_manager"):
        return Settings(server)
    if not pool.is_master:
        raise ValueError("a limiter writes, so it needs the client from master_for, not slave_for")
    sentinels = tuple(read_client(sentinel).server for sentinel in pool.sentinel_manager.sentinels)
    return Settings(server, sentinels, pool.service_name)


def _server(given: Mapping[str, Any], connection_class: type) -> Server:
    if connection_class not in _STOCK_CLASSES:
        raise ValueError(
            "RedisStore opens its own connections to the client's address, so it cannot use the connection_class "
            f"{getattr(connection_class, '__name__', 'that was given')}. Give it a URL or a client with one of "
            "redis-py's own classes; in place of fakeredis, use store='memory://'."
        )
    tls = bool(given.get("ssl")) or issubclass(connection_class, _TLS_CLASSES)
    options = {
        name: value
        for name, value in given.items()
        if (name in _LOGIN_OPTIONS or (tls and name.startswith("ssl_"))) and (value or name in _TLS_SWITCHES)
    }
    return Server(given.get("path") or (given.get("host", "localhost"), int(given.get("port", 6379))), tls, options)
