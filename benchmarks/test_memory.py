"""In one process."""

import queue
import subprocess
import sys
import sysconfig
import threading
from functools import partial
from statistics import median

import pytest

from benchmarks.contenders import EVERY_PEER, HOUR, LIGHT, PLENTY, ours, user_keys
from benchmarks.workloads import Targets, on, traffic, two_against_one
from fastlimit import Limiter, Rate, TokenBucket

FREE_THREADED = sysconfig.get_config_var("Py_GIL_DISABLED")


class TestTargets(Targets):
    @pytest.fixture
    def make(self):
        return Limiter


def test_every_peer(race):
    keys = traffic(user_keys(1000))
    race("`allow`, TokenBucket, beside every peer", partial(ours(PLENTY), keys), on(keys, EVERY_PEER), rounds=7)


def probe(measure, contender="fastlimit"):
    """In a process of its own, so that no one inherits another's memory."""
    return float(subprocess.check_output([sys.executable, "-m", "benchmarks.probes", measure, contender]))


def test_bytes_per_key(record):
    peers = {name: probe("bytes_per_key", name) for name in LIGHT}
    record("Resident memory per key, 1,000,000 keys", probe("bytes_per_key"), peers, unit="bytes", target=2)


def test_the_longest_call(record):
    runs = [{name: probe("longest_call", name) for name in ("fastlimit", *LIGHT)} for _ in range(3)]
    longest = {name: median(run[name] for run in runs) for name in runs[0]}
    record("Longest call while growing to 1,000,000 keys", longest.pop("fastlimit"), longest, unit="ms", target=10)


def test_small_limiters(record):
    record("A limiter with one key, 100,000 alive", probe("bytes_per_limiter"), {}, unit="bytes", target=4096)


@pytest.mark.skipif(not FREE_THREADED, reason="needs a free-threaded build")
def test_two_threads(record):
    limiter = Limiter(TokenBucket(Rate(PLENTY, HOUR)))

    scaling = two_against_one(limiter, threading.Thread, threading.Barrier, queue.SimpleQueue)
    record("Two threads on different keys, free-threaded", scaling[2], {"one thread": scaling[1]}, target=1.7)
