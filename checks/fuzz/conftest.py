import os
import random
import time
from collections import Counter

import pytest


@pytest.fixture
def fuzz():
    """fuzz(invent, check) calls check(*invent(a Random)) for FASTLIMIT_FUZZ_SECONDS, and counts the results."""

    def run(invent, check):
        deadline = time.monotonic() + float(os.environ.get("FASTLIMIT_FUZZ_SECONDS", "1"))
        choose, results = random.Random(), Counter()
        while time.monotonic() < deadline:
            example = invent(choose)
            try:
                results[check(*example)] += 1
            except Exception as error:
                error.add_note(f"on {example!a}")
                raise
        print(f"{results.total():,} examples")
        return results

    return run
