"""Batches from data frames, and with event times."""

import asyncio
import random

import numpy as np
import pytest

from fastlimit import Limiter, TokenBucket

SECOND = 10**9


@pytest.mark.parametrize("policy", ["3/second", TokenBucket("3/second"), "2/second; 30/minute"])
def test_event_times_give_what_a_loop_gives(make, clock, policy):
    draw = random.Random(1)
    keys = [draw.randrange(5) for _ in range(300)]
    times = [index * SECOND // 20 + draw.randrange(SECOND // 5) for index in range(300)]  # Some are late.
    looped, expected = Limiter(policy, clock=type(clock)()), []
    for key, time in zip(keys, times, strict=True):
        looped._backend.clock.advance(ns=max(time - looped._backend.clock.now_ns, 0))
        expected.append(looped.allow(key))
    limiter = make(policy)
    first = limiter.allow_many(keys[:200], at=np.array(times[:200], "datetime64[ns]"))
    assert [*first, *asyncio.run(limiter.aio.allow_many(keys[200:], at=times[200:]))] == expected
    assert clock.now_ns == max(times)
    assert 50 < sum(expected) < 250


@pytest.mark.parametrize(
    ("at", "error", "cause"),
    [
        ([1], ValueError, "one time for each"),
        ([1, -1], ValueError, "1970"),
        ([1, 2**63], ValueError, "2262"),
        (np.array([1.0, 2.0]), TypeError, "nanoseconds"),
        (np.array(["2027-01-01", "NaT"], "datetime64[s]"), ValueError, "NaT"),
        (np.array(["2027-01-01", "3000-01-01"], "datetime64[D]"), ValueError, "2262"),
        (5, TypeError, "sequence"),
    ],
)
def test_bad_times_consume_nothing(make, clock, at, error, cause):
    limiter = make("1/hour")
    with pytest.raises(error, match=cause):
        limiter.allow_many([1, 2], at=at)
    assert (clock.now_ns, limiter.peek(1).remaining) == (0, 1)


def test_event_times_need_a_manual_clock():
    with pytest.raises(ValueError, match="ManualClock"):
        Limiter("1/hour").allow_many([1], at=[1])


def test_numpy_strings(make):
    for dtype in (np.dtypes.StringDType(), "U", "S", object):
        assert make("1/hour").allow_many(np.array(["a", "b", "a"], dtype)).tolist() == [True, True, False]


def test_pandas(make, clock):
    pandas = pytest.importorskip("pandas")
    times = pandas.to_datetime(["2027-01-01 00:00", "2027-01-01 00:01", "2027-01-01 00:02", "2027-01-01 01:00"])
    frame = pandas.DataFrame(
        {"k": list("abaa"), "n": [1, 2, 1, 1], "t": times.tz_localize("Asia/Tokyo")}, index=[9, 8, 7, 6]
    )
    with pytest.raises(TypeError, match="one dimension"):
        make("1/hour").allow_many(frame[["k"]])
    with pytest.raises(TypeError, match="float"):
        make("1/hour").allow_many(pandas.Series([1, None], dtype="Int64"))
    for keys in (frame["k"], frame["k"].astype("category"), frame["k"].astype("string"), frame["n"]):
        assert frame[make("1/hour").allow_many(keys)].index.tolist() == [9, 8]
    assert frame[make("2/hour").allow_many(frame["k"], frame["n"] + 1, at=frame["t"])].index.tolist() == [9, 6]
    assert clock.now_ns == frame["t"].iloc[-1].value


def test_arrow(make):
    arrow = pytest.importorskip("pyarrow")
    for keys in (arrow.array(list("aba")), arrow.chunked_array([["a"], ["b", "a"]]), arrow.array([1, 2, 1])):
        times = arrow.array([0, 1, 2], arrow.timestamp("s", "UTC"))
        assert keys.filter(make("1/hour").allow_many(keys, at=times)).to_pylist() == keys.to_pylist()[:2]
