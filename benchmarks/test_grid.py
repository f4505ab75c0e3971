"""`allow` by policy, keys and store."""

import random
from functools import cache, partial

import pytest

from benchmarks import contenders
from benchmarks.contenders import HOUR, PLENTY, allow, user_keys
from fastlimit import FixedWindow, Limiter, Rate, SharedStore, SlidingWindow, TokenBucket

SIZES = [1000, 100_000, 1_000_000]
CALLS = 1_000_000  # in a round
ROUNDS = 7
# A period in seconds that holds a few of a key's hits, so that about as many expire as are made.
BRIEF = {1000: 0.005, 100_000: 0.25, 1_000_000: 2}

# Each gives a limiter's policies for a number of keys, and its target.
POLICIES = {
    "A rate string, logs growing": (lambda size: [f"{PLENTY}/hour"], 2),
    "A rate string, hits expiring": (lambda size: [f"{PLENTY}/{BRIEF[size]}s"], 2),
    "Two rates, logs growing": (lambda size: [f"{PLENTY}/hour; {PLENTY}/day"], 2),
    "Two rates, hits expiring": (lambda size: [f"{PLENTY}/{BRIEF[size] / 2}s; {PLENTY}/{BRIEF[size]}s"], 2),
    "SlidingWindow": (lambda size: [SlidingWindow(Rate(PLENTY, HOUR))], 2),
    "TokenBucket": (lambda size: [TokenBucket(Rate(100, HOUR), burst=100_000)], 2.5),
    "FixedWindow": (lambda size: [FixedWindow(Rate(PLENTY, HOUR))], 2.5),
}


@cache
def traffic(size):
    """Keys in random order, and other objects than those that filled the table, as when they come from a network."""
    return random.Random(1).choices(user_keys(size), k=CALLS if size > 1000 else CALLS // 10)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("work", POLICIES)
@pytest.mark.parametrize("store", ["memory", "shared"])
def test_cell(race, tmp_path, store, work, size):
    policies, target = POLICIES[work]
    where = {"name": "benchmark", "store": SharedStore(tmp_path)} if store == "shared" else {}
    limiter = Limiter(*policies(size), **where)
    ours, peer = allow(limiter), contenders.floodgate_rs(PLENTY, rates=len(limiter.policies))
    for fill in (ours, peer):
        fill(user_keys(size))
    keys = traffic(size)
    peers = {"floodgate-rs": partial(peer, keys)}
    share = 0.8 if store == "shared" else 1
    row = work if store == "memory" else f"{work}, shared"
    race(row, partial(ours, keys), peers, rounds=ROUNDS, target=target * share, column=f"{size:,} keys")
    assert limiter.allow("a newcomer")
