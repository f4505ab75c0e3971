"""Every field of every answer, against the reference, under random use out to the numeric limits."""

from fractions import Fraction

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

from fastlimit import (
    FixedWindow,
    LeakyBucket,
    Limiter,
    ManualClock,
    Rate,
    RedisStore,
    SlidingLog,
    SlidingWindow,
    TokenBucket,
)
from fastlimit.reference import ReferenceStore
from tests.conftest import CHECKED_STORES, limiter_maker

SECOND = 10**9
YEAR = 366 * 86_400 * SECOND
LAST_NS = 2**63 - 1
FIELDS = ("allowed", "policy", "limit", "remaining", "retry_after", "reset_after", "delay")

counts = st.integers(1, 12) | st.integers(1, 10**12) | st.just(10**12)
periods = st.sampled_from([SECOND // 1000, SECOND, 7 * SECOND, YEAR]) | st.integers(SECOND // 1000, YEAR)
keys = st.sampled_from(["a", "a", "b", 7, "7"])
kinds = st.tuples(
    st.sampled_from([TokenBucket, LeakyBucket, FixedWindow, SlidingWindow, SlidingLog]),
    st.sampled_from([True, True, False]),  # per key
    st.booleans(),  # aligned
    st.sampled_from([1, 3, 10, 1000]) | st.integers(1, 1000),
    st.sampled_from([False] * 19 + [True]),  # a count of zero
)


@st.composite
def policies(draw, kind, period=None):
    cls, per_key, aligned, segments, closed = kind
    count, period = 0 if closed else draw(counts), period or draw(periods)
    rate = Rate(count, Fraction(period, SECOND))
    if cls in (TokenBucket, LeakyBucket):
        return cls(rate, min(draw(counts), count * 36_525 * 86_400 * SECOND // period), per_key=per_key)
    options = {FixedWindow: [aligned], SlidingWindow: [segments]}.get(cls, [])
    return cls(rate, *options, per_key=per_key)


def amounts(limit):
    return st.integers(0, 3) | st.integers(0, limit // 4 + 1) | st.sampled_from([limit // 2, limit, limit + 1])


class Twins(RuleBasedStateMachine):
    def __init__(self, store):
        super().__init__()
        self.store = store
        self.hits = []
        self.waits = [1]
        self.crowded = {7}

    @initialize(
        data=st.data(),
        kinds=st.lists(kinds, min_size=1, max_size=1) | st.lists(kinds, min_size=1, max_size=4),
        start=st.sampled_from([0, 1_800_000_000 * SECOND]) | st.integers(0, LAST_NS),
    )
    def create(self, data, kinds, start):
        self.kinds, self.clock = kinds, ManualClock(Fraction(start, SECOND))
        chosen = [data.draw(policies(kind)) for kind in kinds]
        self.subject = limiter_maker(self.store, self.clock)(*chosen)
        self.model = Limiter(*chosen, store=ReferenceStore(), clock=self.clock)

    def both(self, verb, *arguments):
        return getattr(self.subject, verb)(*arguments), getattr(self.model, verb)(*arguments)

    def decide(self, verb, key, cost):
        got, expected = self.both(verb, key, cost)
        assert [getattr(got, field) for field in FIELDS] == [getattr(expected, field) for field in FIELDS]
        self.waits = [wait for wait in (got.retry_after, got.reset_after) if 0 < wait < 1e10] or self.waits
        return got, expected

    def costs(self):
        limits = [policy.limit for policy in self.model.policies]
        return amounts(min(limits)) | st.tuples(*map(amounts, limits))

    def advance(self, ns):
        self.clock.advance(ns=min(max(ns, 0), LAST_NS - self.clock.now_ns))

    @rule(data=st.data(), key=keys, times=st.integers(1, 9), gap=st.sampled_from([0, 1, 10**5, 10**8]))
    def hit(self, data, key, times, gap):
        cost = data.draw(self.costs())
        for _ in range(times):
            self.hits.append(self.decide("hit", key, cost))
            self.advance(gap)

    @rule(data=st.data(), key=keys)
    def allow(self, data, key):
        got, expected = self.both("allow", key, data.draw(self.costs()))
        assert got is expected

    @rule(data=st.data(), key=keys)
    def peek(self, data, key):
        self.decide("peek", key, data.draw(self.costs()))

    @rule(data=st.data(), batch=st.lists(keys, max_size=5))
    def allow_many(self, data, batch):
        got, expected = self.both("allow_many", batch, [data.draw(self.costs()) for _ in batch])
        assert got == expected

    @rule(first=st.integers(0, 500))
    def crowd(self, first):
        """Other keys, whose arrival rebuilds the shard."""
        self.crowded.update(range(first, first + 40))
        got, expected = self.both("allow_many", range(first, first + 40))
        assert got == expected

    @precondition(lambda self: self.hits)
    @rule(data=st.data())
    def settle(self, data):
        got, expected = self.hits.pop(data.draw(st.integers(0, len(self.hits) - 1)))
        huge = st.sampled_from([10**13, 10**18, 10**30])
        each = st.tuples(*(amounts(policy.limit) | amounts(3) | huge for policy in self.model.policies))
        cost = data.draw(st.just(0) | each)
        self.subject.settle(got, cost)
        self.model.settle(expected, cost)
        self.compare()

    @rule(data=st.data())
    def update(self, data):
        self.compare()
        if isinstance(self.subject._store, RedisStore):
            self.update_with_no_history(data)
        else:
            self.both("update", *(data.draw(policies(kind)) for kind in self.kinds))
        assert self.subject.policies == self.model.policies
        self.compare()

    def update_with_no_history(self, data):
        """Redis is stricter after a change of period, converts a bucket at its next hit, and then refunds less."""
        old = self.model.policies
        pairs = zip(self.kinds, old, strict=True)
        self.both("update", *(data.draw(policies(kind, policy.rate.period_ns)) for kind, policy in pairs))
        if any(isinstance(policy, TokenBucket | LeakyBucket) for policy in old):
            self.both("allow_many", ["a", "b", "7", *sorted(self.crowded)], 10**13)
            self.hits.clear()

    @rule(key=keys, everything=st.sampled_from([False, False, False, True]))
    def forget(self, key, everything):
        self.both("clear") if everything else self.both("reset", key)

    @rule(data=st.data(), share=st.sampled_from([1, 1, 2, 7]), nudge=st.integers(-1, 1))
    def wait(self, data, share, nudge):
        """To a boundary that a decision named, or part of the way."""
        self.advance(round(Fraction(data.draw(st.sampled_from(self.waits))) * SECOND / share) + nudge)
        self.compare()

    def compare(self):
        limits = [policy.limit for policy in self.model.policies]
        for key in ("a", "b", 7):
            self.decide("peek", key, 1)
            for index, limit in enumerate(limits):
                self.decide("peek", key, tuple(limit * (other == index) for other in range(len(limits))))


@pytest.mark.parametrize("name", CHECKED_STORES)
def test_agrees_with_the_reference(name, request, monkeypatch):
    monkeypatch.setattr("fastlimit.refusals._SPAN_NS", 0)  # A remembered refusal's `remaining` may be out of date.
    store = request.getfixturevalue(f"{name}_store")
    tuned = settings(
        max_examples=300,
        stateful_step_count=40,
        derandomize=True,
        database=None,
        phases=[Phase.generate],  # shrinking a failure takes minutes
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(lambda: Twins(store), settings=tuned)
