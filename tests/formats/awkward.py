"""Files of format 1 that are hard to migrate, and what was done to them.

Release 0.1.0 wrote shared-1/awkward.tar.xz, by running this file as a script with that path as its argument.
"""

import sys
import tarfile
import tempfile
from pathlib import Path

from fastlimit import (
    FixedWindow,
    LeakyBucket,
    Limiter,
    ManualClock,
    SharedStore,
    SlidingLog,
    SlidingWindow,
    TokenBucket,
)

START = 1_800_000_000
KEYS = range(60)

# The first opens windows that a shorter period cuts off; under the second, buckets owe for longer.
UPDATES = {"shorter": "80/10 minutes", "longer": "120/3 hours"}
TWINS = {"log": [SlidingLog("100/hour")], "both": [TokenBucket("100/hour"), SlidingLog("100/hour")]}
FULL = {  # each with its max_bytes
    "full_bucket": ([TokenBucket("9/hour")], 2**15),
    "full_windows": ([FixedWindow(f"9/{hours} hours") for hours in range(1, 9)], 2**15),
    "full_logs": ([SlidingLog("9/hour")], 2**15),
    "full_tiny": ([FixedWindow(f"9/{hours} hours") for hours in range(1, 11)], 2**12),
}
FLOOD = range(2000)


def every_kind(rate):
    return [kind(rate) for kind in (TokenBucket, LeakyBucket, FixedWindow, SlidingWindow, SlidingLog)]


def half_updated(store, policy, rate):
    """Only the first key is used after the update, so only its shard is converted."""
    clock = ManualClock(START)
    limiter = Limiter(every_kind("100/hour")[policy], name=f"half {policy} {rate}", store=store, clock=clock)
    for _ in range(3):
        for key in KEYS:
            limiter.allow(key, 1 + key % 25)
        clock.advance(100)
    limiter.update(every_kind(UPDATES[rate])[policy])
    limiter.allow(KEYS[0])
    return limiter, clock


def write_files(directory):
    for policy in range(5):
        for rate in UPDATES:
            half_updated(SharedStore(directory, 2**18), policy, rate)
    for spent, policies in enumerate(TWINS.values(), 1):
        limiter = Limiter(*policies, name="twin", store=SharedStore(directory, 2**18), clock=ManualClock(START))
        assert all(limiter.allow(key, 10 * spent) for key in KEYS)
    for name, (policies, max_bytes) in FULL.items():
        limiter = Limiter(*policies, name=name, store=SharedStore(directory, max_bytes), clock=ManualClock(START))
        print(name, sum(limiter.allow(key, 5) for key in FLOOD))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, tarfile.open(sys.argv[1], "w:xz") as archive:
        write_files(directory)
        for path in sorted(Path(directory).iterdir()):
            archive.add(path, path.name)
