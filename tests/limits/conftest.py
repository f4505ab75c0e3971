import asyncio
from functools import partial

import pytest

pytest.importorskip("limits")

from limits import strategies
from limits.aio import strategies as async_strategies
from limits.storage import storage_from_string

import fastlimit.limits  # noqa: F401


@pytest.fixture
def uri(shared_store, tmp_path):
    return f"fastlimit://{tmp_path}"


@pytest.fixture(params=strategies.STRATEGIES)
def strategy(request):
    return request.param


class Awaited:
    def __init__(self, target, runner):
        self.target, self.runner = target, runner

    def __getattr__(self, verb):
        if verb == "storage":
            return Awaited(self.target.storage, self.runner)
        return lambda *arguments, **keywords: self.runner.run(getattr(self.target, verb)(*arguments, **keywords))


def open_sync(strategy, uri, **options):
    return strategies.STRATEGIES[strategy](storage_from_string(uri, **options))


def open_async(strategy, uri, **options):
    return async_strategies.STRATEGIES[strategy](storage_from_string(f"async+{uri}", **options))


@pytest.fixture(params=["sync", "async"])
def open_limiter(request, strategy):
    """Makes a limiter of each strategy, whose verbs are called in each way."""
    if request.param == "sync":
        yield partial(open_sync, strategy)
    else:
        with asyncio.Runner() as runner:
            yield lambda uri, **options: Awaited(open_async(strategy, uri, **options), runner)
