import ipaddress
import random

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from fastlimit.http import ClientIP

PROXIES = ["10.0.0.0/8", "10.1.0.0/16", "2001:db8:ffff::/48", "192.0.2.1"]


def as_scope(peer, *lines, header="X-Forwarded-For"):
    headers = [(header.encode(), line.encode("latin-1")) for line in lines]
    return {"type": "http", "client": None if peer is None else (peer, 5000), "headers": headers}


def as_environ(peer, *lines, header="X-Forwarded-For"):
    forwarded = {f"HTTP_{header.upper().replace('-', '_')}": ",".join(lines)} if lines else {}
    return forwarded if peer is None else {"REMOTE_ADDR": peer, **forwarded}


@pytest.fixture(params=[as_scope, as_environ], scope="module")
def sent(request):
    return request.param


@pytest.mark.parametrize(
    ("key", "spellings"),
    [
        ("203.0.113.7", ["203.0.113.7", "203.0.113.7:5000", "203.0.113.7:5001", "::ffff:203.0.113.7"]),
        ("203.0.113.8", ["::ffff:203.0.113.8", "::FFFF:cb00:7108", "[::ffff:203.0.113.8]:1"]),
        ("2001:db8::/56", ["2001:db8::1.2.3.4", "2001:DB8:0:ff::9", "[2001:db8::9]:51000", "[2001:db8::9]"]),
        ("2001:db8:0:100::/56", ["2001:db8:0:100::"]),
        ("fe80::/56", ["fe80::1%eth0", "fe80::1%eth0:51000"]),
        (
            "2001:db8:1::/56",
            ["2001:db8:1::9:51000", "2001:db8:1::9:443", "2001:db8:1:2:3:4:5:6:443"],
        ),
        ("203.0.113.9", ["64:ff9b::203.0.113.9", "64:ff9b::cb00:7109", "::ffff:203.0.113.9:5000"]),
        ("64:ff9b:1::cb00:7109/128", ["64:ff9b:1::203.0.113.9"]),
    ],
)
def test_an_address_has_one_key_however_it_is_written(sent, key, spellings):
    assert {ClientIP()(sent(text)) for text in spellings} == {key}
    assert {ClientIP(1)(sent("10.0.0.1", text)) for text in spellings} == {key}


def test_peers_with_no_address_share_a_key(sent):
    assert {ClientIP(PROXIES)(sent(peer, "203.0.113.7")) for peer in (None, "", "testclient", "/a.sock")} == {"unknown"}


@pytest.mark.parametrize("trusted", [(), 1, PROXIES])
def test_a_peer_with_no_address_is_logged_once(sent, trusted, caplog):
    key = ClientIP(trusted)
    key(sent("203.0.113.7"))
    assert caplog.messages == []
    assert key(sent(None)) == key(sent("")) == "unknown"
    assert ["share one limit" in message for message in caplog.messages] == [True]


def test_keys_agree_with_the_standard_library(sent):
    generator = random.Random(1)
    for _ in range(2000):
        address, prefix = ipaddress.IPv6Address(generator.getrandbits(128)), generator.randint(1, 128)
        key = ClientIP(ipv6_prefix=prefix)(sent(str(address)))
        assert ipaddress.ip_network(key) == ipaddress.ip_network((address, prefix), strict=False)


@pytest.mark.parametrize(
    ("trusted", "peer", "lines", "key"),
    [
        ((), "10.0.0.1", ["203.0.113.7"], "10.0.0.1"),
        (0, "10.0.0.1", ["203.0.113.7"], "10.0.0.1"),
        (PROXIES, "198.51.100.1", ["203.0.113.7"], "198.51.100.1"),
        (PROXIES, "10.0.0.1", [], "10.0.0.1"),
        (PROXIES, "10.0.0.0", ["6.6.6.6, 203.0.113.7, 10.255.255.255"], "203.0.113.7"),
        (PROXIES, "10.1.0.1", ["6.6.6.6", "11.0.0.0", "192.0.2.1"], "11.0.0.0"),
        (PROXIES, "::ffff:10.0.0.1", ["6.6.6.6,9.255.255.255,\t[2001:db8:ffff::1]:80"], "9.255.255.255"),
        (PROXIES, "10.0.0.1", ["10.0.0.3, 10.0.0.2"], "10.0.0.3"),
        (PROXIES, "10.0.0.1", ["6.6.6.6, unknown, 10.0.0.2"], "10.0.0.2"),
        (PROXIES, "64:ff9b::10.0.0.1", ["203.0.113.7"], "10.0.0.1"),
        (1, "10.0.0.1", ["2001:db8::9:port"], "10.0.0.1"),
        (1, None, ["6.6.6.6, 203.0.113.7"], "203.0.113.7"),
        (2, "10.0.0.1", ["6.6.6.6, 203.0.113.7", "198.51.100.1"], "203.0.113.7"),
        (2, "10.0.0.1", ["6.6.6.6"], "10.0.0.1"),
        (1, "10.0.0.1", ["6.6.6.6, 01.2.3.4.5"], "10.0.0.1"),
    ],
)
def test_only_what_proxies_wrote_is_believed(sent, trusted, peer, lines, key):
    assert ClientIP(trusted)(sent(peer, *lines)) == key


@pytest.mark.parametrize(
    ("line", "key"),
    [
        ('for=6.6.6.6;proto=https, For="[2001:db8::9]:51000"', "2001:db8::/56"),
        ('for="6.6.6.6, by=10.0.0.1; for="203.0.113.7:_port"', "203.0.113.7"),
        ('for=203.0.113.7;host="x,for=6.6.6.6;y="', "203.0.113.7"),
        (r'for=203.0.113.7;host="x\",for=6.6.6.6;y=\"\\"', "203.0.113.7"),
        ("for=6.6.6.6, for=_hidden", "10.0.0.1"),
        ("for=6.6.6.6, proto=https", "10.0.0.1"),
    ],
)
@pytest.mark.parametrize("trusted", [1, PROXIES])
def test_the_forwarded_header(sent, trusted, line, key):
    assert ClientIP(trusted, header="Forwarded")(sent("10.0.0.1", line, header="forwarded")) == key


def test_only_the_named_header_is_read(sent):
    assert ClientIP(1)(sent("10.0.0.1", "for=6.6.6.6", header="Forwarded")) == "10.0.0.1"
    named = ClientIP(1, header="X-Real-IP")
    assert named(sent("10.0.0.1", "6.6.6.6")) == "10.0.0.1"
    assert named(sent("10.0.0.1", "203.0.113.7", header="x-real-ip")) == "203.0.113.7"


PIECES = [*'",;:=[]%\\ \t\0\xff.', "for=", "6.6.6.6", "10.0.0.2", "::", "::ffff:", "2001:db8::1"]
junk = st.binary().map(lambda raw: raw.decode("latin-1")) | st.lists(st.sampled_from(PIECES)).map("".join)


@pytest.mark.parametrize(("header", "entry"), [("X-Forwarded-For", "{}"), ("Forwarded", 'for="{}";proto=https')])
@pytest.mark.parametrize("trusted", [1, PROXIES])
@seed(1)
@settings(max_examples=300, deadline=None, database=None)
@given(junk)
def test_any_bytes_give_a_key_and_cannot_displace_a_proxys_entry(sent, trusted, header, entry, text):
    key = ClientIP(trusted, header=header)
    ipaddress.ip_network(key(sent("10.0.0.1", text, header=header)))
    assert key(sent("10.0.0.1", text, entry.format("203.0.113.7"), header=header)) == "203.0.113.7"


def test_an_ignored_header_from_a_private_peer_is_logged_once(sent, caplog):
    key = ClientIP()
    key(sent("10.0.0.1"))
    key(sent("8.8.8.8", "203.0.113.7"))
    ClientIP(1)(sent("10.0.0.1", "203.0.113.7"))
    ClientIP(PROXIES)(sent("10.0.0.1", "203.0.113.7"))
    assert caplog.messages == []
    key(sent("10.0.0.1", "for=203.0.113.7", header="Forwarded"))
    key(sent("10.0.0.1", "203.0.113.7"))
    assert ["trusted_proxies" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"trusted_proxies": "10.0.0.0/8"}, TypeError, "list of networks"),
        ({"trusted_proxies": True}, TypeError, "trusted_proxies"),
        ({"trusted_proxies": -1}, ValueError, "trusted_proxies"),
        ({"trusted_proxies": ["*"]}, ValueError, "network"),
        ({"trusted_proxies": ["10.0.0.1/8"]}, ValueError, "host bits"),
        ({"trusted_proxies": ["0.0.0.0/0"]}, ValueError, "number of hops"),
        ({"trusted_proxies": [2]}, ValueError, "number of hops"),
        ({"ipv6_prefix": 129}, ValueError, "ipv6_prefix"),
        ({"header": "HTTP_X_REAL_IP"}, ValueError, "as it is sent"),
    ],
)
def test_bad_settings(options, error, message):
    with pytest.raises(error, match=message):
        ClientIP(**options)


def test_something_that_is_no_request():
    with pytest.raises(TypeError, match="not str"):
        ClientIP()("203.0.113.7")


@pytest.mark.parametrize(("rewritten", "key"), [("203.0.113.7", "203.0.113.7"), ("198.51.100.9", "unknown")])
def test_a_peer_that_the_server_took_from_another_header_must_agree_with_the_proxys(rewritten, key):
    scope = as_scope(rewritten, f"192.0.2.200, {rewritten}")
    scope["headers"].append((b"x-real-ip", b"203.0.113.7"))
    assert ClientIP(["127.0.0.1"], header="X-Real-IP")(scope) == key


def test_a_bare_network_is_not_taken_for_a_list_of_them():
    with pytest.raises(TypeError, match="list of networks"):
        ClientIP(ipaddress.ip_network("10.0.0.0/8"))


def test_an_iterator_of_headers_is_left_for_the_app():
    scope = {"type": "http", "client": None, "headers": iter([(b"authorization", b"secret")])}
    ClientIP()(scope)
    assert list(scope["headers"]) == [(b"authorization", b"secret")]
