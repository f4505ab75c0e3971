"""Several policies on one limiter."""

import pytest

from fastlimit import FixedWindow, LeakyBucket, SlidingLog, TokenBucket
from tests.helpers import each_kind


@each_kind()
@pytest.mark.parametrize("order", [1, -1])
def test_a_refusal_by_one_charges_none(make, kind, order):
    limiter = make(*["1/minute", kind("10/minute", per_key=False)][::order])
    assert sum(limiter.allow("A") for _ in range(20)) == 1
    assert sum(limiter.allow(other) for other in range(20)) == 9


@each_kind()
def test_a_is_global_budget_is_shared_and_survives_reset(make, kind):
    limiter = make(kind("2/minute", per_key=False))
    assert list(limiter.allow_many(["a", "b", "c"])) == [True, True, False]
    limiter.reset("a")
    limiter.reset()
    assert not limiter.allow("a")
    limiter.clear()
    assert limiter.allow("c")


def test_reset_forgets_only_the_keys_own_part(make):
    limiter = make("1/minute", FixedWindow("2/minute", per_key=False))
    for allowed in (True, True, False):
        assert limiter.allow("a") is allowed
        limiter.reset("a")


def test_each_policy_takes_its_own_cost(make):
    limiter = make("3/minute", TokenBucket("100/minute"))
    verdicts = [limiter.allow(cost=cost) for cost in [(1, 90), (1, 11), (0, 10), (2, 0), (1, 0), (0, 0)]]
    assert verdicts == [True, False, True, True, False, True]


def test_a_refusal_describes_the_longest_wait(make):
    limiter = make("1/second; 1/hour; 1/minute")
    limiter.allow()
    refusal = limiter.hit()
    assert (refusal.policy, refusal.retry_after) == (SlidingLog("1/hour"), 3600)


def test_an_admission_describes_the_first_with_least_remaining(make):
    decision = make("9/second; 4/minute; 4/hour").hit()
    assert (decision.policy, decision.limit, decision.remaining) == (SlidingLog("4/minute"), 4, 3)


def test_the_delay_is_the_longest_of_the_leaky_buckets(make):
    limiter = make("2/minute", LeakyBucket("10/s"), LeakyBucket("4/s"))
    assert [limiter.hit().delay for _ in range(3)] == [0, 0.25, 0]


def test_as_many_policies_as_are_allowed(make):
    limiter = make(*(f"{100 - index}/minute" for index in range(64)))
    limiter.settle(limiter.hit(cost=5), 2)
    assert limiter.hit().remaining == 34
