"""On Redis.

Every contender uses the same server, over loopback, and decides the same keys under a limit that admits them all.
"""

import asyncio
import gc

import limits
import limits.aio.storage
import limits.aio.strategies
import pytest
import throttled
import throttled.asyncio

from fastlimit import FixedWindow, Limiter, RedisStore, SlidingLog, SlidingWindow, TokenBucket
from tests.redis.servers import Server

COUNT = 10_000  # an hour
KEYS = [f"user-{number}" for number in range(1024)]
TASKS = 64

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
def url():
    with Server() as server:
        yield server.url
    gc.collect()  # while the filter above is in force


def ours(algorithm, url):
    return Limiter(ALGORITHMS[algorithm][0](f"{COUNT}/hour"), name="bench", store=RedisStore(url))


def peers(algorithm, url, *, awaited=False):
    """Functions of a key, by name."""
    _, strategy, usings = ALGORITHMS[algorithm]
    found = {}
    if strategy:
        if awaited:
            storage = limits.aio.storage.RedisStorage(f"async+{url}", implementation="redispy")
        else:
            storage = limits.storage.RedisStorage(url)
        hit = getattr((limits.aio if awaited else limits).strategies, strategy)(storage).hit
        item = limits.RateLimitItemPerHour(COUNT)
        found["limits"] = lambda key: hit(item, key)
    library = throttled.asyncio if awaited else throttled
    for using in usings:
        store = library.RedisStore(server=url)
        found[f"throttled-py {using}"] = library.Throttled(
            using=using, quota=library.per_hour(COUNT), store=store
        ).limit
    return found


def one_by_one(decide):
    def run():
        for key in KEYS:
            decide(key)
        return len(KEYS)

    return run


@each_algorithm
def test_one_caller(race, url, algorithm):
    others = {name: one_by_one(decide) for name, decide in peers(algorithm, url).items()}
    race(f"One caller, {algorithm}", one_by_one(ours(algorithm, url).allow), others, target=1)


@each_algorithm
@pytest.mark.parametrize(("tasks", "target"), [(1, 1), (TASKS, 3)])
def test_tasks(race, url, algorithm, tasks, target):
    async def work(decide, keys):
        for key in keys:
            await decide(key)

    async def crowd(decide):
        await asyncio.gather(*(work(decide, KEYS[first::tasks]) for first in range(tasks)))
        return len(KEYS)

    with asyncio.Runner() as runner:

        def in_tasks(decide):
            return lambda: runner.run(crowd(decide))

        others = {name: in_tasks(decide) for name, decide in peers(algorithm, url, awaited=True).items()}
        work_name = f"{'One task' if tasks == 1 else f'{tasks} tasks'}, {algorithm}"
        race(work_name, in_tasks(ours(algorithm, url).aio.allow), others, target=target)


@each_algorithm
@pytest.mark.parametrize(("size", "target"), [(16, None), (len(KEYS), 10)])
def test_a_batch(race, url, algorithm, size, target):
    limiter = ours(algorithm, url)
    batches = [KEYS[start : start + size] for start in range(0, len(KEYS), size)]
    others = {name: one_by_one(decide) for name, decide in peers(algorithm, url).items()}
    work = f"`allow_many` of {size:,}, per key, {algorithm}"
    race(work, lambda: sum(len(limiter.allow_many(batch)) for batch in batches), others, target=target)


def test_a_long_log(race, url):
    """One key, which holds 100,000 hits to begin with."""
    limiter = Limiter("1000000/hour", name="bench", store=RedisStore(url))
    peer = limits.strategies.MovingWindowRateLimiter(limits.storage.RedisStorage(url))
    item = limits.RateLimitItemPerHour(1_000_000)
    for _ in range(100_000):
        limiter.allow()
    for _ in range(100):
        peer.hit(item, "", cost=1000)
    others = {"limits": one_by_one(lambda _: peer.hit(item, ""))}
    race("One caller, a log of 100,000 hits", one_by_one(lambda _: limiter.allow()), others, target=1)
