"""A table takes no more address space than about its max_bytes, so it works under `ulimit -v`."""

import os
import sys

import pytest

from tests.helpers import run_python

GIB = 2**30

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS"),
    pytest.mark.skipif("san.so" in os.environ.get("LD_PRELOAD", ""), reason="a sanitizer maps terabytes of its own"),
]

# The limit is on top of what the interpreter has mapped, which is over 1 GiB in a free-threaded build.
PROGRAM = """
    import gc, resource, sys
    from fastlimit import Limiter, MemoryStore, SharedStore, SlidingLog, StoreError, TokenBucket

    kind, directory, max_bytes, room = *sys.argv[1:3], *map(int, sys.argv[3:])
    if room:
        with open("/proc/self/statm") as sizes:
            room += int(sizes.read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (room, room))
    store = MemoryStore(max_bytes) if kind == "memory" else SharedStore(directory, max_bytes)
    for policy in TokenBucket("3/day"), SlidingLog("3/day"):
        try:
            limiter = Limiter(policy, name=type(policy).__name__, store=store)
        except StoreError as error:
            print(error)
        else:
            print(sum(limiter.allow(key) for _ in range(4) for key in range(20_000)))
            del limiter
            gc.collect()  # A free-threaded Python may keep a global until then.
"""
EXACT = "60000\n60000\n"


@pytest.mark.parametrize(
    ("kind", "max_bytes"),
    [
        ("memory", 2**28),
        ("memory", 2**40),
        ("shared", 2**28),
        ("shared", 3 * GIB),
    ],
)
def test_in_4_gib_of_address_space(tmp_path, kind, max_bytes):
    assert run_python(PROGRAM, kind, tmp_path, max_bytes, 4 * GIB) == EXACT


def test_the_largest_file_with_no_limit(tmp_path):
    assert run_python(PROGRAM, "shared", tmp_path, 2**40, 0) == EXACT


def test_a_file_that_cannot_be_mapped_is_a_store_error_and_leaves_nothing(tmp_path):
    assert run_python(PROGRAM, "shared", tmp_path, 2**40, 4 * GIB).count("cannot open") == 2
    assert not list(tmp_path.iterdir())
