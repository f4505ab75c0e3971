"""Across a host's processes (SharedStore)."""

import multiprocessing
from functools import partial

import pytest

from benchmarks import contenders
from benchmarks.contenders import HOUR, PLENTY, allow, user_keys
from benchmarks.workloads import SCALING, Targets, traffic, two_against_one
from fastlimit import Limiter, Rate, SharedStore, TokenBucket
from tests.redis.servers import Server

FORK = multiprocessing.get_context("fork")


@pytest.fixture
def make(tmp_path):
    return partial(Limiter, name="benchmark", store=SharedStore(tmp_path))


class TestTargets(Targets):
    share = 0.8


@pytest.mark.parametrize("shape", SCALING)
def test_two_processes(record, make, shape):
    policies, target = SCALING[shape]
    scaling = two_against_one(make(*policies), FORK.Process, FORK.Barrier, FORK.SimpleQueue)
    record(f"Two processes on different keys, {shape}", scaling[2], {"one process": scaling[1]}, target=target)


def test_two_processes_on_one_key(record, make):
    limiter = make(TokenBucket(Rate(PLENTY, HOUR)))
    scaling = two_against_one(limiter, FORK.Process, FORK.Barrier, FORK.SimpleQueue, hot=True)
    record("Two processes on one hot key", scaling[2], {"one process": scaling[1]})


@pytest.mark.filterwarnings("ignore::ResourceWarning")  # limits leaves its connection open
@pytest.mark.parametrize("peer", ["pyrate-limiter's multiprocess bucket", "limits on Redis"])
def test_beside_other_ways_to_share(race, make, peer):
    from pyrate_limiter import Duration, MultiprocessBucket
    from pyrate_limiter import Rate as PyrateRate

    keys = traffic(user_keys(1000))
    bucket = MultiprocessBucket.init([PyrateRate(PLENTY, Duration.HOUR)])
    ours = partial(allow(make(TokenBucket(Rate(PLENTY, HOUR)))), keys)
    with Server() as server:
        if peer == "limits on Redis":
            theirs = partial(contenders.limits(PLENTY, server.url), keys[:1000])
        else:
            theirs = partial(contenders.pyrate_limiter(PLENTY, bucket), keys[:200])
        race(f"`allow`, beside {peer}", ours, {peer.split()[0].removesuffix("'s"): theirs}, rounds=5)
