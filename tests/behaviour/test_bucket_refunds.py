"""A bucket's refund gives back nearly all that is safe, and never more."""

import heapq
import random
from fractions import Fraction

import pytest

from fastlimit import TokenBucket
from tests.helpers import go_to


def test_a_hit_behind_other_debt_is_refunded_in_full(make, clock):
    limiter = make(TokenBucket("100/100s"))
    limiter.allow(cost=80)
    hit = limiter.hit(cost=10)
    clock.advance(20)
    limiter.settle(hit, 2)
    assert limiter.peek().remaining == 38


def test_refunds_since_a_hit_lower_what_it_can_get_back(make, clock):
    limiter = make(TokenBucket("100/100s"))
    first, second = limiter.hit(cost=50), limiter.hit(cost=10)
    limiter.settle(first, 0)
    clock.advance(10)  # The bucket is full again, so the second hit has cost nothing that lasts.
    assert limiter.allow(cost=100)
    limiter.settle(second, 0)
    assert not limiter.allow()


def test_calls_in_flight_with_high_estimates_use_the_quota(make, clock):
    limiter, choose = make(TokenBucket("40000/minute")), random.Random(1)
    limiter.allow(cost=40_000)
    in_flight, used = [], 0
    for step in range(2400):
        clock.advance(0.1)
        while in_flight and in_flight[0][0] <= step:
            used += (real := choose.randint(100, 200))
            limiter.settle(heapq.heappop(in_flight)[2], real)
        while len(in_flight) < 20 and (hit := limiter.hit(cost=500)):
            heapq.heappush(in_flight, (step + choose.randint(10, 40), choose.random(), hit))
    assert 0.95 * 160_000 < used <= 160_000


@pytest.mark.parametrize("seed", range(5))
def test_a_refund_stays_within_its_bounds(make, clock, seed):
    """Times are whole seconds and the bucket refills a token a second, so `reset_after` is the debt."""
    limiter, choose = make(TokenBucket("60/minute")), random.Random(seed)
    charges, unsettled, given_back, now = [], [], 0, 0

    def debt_if_real_costs_had_been_charged():
        debt = then = 0
        for time, cost in charges:
            debt, then = max(debt - (time - then), 0) + cost, time
        return max(debt - (now - then), 0)

    for _ in range(300):
        go_to(clock, now := now + choose.choice([0, 0, 1, 2, 9]))
        if hit := limiter.hit(cost=(cost := choose.randint(1, 20))):
            charges.append([now, cost])
            unsettled.append((hit, charges[-1], given_back))
        if unsettled and choose.random() < 0.5 + len(unsettled) / 10:
            hit, charge, given_back_before = unsettled.pop(choose.randrange(len(unsettled)))
            time, charged = charge
            before, charge[1] = limiter.peek().reset_after, choose.randrange(charged)
            limiter.settle(hit, charge[1])
            after = limiter.peek().reset_after
            owed = max(charged, Fraction(hit.reset_after) - (given_back - given_back_before)) - (now - time)
            assert before - after >= min(charged - charge[1], owed)
            assert after >= debt_if_real_costs_had_been_charged()
            given_back += before - after


@pytest.mark.parametrize("seed", range(5))
def test_refunds_among_several_rates_create_no_permits(make, clock, seed):
    """The debt is paid off at the rate of whoever hit last, so that is replayed with the real costs."""
    plan, choose = make(TokenBucket("1/second", burst=60)), random.Random(seed)
    callers = {1: plan} | {speed: plan.using(TokenBucket(f"{speed}/second", burst=60)) for speed in (2, 5)}
    charges, unsettled, now, speed, given_back = [], [], 0, 1, 0
    for _ in range(300):
        go_to(clock, now := now + choose.choice([0, 0, 1, 2, 9]))
        speed = choose.choice([speed, speed, *callers])
        hit = callers[speed].hit(cost=(cost := choose.randint(1, 20)))
        charges.append([now, cost * hit.allowed, speed])
        unsettled += [(hit, charges[-1])] * hit.allowed
        if unsettled and choose.random() < 0.4:
            hit, charge = unsettled.pop(choose.randrange(len(unsettled)))
            before, charge[1] = plan.peek().reset_after, choose.randrange(charge[1])
            plan.settle(hit, charge[1])
            debt = then = paid_at = 0
            for time, real_cost, own_speed in charges:
                debt, then, paid_at = max(debt - paid_at * (time - then), 0) + real_cost, time, own_speed
            assert plan.peek().reset_after >= debt
            given_back += before - plan.peek().reset_after
    assert given_back > 20
