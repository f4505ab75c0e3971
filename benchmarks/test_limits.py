"""As a storage of the `limits` package, beside its memory storage.

That storage's sweeper is switched off, which favours it: it looks at every key, up to 100 times a second.
"""

import asyncio
from functools import partial
from itertools import cycle, islice
from types import SimpleNamespace

import pytest
from limits import RateLimitItemPerHour, strategies
from limits.aio import strategies as async_strategies
from limits.storage import storage_from_string

import fastlimit.limits  # noqa: F401
from benchmarks.contenders import user_keys

CALLS = 4000
ITEM = RateLimitItemPerHour(100)  # One key is soon refused, and each of many is admitted.
NO_SWEEPER = SimpleNamespace(is_alive=lambda: True, done=lambda: False, cancel=lambda: None)


def contender(strategy, uri, keys, verb, runner):
    storage, stream = storage_from_string(uri), cycle(keys)
    storage.timer = NO_SWEEPER
    is_async = uri.startswith("async+")
    limiter = (async_strategies if is_async else strategies).STRATEGIES[strategy](storage)

    async def in_task(call, count):
        for key in islice(stream, count):
            await call(ITEM, key)

    def run(call, count):
        if is_async:
            runner.run(in_task(call, count))
        else:
            for key in islice(stream, count):
                call(ITEM, key)
        return count

    run(limiter.hit, len(keys))
    return partial(run, getattr(limiter, verb), CALLS)


@pytest.mark.parametrize("way", ["", "async+"], ids=["sync", "async"])
@pytest.mark.parametrize("strategy", ["fixed-window", "moving-window", "sliding-window-counter"])
@pytest.mark.parametrize(("verb", "key_count"), [("hit", 1), ("hit", 100_000), ("get_window_stats", 1)])
def test_a_strategy(race, tmp_path, verb, strategy, way, key_count):
    keys = user_keys(key_count)
    with asyncio.Runner() as runner:
        ours, theirs = (
            contender(strategy, way + uri, keys, verb, runner) for uri in (f"fastlimit://{tmp_path}", "memory://")
        )
        work = f"`{verb}`, {strategy}, {'async, ' * bool(way)}{key_count:,} key{'s' * (key_count > 1)}"
        race(work, ours, {"limits' memory": theirs}, rounds=9, target=1)
