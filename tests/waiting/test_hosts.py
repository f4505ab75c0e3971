"""Event loops that block, stall or are not asyncio's, and errors that travel."""

import asyncio
import itertools
import math
import pickle
import sys
import time

import pytest

from fastlimit import Concurrency, LeakyBucket, Limiter, RateLimitExceeded
from tests.helpers import in_threads, run_python


@pytest.mark.parametrize("way", ["thread", "loop"])
def test_a_loop_that_blocks_on_a_caller_behind_its_task(way):
    limiter = Limiter("1/50ms")
    acquire = {"thread": limiter.acquire, "loop": lambda timeout: asyncio.run(limiter.aio.acquire(timeout=timeout))}

    async def main():
        limiter.allow()
        task = asyncio.create_task(limiter.aio.acquire())
        await asyncio.sleep(0)
        return *in_threads(lambda: acquire[way](timeout=20)), await task

    assert all(asyncio.run(main()))


def test_a_leaky_bucket_stays_spaced_after_a_stall():
    limiter, times = Limiter(LeakyBucket("10/second", capacity=10)), {}

    async def one(number):
        await limiter.aio.acquire()
        times[number] = time.monotonic()

    async def main():
        tasks = [asyncio.create_task(one(number)) for number in range(6)]
        await asyncio.sleep(0)
        time.sleep(0.7)
        await asyncio.sleep(0.01)
        await asyncio.gather(*tasks, one("newcomer"))

    asyncio.run(main())
    assert min(later - earlier for earlier, later in itertools.pairwise(times.values())) > 0.04


def test_trio():
    trio = pytest.importorskip("trio")
    limiter, order = Limiter("2/20ms", Concurrency(1, timeout=600)), []

    async def one(number):
        async with limiter.throttle():
            await trio.sleep(0.001)
            order.append(number)

    async def main():
        held = limiter.hit()
        with trio.move_on_after(0.01):
            await one("cancelled")
        async with trio.open_nursery() as nursery:
            for number in range(5):
                nursery.start_soon(one, number)
                await trio.sleep(0.001)
            await trio.to_thread.run_sync(limiter.release, held)
        with trio.move_on_after(0.1):
            async with limiter.throttle():
                await trio.sleep_forever()
        assert all(await Limiter("1/hour").aio.allow_many(range(50_000)))  # It yields between slices.

    trio.run(main)
    assert order == list(range(5))
    assert (limiter.usage()[1].remaining, limiter._queue.lines) == (1, {})


@pytest.mark.parametrize("verb", ["hit", "acquire"])
def test_redis_under_trio_says_why_not_at_once(redis_store, verb):
    trio = pytest.importorskip("trio")
    limiter = Limiter("5/hour", name="trio", store=redis_store(on_error="allow"))
    with pytest.raises(RuntimeError, match="asyncio loop"):
        trio.run(getattr(limiter.aio, verb))
    assert limiter.peek().remaining == 5


def test_a_twisted_reactor_as_scrapy_has():
    pytest.importorskip("twisted")
    output = run_python("""
        from twisted.internet import defer, task, threads
        from fastlimit import Limiter

        limiter = Limiter("100/20ms")
        limiter.pause(seconds=3600)

        async def one(number):
            await limiter.aio.acquire()
            order.append(number)

        async def main(reactor):
            calls = [defer.ensureDeferred(one(number)) for number in range(1000)]
            calls[0].cancel()
            await threads.deferToThread(limiter.reset)
            await defer.DeferredList(calls, consumeErrors=True)
            print(order == list(range(1, 1000)))

        order = []
        task.react(main)
    """)
    assert output == "True\n"


def test_a_wait_with_no_loop_says_so():
    limiter = Limiter("0/s")
    with pytest.raises(RuntimeError, match="asyncio, trio or Twisted"):
        limiter.aio.acquire().send(None)


def test_waiting_in_a_thread_loads_no_event_loop():
    run_python("""
        import sys
        from fastlimit import Limiter

        limiter = Limiter("1/ms")
        for _ in range(3):
            limiter.acquire()
        assert "asyncio" not in sys.modules
    """)


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_interrupting_timed_waits_leaves_no_dead_waiter():
    run_python("""
        import random, signal
        from fastlimit import Concurrency, Limiter, RateLimitExceeded

        limiter, choose = Limiter(Concurrency(1, timeout=600)), random.Random(0)
        limiter.hit()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for _ in range(5000):
            try:
                signal.setitimer(signal.ITIMER_REAL, choose.uniform(1e-5, 4e-4))
                for _ in range(1000):  # Python ignores an interrupt that comes in a finaliser.
                    try:
                        limiter.acquire(timeout=1e-4)
                    except RateLimitExceeded:
                        pass
            except KeyboardInterrupt:
                assert not (limiter._queue and limiter._queue.lines)
    """)


@pytest.mark.parametrize(("cost", "wait"), [(1, 60), (2, math.inf)])
def test_the_error_survives_celerys_json_and_pickle(clock, cost, wait):
    celery = pytest.importorskip("celery")
    limiter = Limiter("1/minute", clock=clock)
    limiter.allow()
    with pytest.raises(RateLimitExceeded) as raised:
        limiter.acquire(cost=cost, timeout=0)
    backend = celery.Celery(backend="cache+memory://", set_as_current=False).backend
    backend.mark_as_failure(f"task {cost}", raised.value)
    unpickled = pickle.loads(pickle.dumps(raised.value))
    for copy in (backend.get_result(f"task {cost}"), unpickled):
        assert (type(copy), str(copy), copy.retry_after) == (RateLimitExceeded, str(raised.value), wait)
    assert unpickled.decision == raised.value.decision
