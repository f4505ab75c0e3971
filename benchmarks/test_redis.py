"""On Redis.

Every contender uses the same server and decides the same keys, under a limit that admits them all unless the row is a
flood. The server is on loopback, or behind a relay that delays its replies.
"""

import asyncio
import gc
import statistics
import time

import limits
import limits.aio.storage
import limits.aio.strategies
import pytest
import throttled
import throttled.asyncio

from benchmarks.slow_link import slow_link
from fastlimit import FixedWindow, Limiter, RedisStore, SlidingLog, SlidingWindow, TokenBucket
from tests.redis.servers import Server

COUNT = 10_000  # an hour
KEYS = [f"user-{number}" for number in range(1024)]
DELAY = 0.001  # seconds

# Ours, limits' strategy and throttled-py's, where they have one.
ALGORITHMS = {
    "token bucket": (TokenBucket, None, ["token_bucket", "gcra"]),
    "fixed window": (FixedWindow, "FixedWindowRateLimiter", ["fixed_window"]),
    "sliding window": (SlidingWindow, "SlidingWindowCounterRateLimiter", ["sliding_window"]),
    "sliding log": (SlidingLog, "MovingWindowRateLimiter", []),
}
pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")  # the peers leave their connections open
each_algorithm = pytest.mark.parametrize("algorithm", ALGORITHMS)


@pytest.fixture
def server():
    with Server() as server:
        yield server
    gc.collect()  # while the filter above is in force


@pytest.fixture
def url(server):
    return server.url


@pytest.fixture
def slow_url(server):
    with slow_link(server.port, DELAY) as url:
        yield url


def ours(algorithm, url, count=COUNT):
    return Limiter(ALGORITHMS[algorithm][0](f"{count}/hour"), name="bench", store=RedisStore(url, timeout=5))


def peers(algorithm, url, count=COUNT, *, awaited=False):
    """Functions of a key, by name."""
    _, strategy, usings = ALGORITHMS[algorithm]
    found = {}
    if strategy:
        if awaited:
            storage = limits.aio.storage.RedisStorage(f"async+{url}", implementation="redispy")
        else:
            storage = limits.storage.RedisStorage(url)
        hit = getattr((limits.aio if awaited else limits).strategies, strategy)(storage).hit
        item = limits.RateLimitItemPerHour(count)
        found["limits"] = lambda key: hit(item, key)
    library = throttled.asyncio if awaited else throttled
    for using in usings:
        store = library.RedisStore(server=url)
        found[f"throttled-py {using}"] = library.Throttled(
            using=using, quota=library.per_hour(count), store=store
        ).limit
    return found


def same_algorithm(algorithm, url, count=COUNT):
    """limits, or for a bucket, which it lacks, throttled-py."""
    found = peers(algorithm, url, count)
    return {"limits": found["limits"]} if "limits" in found else found


def one_by_one(decide, keys=KEYS):
    def run():
        for key in keys:
            decide(key)
        return len(keys)

    return run


def race_tasks(race, work_name, ours, others, tasks, keys, target):
    async def work(decide, keys):
        for key in keys:
            await decide(key)

    async def crowd(decide):
        await asyncio.gather(*(work(decide, keys[first::tasks]) for first in range(tasks)))
        return len(keys)

    with asyncio.Runner() as runner:

        def in_tasks(decide):
            return lambda: runner.run(crowd(decide))

        rivals = {name: in_tasks(decide) for name, decide in others.items()}
        race(work_name, in_tasks(ours), rivals, rounds=7, target=target)


@each_algorithm
@pytest.mark.parametrize("new_keys", [False, True])
def test_the_servers_cpu(record, server, algorithm, new_keys):
    def used():
        cpu = server.client.info("cpu")
        return cpu["used_cpu_sys"] + cpu["used_cpu_user"]

    contenders = {None: ours(algorithm, server.url).allow, **same_algorithm(algorithm, server.url)}
    times = {name: [] for name in contenders}
    for _ in range(9):
        for name, decide in contenders.items():
            if new_keys:
                server.client.flushall()
            before, calls = used(), one_by_one(decide)()
            times[name].append((used() - before) / calls * 1e9)
    medians = {name: statistics.median(seen[1:]) for name, seen in times.items()}
    work = f"The server's CPU for a {'new key' if new_keys else 'decision'}, {algorithm}"
    record(work, medians.pop(None), medians, target=1)


@pytest.mark.parametrize(
    ("algorithm", "hits", "target"),
    [("token bucket", 3, None), ("fixed window", 3, 1), ("sliding window", 3, 1)]
    + [("sliding log", hits, 1.43) for hits in (1, 10, 100, 1000)],
)
def test_the_servers_bytes(record, server, algorithm, hits, target):
    """MEMORY USAGE of all of a key's values, with their names. A sliding window's hits fall in one segment."""
    keys, sizes = KEYS[-max(1000 // hits, 2) :], {}
    for name, decide in {None: ours(algorithm, server.url).allow, **same_algorithm(algorithm, server.url)}.items():
        server.client.flushall()
        one_by_one(decide, keys * hits)()
        sizes[name] = sum(server.client.memory_usage(each, samples=0) for each in server.client.scan_iter()) / len(keys)
    work = f"The server's bytes for a key with {hits:,} hit{'s' * (hits > 1)}, {algorithm}"
    record(work, sizes.pop(None), sizes, unit="B", target=target)


@pytest.mark.parametrize("verb", ["allow", "hit", "aio.allow"])
def test_a_flood(race, record, server, verb):
    """Each round of ours lasts longer than a refusal is remembered, so it includes the round trips."""
    limiter, awaited = ours("sliding log", server.url, 5), verb == "aio.allow"
    peer = peers("sliding log", server.url, 5, awaited=awaited)["limits"]

    async def flood(decide, keys):
        for key in keys:
            await decide(key)
        return len(keys)

    with asyncio.Runner() as runner:

        def calls(decide, count):
            keys = ["flooder"] * count
            return (lambda: runner.run(flood(decide, keys))) if awaited else one_by_one(decide, keys)

        own = calls(limiter.aio.allow if awaited else getattr(limiter, verb), 400_000)
        race(f"A flood of refusals on one key, `{verb}`", own, {"limits": calls(peer, 500)}, rounds=5, target=100)
        if verb == "allow":
            before, start = server.calls("evalsha"), time.monotonic()
            while time.monotonic() - start < 2:
                own()
            rate = (server.calls("evalsha") - before) / (time.monotonic() - start)
            record("A flood's round trips", rate, {}, unit="a second", target=11)


@each_algorithm
def test_one_caller(race, url, algorithm):
    others = {name: one_by_one(decide) for name, decide in peers(algorithm, url).items()}
    race(f"One caller, {algorithm}", one_by_one(ours(algorithm, url).allow), others, rounds=7, target=1)


@each_algorithm
@pytest.mark.parametrize(("tasks", "target"), [(1, 1), (64, 3)])
def test_tasks(race, url, algorithm, tasks, target):
    work = f"{'One task' if tasks == 1 else f'{tasks} tasks'}, {algorithm}"
    others = peers(algorithm, url, awaited=True)
    race_tasks(race, work, ours(algorithm, url).aio.allow, others, tasks, KEYS[: 512 * min(tasks, 2)], target)


@each_algorithm
@pytest.mark.parametrize(("size", "target"), [(16, None), (len(KEYS), 8)])
def test_a_batch(race, url, algorithm, size, target):
    limiter = ours(algorithm, url)
    batches = [KEYS[start : start + size] for start in range(0, len(KEYS), size)]
    others = {name: one_by_one(decide, KEYS[:512]) for name, decide in peers(algorithm, url).items()}
    work = f"`allow_many` of {size:,}, per key, {algorithm}"
    race(work, lambda: sum(len(limiter.allow_many(batch)) for batch in batches), others, rounds=9, target=target)


def test_one_caller_on_a_slow_link(race, slow_url):
    others = {"limits": one_by_one(peers("sliding log", slow_url)["limits"], KEYS[:50])}
    race(
        "1 ms away: one caller", one_by_one(ours("sliding log", slow_url).allow, KEYS[:50]), others, rounds=9, target=1
    )


@pytest.mark.parametrize(("tasks", "target"), [(1, 1), (2, 1), (10, 1), (64, None)])
def test_tasks_on_a_slow_link(race, slow_url, tasks, target):
    """The peer gives each task a connection, so level with it is one round trip a call."""
    work = f"1 ms away: {'one task' if tasks == 1 else f'{tasks} tasks'}"
    others = peers("sliding log", slow_url, awaited=True)
    race_tasks(race, work, ours("sliding log", slow_url).aio.allow, others, tasks, KEYS[: 32 * tasks], target)


def test_a_batch_on_a_slow_link(race, slow_url):
    limiter, others = ours("sliding log", slow_url), {"limits": peers("sliding log", slow_url)["limits"]}
    others = {name: one_by_one(decide, KEYS[:50]) for name, decide in others.items()}
    race("1 ms away: `allow_many` of 1,024, per key", lambda: len(limiter.allow_many(KEYS)), others, target=8)


@pytest.mark.parametrize("link", ["url", "slow_url"])
def test_three_named_keys(race, request, link):
    """The peer needs a call for each key, and they are not atomic."""
    url, names = request.getfixturevalue(link), ("user", "org", "ip")
    rates = (f"{COUNT}/hour per {name}" for name in names)
    limiter = Limiter(*rates, name="bench", store=RedisStore(url, timeout=5))
    hit = peers("sliding log", url)["limits"]
    keys = [{name: f"{name}-{number}" for name in names} for number in range(256 if link == "url" else 25)]
    others = {"limits": one_by_one(lambda key: all(map(hit, key.values())), keys)}
    work = "Three named keys in one call" if link == "url" else "1 ms away: three named keys in one call"
    race(work, one_by_one(limiter.allow, keys), others, rounds=9, target=2)


def test_a_long_log(race, url):
    """One key, which holds 100,000 hits to begin with."""
    limiter = Limiter("1000000/hour", name="bench", store=RedisStore(url))
    peer = limits.strategies.MovingWindowRateLimiter(limits.storage.RedisStorage(url))
    item = limits.RateLimitItemPerHour(1_000_000)
    limiter.allow_many([""] * 100_000)
    for _ in range(100):
        peer.hit(item, "", cost=1000)
    others = {"limits": one_by_one(lambda _: peer.hit(item, ""))}
    race("One caller, a log of 100,000 hits", one_by_one(lambda _: limiter.allow()), others, rounds=7, target=1)
