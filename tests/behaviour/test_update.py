import pytest

from fastlimit import FixedWindow, LeakyBucket, SlidingLog, SlidingWindow, TokenBucket
from tests.helpers import each_kind, go_to, play


@each_kind()
def test_what_was_spent_stays_spent(make, kind):
    limiter = make(kind("10/minute"))
    limiter.allow(cost=8)
    for count, remaining in [(20, 12), (5, 0), (10, 2)]:
        limiter.update(kind(f"{count}/minute"))
        decision = limiter.peek()
        assert (decision.remaining, decision.limit) == (remaining, count)
        assert limiter.policies == (decision.policy,) == (kind(f"{count}/minute"),)


def test_a_bucket_refills_at_the_new_rate(make, clock):
    limiter = make(TokenBucket("10/10s"))
    play(limiter, clock, (0, 10, True))
    go_to(clock, 2.5)
    limiter.update(TokenBucket("10/100s"))
    assert limiter.hit("key", 3).retry_after == 5


@each_kind("token", "leaky")
def test_hits_return_when_they_were_due(make, clock, kind):
    limiter = make(kind("2/minute"))
    limiter.allow("key", 2)
    limiter.update(kind("2/hour"))
    play(limiter, clock, (59, 1, False), (60, 2, True), (3599, 1, False))


@each_kind("token", "leaky")
def test_hits_return_no_later_than_one_made_at_the_update(make, clock, kind):
    limiter = make(kind("2/hour"))
    play(limiter, clock, (0, 1, True), (600, 1, True))
    limiter.update(kind("2/minute"))
    play(limiter, clock, (659, 1, False), (660, 2, True))


@each_kind("leaky")
def test_a_hit_can_be_refunded_across_updates(make, kind):
    limiter = make(kind("10/hour"))
    limiter.allow(cost=1)
    decision = limiter.hit(cost=6)
    for rate in ("12/minute", "30/day", "10/second"):
        limiter.update(kind(rate))
        limiter.peek()
    limiter.settle(decision, 0)
    assert limiter.peek().remaining == 9


@each_kind("leaky", "aligned")
def test_a_hit_that_returned_early_is_not_refunded_from_a_later_one(make, clock, kind):
    limiter = make(kind("5/100s"))
    early = limiter.hit(cost=5)
    limiter.update(kind("5/50s"))
    limiter.peek()
    go_to(clock, 50)
    assert limiter.allow(cost=5)
    limiter.settle(early, 0)
    assert not limiter.allow()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (TokenBucket("1/s"), [LeakyBucket("1/s")]),
        (TokenBucket("1/s"), [TokenBucket("0/s")]),
        (TokenBucket("0/s"), [TokenBucket("1/s")]),
        (FixedWindow("1/s"), [FixedWindow("1/s", aligned=True)]),
        (SlidingWindow("1/s"), [SlidingWindow("1/s", segments=5)]),
        (SlidingWindow("1/s"), ["1/s"]),
        (SlidingLog("1/s"), [SlidingLog("1/s", per_key=False)]),
        (SlidingLog("1/s"), ["1/s; 5/minute"]),
    ],
    ids=str,
)
def test_only_numbers_may_change(make, old, new):
    limiter = make(old)
    with pytest.raises(ValueError, match="update"):
        limiter.update(*new)
    assert limiter.policies == (old,)
