"""What release 0.1.0 stored and pickled, and today's values as later releases must read them."""

import json
import pickle
from pathlib import Path

import pytest

import fastlimit
from fastlimit import Limiter, ManualClock, SlidingLog, StoreError

HERE = Path(__file__).parent
FORMATS = {number: json.loads((HERE / f"format-{number}.json").read_text()) for number in (1, 2)}
each_of_format_1 = pytest.mark.parametrize("stored", FORMATS[1], ids=lambda stored: stored["policy"])


def restore(server, stored):
    """Costs 1, 2 and 3 were admitted 25, 15 and 5 s ago."""
    server.client.set(stored["key"], bytes.fromhex(stored["value"]), ex=3600)
    policy = getattr(fastlimit, stored["policy"])("7/minute", **stored["options"])
    clock = ManualClock(1_800_000_030)
    return Limiter(policy, name="login", store=server.url, clock=clock), clock


@pytest.mark.parametrize("stored", FORMATS[1] + FORMATS[2], ids=lambda stored: stored["key"])
def test_stored_values_can_be_read(server, way, stored):
    """Every release must pass this with the files unchanged."""
    limiter, _ = restore(server, stored)
    changes = server.changes()
    decision = way(limiter).peek("alice", 7)
    assert [decision.remaining, decision.retry_after] == stored["remaining and retry_after"]
    assert server.changes() == changes


@each_of_format_1
def test_format_1_is_counted_once_and_left_for_old_workers(server, round_trips, stored):
    limiter, _ = restore(server, stored)
    remaining, _ = stored["remaining and retry_after"]
    hit = limiter.hit("alice")
    assert hit.remaining == remaining - 1
    round_trips.clear()
    assert (limiter.peek("alice").remaining, len(round_trips)) == (remaining - 1, 1)
    assert server.client.get(stored["key"]).hex() == stored["value"]


@each_of_format_1
@pytest.mark.parametrize("verb", ["reset", "clear"])
@pytest.mark.parametrize("converted", [False, True])
def test_format_1_does_not_come_back(server, stored, verb, converted):
    limiter, _ = restore(server, stored)
    limiter.allow("alice", converted + 0)
    limiter.reset("alice") if verb == "reset" else limiter.clear()
    assert limiter.allow("alice", 7) == (verb == "clear" or limiter.policies[0].per_key)


def test_a_new_counter_is_not_opened_over_a_window_of_format_1(server):
    stored = FORMATS[1][2]
    value = bytearray.fromhex(stored["value"])
    value[36:41] = (server.client.time()[0] + 50).to_bytes(5)
    server.client.set(stored["key"], bytes(value), ex=50)
    limiter = Limiter(fastlimit.FixedWindow("7/minute"), name="login", store=server.url)
    assert [limiter.allow("alice"), limiter.allow("alice")] == [True, False]


def test_a_reset_between_fetching_and_deciding_wins(server, monkeypatch):
    from fastlimit.redis import format_1

    limiter, _ = restore(server, FORMATS[1][-1])
    convert = format_1.convert
    monkeypatch.setattr(format_1, "convert", lambda *arguments: limiter.reset("alice") or convert(*arguments))
    assert limiter.hit("alice").remaining == 6


def test_a_new_key_takes_one_round_trip_unless_earlier_values_may_be_on_another_node(server, clock, round_trips):
    spread = Limiter("5/hour", name="a", store=server.url, clock=clock)
    pinned = Limiter("5/hour", SlidingLog("99/day", per_key=False), name="b", store=server.url, clock=clock)

    def trips(limiter, key):
        round_trips.clear()
        assert limiter.allow(key)
        return len(round_trips)

    trips(spread, 0)
    assert [trips(spread, 1), trips(pinned, 1), trips(pinned, 1)] == [1, 3, 1]
    clock.advance(3600)
    assert trips(pinned, 2) == 1


def test_a_long_log_of_format_1_is_merged(server):
    stored, count = FORMATS[1][-1], 30_000
    dues = [divmod((1_800_000_030 * 1000 + 2 * hit) * 10**6, 10**9) for hit in range(1, count + 1)]
    entries = [s.to_bytes(5) + ns.to_bytes(4) + total.to_bytes(11) for total, (s, ns) in enumerate(dues, 1)]
    head = bytes.fromhex(stored["value"])[:36] + entries[-1][:9] + bytes(6)
    value = head + count.to_bytes(8) + count.to_bytes(22) + b"".join(entries)
    limiter, _ = restore(server, {**stored, "value": value.hex()})
    limiter.update("40000/minute")
    assert limiter.hit("alice").remaining == 9999
    assert 30 <= limiter.peek("alice", 9999 + 15_000).retry_after <= 30.06
    assert min(map(server.client.strlen, server.client.keys())) < 21_000


@pytest.mark.parametrize("size", [1, 60, -1])
def test_a_damaged_value_of_format_1_fails_only_its_own_call(server, size):
    stored = FORMATS[1][-1]
    limiter, _ = restore(server, {**stored, "value": bytes.fromhex(stored["value"])[:size].hex()})
    with pytest.raises(StoreError, match="cannot read"):
        limiter.allow_many(["alice", "bob"])
    assert limiter.peek("bob").remaining == 6
    limiter.reset("alice")
    assert limiter.allow("alice")


def test_a_pickle_from_0_1_0_loads(own_server, way):
    """It is of Limiter("5/hour", name="a", store="redis://:pw@127.0.0.1:65535/2?prefix=shop")."""
    own_server.client.config_set("requirepass", "pw")
    pickled = (HERE / "limiter-0.1.0.pickle").read_bytes()
    limiter = pickle.loads(pickled.replace(b"M\xff\xff", b"M" + own_server.port.to_bytes(2, "little")))
    assert way(limiter).hit().remaining == 4
    assert list(own_server.client.info("keyspace")) == ["db2"]
