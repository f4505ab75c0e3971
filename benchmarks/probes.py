"""Measures that need a fresh process, on Linux: python -m benchmarks.probes MEASURE CONTENDER."""

import gc
import mmap
import sys
import time
from pathlib import Path

from benchmarks.contenders import LIGHT, ours, user_keys
from fastlimit import Limiter, TokenBucket

KEYS = 10**6


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def bytes_per_key(build):
    """Each key's string is dropped after its call, so a contender pays for the strings only if it keeps them."""
    run = build(10)
    before = resident()
    for number in range(KEYS):
        run([f"user:{number}"])
    return (resident() - before) / KEYS


def longest_call(build):
    run, longest = build(10), 0
    gc.disable()  # in the Python contenders' favour
    for key in user_keys(KEYS):
        start = time.perf_counter()
        run((key,))
        longest = max(longest, time.perf_counter() - start)
    return longest * 1000


def bytes_per_limiter(_):
    before = resident()
    limiters = [Limiter(TokenBucket("10/hour")) for _ in range(100_000)]
    assert all(limiter.allow("key") for limiter in limiters)
    return (resident() - before) / len(limiters)


if __name__ == "__main__":
    print(globals()[sys.argv[1]]({"fastlimit": ours, **LIGHT}[sys.argv[2]]))
