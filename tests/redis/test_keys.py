"""What is stored, under which names, and for how long."""

import asyncio
import json
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

import fastlimit
from fastlimit import FixedWindow, Limiter, ManualClock, RedisStore, SlidingLog, StoreError, TokenBucket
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


def overwritten(offset, data):
    return lambda client, name: client.setrange(name, offset, data)


def cut_to(size):
    return lambda client, name: client.set(name, client.get(name)[:size])


DAMAGE = {
    "a later format": (SlidingLog, overwritten(0, b"\2")),
    "another type": (SlidingLog, lambda client, name: client.delete(name) and client.rpush(name, "a")),
    "half a head": (FixedWindow, cut_to(25)),
    "a log without bounds": (SlidingLog, cut_to(60)),
    "a log cut short": (SlidingLog, cut_to(200)),
    "a log without its last byte": (SlidingLog, cut_to(-1)),
    "a log whose total is not its entries'": (SlidingLog, overwritten(80, b"\xff")),
    "a log that has returned more than it held": (SlidingLog, overwritten(59, b"\xff")),
    "a debt of millennia": (TokenBucket, overwritten(36, b"\xff")),
    "a count of zero": (TokenBucket, overwritten(16, bytes(8))),
    "a period of zero": (TokenBucket, overwritten(24, bytes(8))),
}


@pytest.mark.parametrize("per_key", [True, False], ids=["a script each", "one script"])
@pytest.mark.parametrize(("kind", "damage"), DAMAGE.values(), ids=DAMAGE)
def test_an_unreadable_value_fails_only_its_own_call(own_server, kind, damage, per_key):
    policies = FixedWindow("1000/hour", per_key=per_key), kind("50/year")
    limiter, denying = (
        Limiter(*policies, name="a", store=f"{own_server.url}?timeout=5&on_error={choice}")
        for choice in ("raise", "deny")
    )
    earlier = [limiter.hit(5) for _ in range(40)]
    (name,) = own_server.client.keys("*{:5}:1")
    damage(own_server.client, name)
    stored = own_server.client.dump(name)

    async def main():
        hits = [limiter.aio.hit(key) for key in range(10)]
        return await asyncio.gather(*hits[:5], limiter.aio.settle(earlier[0], 3), *hits[5:], return_exceptions=True)

    results = asyncio.run(main())
    for error in results[5:7]:
        assert isinstance(error, StoreError)
        assert "cannot read" in str(error)
    assert [hit.remaining for hit in results[:5] + results[7:]] == [49] * 9
    assert list(denying.allow_many(range(10))) == [key != 5 for key in range(10)]
    assert own_server.client.dump(name) == stored
    own_server.client.delete(name)
    assert limiter.peek(5, (1000, 0)).remaining == 1000 - 40 - (0 if per_key else 18)  # the failures charged nothing


def test_a_refund_survives_damage_in_the_middle_of_a_log(server):
    limiter = Limiter("50/year", name="a", store=server.url)
    first, *_ = (limiter.hit() for _ in range(5))
    server.client.setrange(*server.client.keys(), 81 + 2 * 20 + 9, b"\x7f")  # the third entry's total
    limiter.settle(first, 0)
    assert limiter.peek().remaining == 46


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


@pytest.mark.parametrize("per_key", [True, False])
def test_a_batch_takes_few_round_trips_of_bounded_size(server, way, round_trips, per_key):
    limiter = way(Limiter("1/hour", FixedWindow("5000/day", per_key=per_key), name="a", store=server.url))
    limiter.peek()
    round_trips.clear()
    assert list(limiter.allow_many([*range(640)] * 2)) == [True] * 640 + [False] * 640
    assert [len(commands) for commands in round_trips] == [128 if per_key else 1] * 10


def test_a_batch_sends_a_lost_script_once(server, way, round_trips):
    server.client.script_flush()
    before = server.calls("eval")
    assert all(way(Limiter("1/hour", name="a", store=server.url)).allow_many(range(200)))
    assert (len(round_trips), server.calls("eval") - before) == (2, 1)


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
