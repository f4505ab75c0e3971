"""Waiting."""

import asyncio
import time

import pytest
import uvloop

from benchmarks.contenders import HOUR, PLENTY
from fastlimit import Limiter, ManualClock, Rate, TokenBucket
from tests.helpers import in_threads

CALLS = range(20_000)


@pytest.fixture
def limiter():
    return Limiter(TokenBucket(Rate(PLENTY, HOUR)))


def awaiting(acquire):
    async def run():
        for _ in CALLS:
            await acquire()
        return len(CALLS)

    return run


def calling(function):
    def run():
        for _ in CALLS:
            function()
        return len(CALLS)

    return run


def test_an_uncontended_await(race, limiter):
    from aiolimiter import AsyncLimiter

    ours, theirs = awaiting(limiter.aio.acquire), awaiting(AsyncLimiter(PLENTY, HOUR).acquire)
    with asyncio.Runner() as runner:
        peers = {"aiolimiter": lambda: runner.run(theirs())}
        race("`await aio.acquire()`, uncontended", lambda: runner.run(ours()), peers, target=2)


@pytest.mark.parametrize("verb", ["acquire", "throttle"])
def test_an_uncontended_call(race, limiter, verb):
    """Each contender is charged for, and then calls, an empty function."""
    import pyrate_limiter
    import ratelimit
    import throttled

    def job():
        pass

    def acquire_then_job():
        for _ in CALLS:
            limiter.acquire()
            job()
        return len(CALLS)

    pyrate = pyrate_limiter.Limiter(pyrate_limiter.Rate(PLENTY, pyrate_limiter.Duration.HOUR))
    decorators = {
        "ratelimit": lambda function: ratelimit.sleep_and_retry(ratelimit.limits(PLENTY, HOUR)(function)),
        "pyrate-limiter": pyrate.as_decorator(name="key"),
        "throttled-py": throttled.Throttled(key="key", quota=throttled.per_hour(PLENTY), timeout=1),
    }
    ours = acquire_then_job if verb == "acquire" else calling(limiter.throttle()(job))
    peers = {name: calling(decorate(job)) for name, decorate in decorators.items()}
    race(f"`{verb}`, uncontended", ours, peers, rounds=9, target=2)


@pytest.mark.parametrize("rate", [100, 10_000])
@pytest.mark.parametrize("host", ["threads", "asyncio", "uvloop"])
def test_saturated(record, host, rate):
    burst, waiters, each = rate // 100, 10, rate * 3 // 10
    limiter = Limiter(TokenBucket(Rate(rate, 1), burst=burst))

    async def task():
        for _ in range(each):
            await limiter.aio.acquire()

    async def tasks():
        await asyncio.gather(*(task() for _ in range(waiters)))

    start = time.perf_counter()
    if host == "threads":
        in_threads(*[lambda: [limiter.acquire() for _ in range(each)]] * waiters)
    else:
        {"asyncio": asyncio, "uvloop": uvloop}[host].run(tasks())
    share = (waiters * each - burst) / (rate * (time.perf_counter() - start))
    assert share <= 1, "over the policy"
    record(f"Rate left unused by waiters at {rate:,}/s, {host}", 100 * (1 - share), {}, unit="%", target=2)


@pytest.mark.parametrize("ending", ["grant", "cancellation"])
def test_a_crowd(record, ending):
    async def per_task(size):
        clock = ManualClock()
        limiter = Limiter(TokenBucket(Rate(size, 1)), clock=clock)
        limiter.allow(cost=size)
        tasks = [asyncio.create_task(limiter.aio.acquire()) for _ in range(size)]
        await asyncio.sleep(0)
        start = time.perf_counter_ns()
        if ending == "grant":
            clock.advance(1)
        else:
            for task in tasks[::2] + tasks[1::2]:
                task.cancel()
        await asyncio.wait(tasks)
        return (time.perf_counter_ns() - start) / size

    times = {size: min(asyncio.run(per_task(size)) for _ in range(3)) for size in (1000, 100_000)}
    record(f"A {ending} among 100,000 waiting tasks", times[100_000], {"among 1,000": times[1000]})
