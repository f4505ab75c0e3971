import sys
import time

import pytest

from fastlimit import FixedWindow, Limiter, ManualClock, _core
from tests.helpers import in_threads


def test_a_manual_clock_rounds_to_the_nearest_nanosecond():
    clock = ManualClock(1_800_000_000)
    clock.advance(0.1)
    clock.advance(0.2, ns=5)
    clock.advance(1.6e-9)
    assert clock.now_ns == 1_800_000_000_300_000_007


@pytest.mark.parametrize(
    ("step", "error"),
    [
        ({"seconds": -1}, ValueError),
        ({"ns": -1}, ValueError),
        ({"seconds": 1e10}, ValueError),
        ({"ns": 1.0}, TypeError),
    ],
)
def test_a_manual_clock_only_goes_forward_within_its_range(step, error):
    clock = ManualClock(5)
    with pytest.raises(error):
        clock.advance(**step)
    assert clock.now_ns == 5 * 10**9


def test_the_default_clock_reads_as_unix_time():
    until_midnight = Limiter(FixedWindow("1/day", aligned=True)).hit().reset_after
    assert (time.time() + until_midnight + 5) % 86_400 < 10


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere it is the OS clock itself")
def test_the_default_clock_trails_the_os_by_under_a_microsecond_and_never_leads():
    for step in range(300_000):
        before = time.clock_gettime_ns(time.CLOCK_BOOTTIME)
        reading = _core.uptime_ns()
        assert before - 1000 <= reading <= time.clock_gettime_ns(time.CLOCK_BOOTTIME)
        if step % 10_000 == 0:
            time.sleep(0.002)


def test_the_default_clock_does_not_go_back():
    for readings in in_threads(*[lambda: [_core.now_ns() for _ in range(300_000)]] * 3):
        assert readings == sorted(readings)
