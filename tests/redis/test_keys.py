"""What is stored, under which names, and for how long."""

import json
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

import fastlimit
from fastlimit import FixedWindow, Limiter, ManualClock, RedisStore, StoreError, TokenBucket
from tests.helpers import each_kind, in_threads
from tests.redis.servers import eventually

FORMAT_1 = json.loads((Path(__file__).parent / "format-1.json").read_text())


@pytest.mark.parametrize("stored", FORMAT_1, ids=lambda stored: stored["policy"])
def test_values_of_format_1_can_be_read(server, stored):
    """Every release must pass this with the file unchanged. Costs 1, 2 and 3 were admitted 25, 15 and 5 s ago."""
    server.client.set(stored["key"], bytes.fromhex(stored["value"]))
    policy = getattr(fastlimit, stored["policy"])("7/minute", **stored["options"])
    limiter = Limiter(policy, name="login", store=server.url, clock=ManualClock(1_800_000_030))
    decision = limiter.peek("alice", 7)
    assert [decision.remaining, decision.retry_after] == stored["remaining and retry_after"]


@pytest.mark.parametrize("value", [b"\2" + bytes(100), b"\1"])
def test_an_unknown_value_is_an_error_and_is_left_alone(server, value):
    limiter = Limiter("5/hour", name="a", store=server.url)
    limiter.allow()
    (name,) = server.client.keys()
    server.client.set(name, value)
    with pytest.raises(StoreError, match="cannot read"):
        limiter.allow()
    assert server.client.get(name) == value
    assert limiter.allow("another key")


@each_kind()
@pytest.mark.parametrize("hits", [1, 40])
def test_a_key_expires_when_it_is_as_new(server, kind, hits):
    limiter = Limiter(kind("50/year"), name="a", store=server.url)
    start = time.monotonic()
    decisions = [limiter.hit() for _ in range(hits)]
    (name,) = server.client.keys()
    life = server.client.pttl(name) / 1000
    assert decisions[-1].reset_after - (time.monotonic() - start) <= life <= decisions[-1].reset_after + 0.01


@each_kind()
def test_the_servers_clock_gives_permits_back(server, kind):
    limiter = Limiter(kind("1/100ms"), name="a", store=server.url)
    start = time.time()
    first = limiter.hit()
    limiter.acquire()
    assert time.time() - start >= first.reset_after > 0
    eventually(lambda: not server.client.keys())


def test_on_a_manual_clock_keys_live_an_hour(server, clock):
    Limiter(TokenBucket("1000/s"), name="a", store=server.url, clock=clock).allow()
    assert server.client.ttl(*server.client.keys()) >= 3599


@each_kind()
def test_what_consumes_nothing_stores_nothing(server, kind):
    limiter = Limiter(kind("1/hour"), name="a", store=server.url)
    limiter.peek(), limiter.hit(cost=0), limiter.hit(cost=2)
    assert not server.client.keys()


def test_keys_stay_text_and_stay_apart(server):
    limiter = Limiter("1/hour", FixedWindow("1/hour"), name="a", store=server.url)
    keys = ["", "}", "%7D", "{a}", "a}:0", "a", "*", "\r\nFLUSHALL\r\n", "żółć", "x" * 9999, "x" * 10_000, b"\xff"]
    assert all(map(limiter.allow, keys))
    assert not any(limiter.allow_many(keys))
    assert len(server.client.keys("fastlimit:a:*:{:żółć}:?")) == 2
    assert max(map(len, server.client.keys())) < 120


def test_clear_touches_only_its_own_keys(server, way):
    def limiter(name, prefix, policy="1/hour"):
        return way(Limiter(policy, name=name, store=RedisStore(server.url, prefix)))

    cleared = limiter("a*", "[p]*?\\")
    others = [limiter("a*", "p"), limiter("a*b", "[p]*?\\"), limiter("a*", "[p]*?\\", FixedWindow("1/hour"))]
    assert all(cleared.allow_many(range(3000)))
    assert all(other.allow() for other in others)
    listings = server.calls("keys")
    cleared.clear()
    assert (server.client.dbsize(), server.calls("keys")) == (len(others), listings)
    assert not any(other.allow() for other in others)


def test_a_batch_takes_few_calls_of_bounded_size(server, way):
    limiter = way(Limiter("1/hour", "5/day", name="a", store=server.url))
    limiter.peek()
    before = server.calls("evalsha")
    assert list(limiter.allow_many([*range(640)] * 2)) == [True] * 640 + [False] * 640
    assert server.calls("evalsha") - before == 10


def test_a_decision_reads_little_of_a_long_log(server, clock):
    limiter = Limiter("5000/5000s", name="a", store=server.url, clock=clock)
    for _ in range(12_000):
        assert limiter.allow()
        clock.advance(1)
    before = server.calls("getrange")
    assert limiter.hit(cost=3000).retry_after == 2999
    assert server.calls("getrange") - before < 40
    assert server.client.strlen(*server.client.keys()) < 2 * 5001 * 20 + 100


def test_a_crowd_of_threads_is_not_an_outage(own_server):
    limiter = Limiter("100/hour", name="a", store=RedisStore(own_server.url, timeout=20, on_error="allow"))
    own_server.client.config_set("maxclients", 70)
    own_server.client.client_pause(500)
    assert sum(in_threads(*[limiter.allow] * 500)) == 100


def take_ten(limiter):
    return sum(limiter.allow() for _ in range(10))


def test_spawned_workers_share_the_limit(redis_store):
    limiter = Limiter("5/hour", name="a", store=redis_store())
    with ProcessPoolExecutor(4, multiprocessing.get_context("spawn")) as pool:
        assert sum(pool.map(take_ten, [limiter] * 4)) == 5
