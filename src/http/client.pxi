# Finding a request's client. An address is 16 bytes, with IPv4 in its mapped place so that each has one value.

cimport cython
from libc.string cimport memcmp, memcpy, memset

cdef object AF_INET, AF_INET6, inet_ntop, inet_pton
from _socket import AF_INET, AF_INET6, inet_ntop, inet_pton


cdef struct Address:
    unsigned char octets[16]


cdef const char* MAPPED = b"\0\0\0\0\0\0\0\0\0\0\xff\xff"
cdef const char* NAT64 = b"\0\x64\xff\x9b\0\0\0\0\0\0\0\0"  # 64:ff9b::/96, which an IPv4 address follows
cdef const char* LOCAL_NAT64 = b"\0\x64\xff\x9b\0\x01"  # 64:ff9b:1::/48, where each site chooses its place


cdef bytes pack_ipv6(str text):
    """Some proxies append a port with no brackets. If the whole is an address too, it is taken as one."""
    try:
        return inet_pton(AF_INET6, text.partition("%")[0] if "%" in text else text)
    except OSError:
        host, _, port = text.rpartition(":")
        if not port.isdecimal():
            raise
        return inet_pton(AF_INET6, host)


cdef bint parse_address(str text, Address* address) except -1:
    """Any port, brackets or zone are dropped. Text that is no address gives false, and leaves `address` alone."""
    cdef Py_ssize_t colon = text.find(":")
    cdef bytes packed
    try:
        if colon < 0 or text.find(":", colon + 1) < 0:
            packed = inet_pton(AF_INET, text if colon < 0 else text[:colon])
            memcpy(address.octets, MAPPED, 12)
        else:
            packed = pack_ipv6(text[1:].partition("]")[0] if text[0] == "[" else text)
    except (OSError, ValueError):
        return False
    memcpy(&address.octets[16 - len(packed)], <const char*>packed, len(packed))
    return True


cdef str address_key(Address address, int ipv6_prefix):
    """An IPv4 address as text, or the network that an IPv6 address is in."""
    cdef unsigned char* octets = address.octets
    if memcmp(octets, MAPPED, 12) == 0 or memcmp(octets, NAT64, 12) == 0:
        return f"{octets[12]}.{octets[13]}.{octets[14]}.{octets[15]}"
    if memcmp(octets, LOCAL_NAT64, 6) == 0:
        ipv6_prefix = 128
    if ipv6_prefix < 128:
        octets[ipv6_prefix // 8] &= 0xFF00 >> (ipv6_prefix % 8)
        memset(octets + ipv6_prefix // 8 + 1, 0, 15 - ipv6_prefix // 8)
    return f"{inet_ntop(AF_INET6, octets[:16])}/{ipv6_prefix}"


cdef bint is_among(const Address* address, bytes networks) noexcept:
    """`networks` holds the first and the last address of each."""
    cdef const char* bounds = PyBytes_AS_STRING(networks)
    cdef Py_ssize_t at
    for at in range(0, PyBytes_GET_SIZE(networks) - 31, 32):
        if memcmp(bounds + at, address, 16) <= 0 <= memcmp(bounds + at + 16, address, 16):
            return True
    return False


cdef inline bint same_name(name, bytes lower) except -1:
    return len(name) == len(lower) and (name == lower or name.lower() == lower)


@cython.final
cdef class HeaderReader:
    """Reads the named headers from a scope or an environ, as one list."""

    cdef list in_scope, in_environ

    def __cinit__(self, *names):
        self.in_scope = [name.lower().encode() for name in names]
        self.in_environ = ["HTTP_" + name.upper().replace("-", "_") for name in names]

    cdef str read(self, dict source):
        cdef list lines = []
        if "type" in source:
            if not isinstance(source["headers"], (list, tuple)):  # an iterator, which the app has yet to read
                source["headers"] = list(source["headers"])
            for name, value in source["headers"]:
                for wanted in self.in_scope:
                    if same_name(name, wanted):
                        lines.append((<bytes?>value).decode("latin-1"))
        else:
            for wanted in self.in_environ:
                if wanted in source:
                    lines.append(source[wanted])
        return ",".join(lines)


cdef dict source_of(request):
    if isinstance(request, dict):
        return <dict>request
    for name in ("environ", "META", "scope"):
        source = getattr(request, name, None)
        if source is not None:
            return <dict>source if isinstance(source, dict) else dict(source)
    raise TypeError(f"expected a request, an ASGI scope or a WSGI environ, not {type(request).__name__}")


cdef class ClientFinder:
    """The base of ClientIP, which checks the settings."""

    cdef int hops, ipv6_prefix
    cdef bytes proxies, private
    cdef HeaderReader header, unexpected
    cdef HeaderReader rival  # X-Forwarded-For, unless that is `header`
    cdef object split  # makes the header a list of hops; None if commas do that
    cdef object warn_of_proxy, warn_of_unknown  # Each is called at most once.
    cdef bint warned_of_proxy, warned_of_unknown

    def __init__(
        self,
        int hops,
        bytes proxies not None,
        int ipv6_prefix,
        HeaderReader header not None,
        HeaderReader rival,
        split,
        bytes private not None,
        HeaderReader unexpected not None,
        warn_of_proxy,
        warn_of_unknown,
    ):
        self.hops, self.proxies, self.ipv6_prefix = hops, proxies, ipv6_prefix
        self.header, self.split, self.private, self.unexpected = header, split, private, unexpected
        self.rival, self.warn_of_proxy, self.warn_of_unknown = rival, warn_of_proxy, warn_of_unknown

    def __call__(self, request):
        return self.key_of(request)

    @cython.final
    cdef str key_of(self, request):
        if self.header is None:
            raise TypeError("a subclass of ClientIP must call its __init__")
        cdef dict source = source_of(request)
        cdef Address address
        client = source.get("client")
        peer = client[0] if client else source.get("REMOTE_ADDR")
        cdef bint known = peer is not None and parse_address(peer, &address)
        if self.hops:
            known |= parse_address(self.counted_hop(source), &address)
        elif self.proxies:
            if known and is_among(&address, self.proxies):
                self.pass_proxies(source, &address)
            elif known and self.rival is not None:
                known = not self.is_planted(source, &address)
        elif known and not self.warned_of_proxy and is_among(&address, self.private) and self.unexpected.read(source):
            self.warned_of_proxy = True
            self.warn_of_proxy()
        if known:
            return address_key(address, self.ipv6_prefix)
        if not self.warned_of_unknown:
            self.warned_of_unknown = True
            self.warn_of_unknown()
        return "unknown"

    @cython.final
    cdef bint is_planted(self, dict source, const Address* peer) except -1:
        """Whether the server took the peer from an X-Forwarded-For that the proxies' own header does not bear out.

        uvicorn does that by default, and proxies that write another header pass this one on as the client sent it.
        """
        cdef Address named = peer[0]
        for hop in self.rival.read(source).split(","):
            if parse_address(hop.strip(), &named) and memcmp(&named, peer, 16) == 0:
                self.pass_proxies(source, &named)
                return memcmp(&named, peer, 16) != 0
        return False

    @cython.final
    cdef list forwarded(self, dict source):
        cdef str text = self.header.read(source)
        return text.split(",") if self.split is None else self.split(text)

    @cython.final
    cdef str counted_hop(self, dict source):
        cdef list hops = self.forwarded(source)
        return hops[len(hops) - self.hops].strip() if len(hops) >= self.hops else ""

    @cython.final
    cdef int pass_proxies(self, dict source, Address* address) except -1:
        """Whatever a proxy could not name shares that proxy's key."""
        for hop in reversed(self.forwarded(source)):
            if not (parse_address(hop.strip(), address) and is_among(address, self.proxies)):
                break
        return 0
