"""Places that are held until they are released."""

import asyncio

import pytest

from fastlimit import Concurrency, TokenBucket


def test_a_place_is_held_until_it_is_released_once(make):
    exports = make(Concurrency(2, timeout=600))
    first, second, refused = (exports.hit("ann") for _ in range(3))
    assert (first.remaining, second.remaining, refused.allowed, refused.retry_after) == (1, 0, False, 1)
    for decision in (refused, exports.peek("bob"), first, first):
        exports.release(decision)
    assert [bool(exports.hit("ann")) for _ in range(2)] == [True, False]


def test_a_dead_holders_place_comes_back_and_its_late_release_frees_no_other(make, clock):
    exports = make(Concurrency(1, timeout=10))
    dead = exports.hit()
    clock.advance(9.75)
    assert exports.hit().retry_after == 0.25
    clock.advance(0.25)
    assert exports.hit()
    exports.release(dead)
    assert not exports.hit()


def test_a_hit_holds_one_place_unless_a_tuple_says_otherwise(make):
    limiter = make("100/hour", Concurrency(5, 60))
    hits = [limiter.hit(cost=cost) for cost in (40, 0, (1, 3), (1, 0))]
    assert [each.remaining for each in limiter.usage()] == [58, 0]
    limiter.release(hits[2])
    assert [each.remaining for each in limiter.usage()] == [58, 3]


@pytest.mark.parametrize("release_first", [False, True])
@pytest.mark.parametrize(("real", "left"), [(0, 100), (10, 90), (70, 30), ((5, 4), 95)])
def test_settling_and_releasing_leave_each_other_alone(make, release_first, real, left):
    limiter = make(TokenBucket("100/hour"), Concurrency(5, 60))
    limiter.hit(cost=0)
    hit = limiter.hit(cost=40)
    steps = [lambda: limiter.settle(hit, real), lambda: limiter.release(hit)]
    steps.pop(release_first)()
    assert [each.remaining for each in limiter.usage()] == ([60, 4] if release_first else [left, 3])
    steps.pop()()
    assert [each.remaining for each in limiter.usage()] == [left, 4]


def test_it_is_decided_with_the_other_policies(make):
    limiter = make("2/hour", Concurrency(1, 60))
    held = limiter.hit()
    assert limiter.hit().policy == Concurrency(1, 60)
    limiter.release(held)
    limiter.release(limiter.hit())
    assert not limiter.hit()
    assert [each.remaining for each in limiter.usage()] == [0, 1]


def test_verbs_that_give_no_decision_raise(make):
    limiter = make("5/hour", Concurrency(1, 60))
    for verb in (limiter, limiter.aio):
        for call in (verb.allow, lambda verb=verb: verb.allow_many([1])):
            with pytest.raises(TypeError, match="release"):
                asyncio.run(call())
    assert [each.remaining for each in limiter.usage()] == [5, 1]


def test_release_checks_its_argument_and_does_nothing_for_a_rate(make):
    limiter = make("1/hour")
    limiter.release(limiter.hit())
    assert not limiter.allow()
    with pytest.raises(TypeError, match="Decision"):
        limiter.release("ann")


def test_places_past_a_thousand_are_released_in_full(make, clock):
    limiter, hits = make(Concurrency(1500, timeout=600)), []
    for _ in range(1500):
        hits.append(limiter.hit())
        clock.advance(ns=1000)
    assert all(hits)
    assert not limiter.hit()
    for hit in hits[::2] + hits[1::2]:
        limiter.release(hit)
    assert limiter.peek().remaining == 1500


def test_async_release_and_update(make):
    limiter = make(Concurrency(1, 60, per="user"), Concurrency(2, 60, per_key=False))

    async def main():
        held = [await limiter.aio.hit(user) for user in (1, 1, 2, 3)]
        assert list(map(bool, held)) == [True, False, True, False]
        limiter.update(Concurrency(1, 60, per="user"), Concurrency(3, 60, per_key=False))
        await limiter.aio.release(held[0])
        assert [bool(await limiter.aio.hit(user)) for user in (1, 3, 4)] == [True, True, False]

    asyncio.run(main())
