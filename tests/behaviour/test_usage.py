"""What each policy alone would say."""

from fastlimit import Concurrency, FixedWindow, LeakyBucket, SlidingLog


def test_one_decision_for_each_policy_as_things_stand(make, clock):
    policies = SlidingLog("2/minute"), FixedWindow("10/hour"), LeakyBucket("1/s", 5), Concurrency(3, 30)
    limiter = make(*policies)
    limiter.hit("ann", 2)
    clock.advance(0.5)
    for _ in range(2):
        usage = limiter.usage("ann")
        assert tuple(each.policy for each in usage) == policies
        assert [(each.allowed, each.remaining, each.retry_after, each.reset_after, each.delay) for each in usage] == [
            (False, 0, 59.5, 59.5, 0),
            (True, 8, 0, 3599.5, 0),
            (True, 3, 0, 1.5, 1.5),
            (True, 2, 0, 29.5, 0),
        ]


def test_a_new_key_is_not_stored(make_table):
    limiter = make_table("5/s; 0/day")
    assert [(each.allowed, each.remaining, each.reset_after) for each in limiter.usage("ann")] == [
        (True, 5, 0),
        (False, 0, 0),
    ]
    assert limiter.stats().keys == 0
