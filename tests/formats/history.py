"""What was done to the limiters in the fixtures. A released format's fixtures must never be made anew.

To pin a new format: `python -m tests.formats.history DIRECTORY REDIS_URL`, on an empty database.
"""

import json
import random
import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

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

START, END = 1_800_000_000, 1_800_000_100  # in Unix time
KEYS = ["", "żółć", "x" * 300, "{a}%", -5, 2**64 - 1, *range(200), *(f"user:{number}" for number in range(200))]
REDIS_KEYS = KEYS[:8]

SHAPES = {
    "token": [partial(TokenBucket, burst=150)],
    "leaky": [LeakyBucket],
    "fixed": [FixedWindow],
    "aligned": [partial(FixedWindow, aligned=True)],
    "segments": [partial(SlidingWindow, segments=700)],
    "log": [SlidingLog],
    "site": [partial(SlidingLog, per_key=False)],
    "mixed": [SlidingLog, TokenBucket, lambda rate: FixedWindow(f"9999{rate}", per_key=False), SlidingLog],
}


class Case(NamedTuple):
    shape: str
    updated: bool
    max_bytes: int = 256 * 2**20

    @property
    def name(self):
        return f"{self.shape} {'updated' if self.updated else 'new'} {self.max_bytes}"

    def policies(self, *, at_first=False):
        return [make("120/2 hours" if self.updated and not at_first else "100/hour") for make in SHAPES[self.shape]]

    def play(self, store, keys):
        """Returns the limiter and its clock, which is at END."""
        clock, choose = ManualClock(START), random.Random(1)
        limiter = Limiter(*self.policies(at_first=True), name=self.name, store=store, clock=clock)
        for second in range(END - START):
            if second == 50:
                limiter.update(*self.policies())
            for key in keys if second % 49 == 1 else keys[:2]:
                limiter.allow(key, int(choose.random() * 3) + (second % 49 == 1))
            clock.advance(1)
        limiter.settle(limiter.hit(keys[2], 9), 2)
        limiter.reset(keys[3])
        return limiter, clock


REDIS_CASES = [Case(shape, updated) for shape in SHAPES for updated in (False, True)]
# The number of shards follows from the size and the number of policies.
FILE_CASES = REDIS_CASES + [Case(shape, False, 2**power) for shape in ("log", "mixed") for power in (20, 22, 29, 31)]


def main(directory, url):
    import redis

    for case in FILE_CASES:
        case.play(SharedStore(directory, case.max_bytes), KEYS)
    for case in REDIS_CASES:
        case.play(url, REDIS_KEYS)
    client = redis.from_url(url)
    values = {name.decode(): client.get(name).hex() for name in sorted(client.keys())}
    Path(directory, "redis.json").write_text(json.dumps(values, indent=0) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
