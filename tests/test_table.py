"""The table's memory: growing, reclaiming and being full."""

import logging
import random

import numpy as np
import pytest

from fastlimit import FixedWindow, Limiter, SlidingLog, SlidingWindow, StoreError, TokenBucket
from fastlimit.reference import ReferenceStore
from tests.helpers import each_kind

SMALL = 2**18


def flood(limiter, count=30_000, first=0):
    return np.asarray(limiter.allow_many(np.arange(first, first + count)))


@each_kind()
def test_every_key_is_remembered_through_growth(make_table, kind):
    limiter = make_table(kind("1/hour"))
    assert flood(limiter, 200_000).all()
    assert not flood(limiter, 200_000).any()
    assert limiter.stats().keys == 200_000


def test_only_a_charge_stores_a_key(make_table):
    limiter = make_table("1/hour")
    limiter.hit("free", 0), limiter.hit("too much", 2), limiter.peek("asking"), limiter.reset("unknown")
    assert limiter.stats().keys == 0


@each_kind()
def test_reset_and_clear_show_in_stats(make_table, kind):
    limiter = make_table(kind("1/hour"))
    empty = limiter.stats()
    flood(limiter, 1000)
    limiter.reset(5), limiter.reset(5), limiter.peek(5)
    assert limiter.stats().keys == 999
    limiter.allow(5)
    assert limiter.stats().keys == 1000
    limiter.clear()
    assert limiter.stats() == empty


@each_kind()
def test_idle_keys_do_not_pile_up(make_table, clock, kind):
    limiter = make_table(kind("1/s"))
    for second in range(1000):
        assert flood(limiter, 1000, 1000 * second).all()
        clock.advance(1)
    assert limiter.stats().keys < 4000


@each_kind()
def test_memory_comes_back_with_no_new_keys(make_table, clock, kind):
    limiter = make_table(kind("1/s"))
    flood(limiter, 100_000)
    clock.advance(2)
    for _ in range(100):
        limiter.allow(0)
    assert limiter.stats().keys == 1
    assert limiter.stats().bytes < 10_000


def test_a_long_log_shrinks_when_its_hits_expire(make_table, clock):
    limiter = make_table("1000000/minute")
    for _ in range(50_000):
        clock.advance(ns=1)
        limiter.allow()
    assert limiter.stats().bytes > 500_000
    for _ in range(10):
        clock.advance(20)
        limiter.allow()
    assert limiter.stats().bytes < 10_000


def test_a_log_takes_memory_by_the_hit_and_a_window_by_the_segment(make_table, clock):
    log, window = make_table(f"{10**12}/minute"), make_table(SlidingWindow(f"{10**12}/minute"))
    log.allow(cost=10**12)
    for _ in range(5000):
        clock.advance(0.05)
        window.allow()
    assert max(log.stats().bytes, window.stats().bytes) < 10_000


@each_kind()
@pytest.mark.parametrize("max_bytes", [2**12, SMALL, 2**22])
def test_a_full_table_refuses_newcomers_and_forgives_no_one(make_table, clock, kind, max_bytes, caplog):
    limiter = make_table(kind("3/hour"), max_bytes=max_bytes)
    limiter.allow("known")
    admitted = flood(limiter, 200_000)
    stats = limiter.stats()
    assert max_bytes / 4 < stats.bytes <= max_bytes
    assert (stats.keys - 1, stats.overflowed) == (admitted.sum(), (~admitted).sum())
    assert [record.levelno for record in caplog.records] == [logging.WARNING]
    newcomer = np.flatnonzero(~admitted)[-1]
    for refusal in (limiter.hit(newcomer), limiter.peek(newcomer)):
        assert (refusal.allowed, refusal.remaining) == (False, 0)
        assert 0 < refusal.retry_after <= 3600

    for allowed in (True, True, False):
        clock.advance(1)
        assert limiter.allow("known") is allowed
    assert not any(limiter.allow_many(np.flatnonzero(admitted), 3))

    clock.advance(3600)
    assert flood(limiter, stats.keys // 2, 10**6).all()


@each_kind()
def test_a_full_table_can_admit_uncounted(make_table, kind):
    limiter = make_table(kind("1/hour"), max_bytes=SMALL, when_full="allow")
    assert flood(limiter).all()
    assert (~flood(limiter)).sum() == limiter.stats().keys
    assert not limiter.allow("newcomer", 2)


def test_uncounted_keys_still_draw_on_the_site(make_table):
    limiter = make_table("1/hour", FixedWindow("20000/hour", per_key=False), max_bytes=SMALL, when_full="allow")
    assert flood(limiter).sum() == 20_000


def test_a_key_turned_away_costs_the_site_nothing(make_table):
    limiter = make_table(TokenBucket("1/hour"), SlidingLog("50000/hour", per_key=False), max_bytes=SMALL)
    admitted = flood(limiter).sum()
    assert limiter.allow(0, (0, 50_000 - admitted))


@each_kind()
def test_resets_make_room_in_a_full_table(make_table, kind):
    limiter = make_table(kind("1/hour"), max_bytes=SMALL)
    held = np.flatnonzero(flood(limiter))
    for key in held[::2]:
        limiter.reset(key)
    assert flood(limiter, len(held) // 8, 10**6).all()


@each_kind()
def test_a_full_table_can_be_updated(make_table, kind):
    limiter = make_table(kind("1/hour"), max_bytes=SMALL)
    held = np.flatnonzero(flood(limiter))
    limiter.update(kind("2/hour"))
    assert all(limiter.allow_many(held))
    assert not any(limiter.allow_many(held))


def test_a_log_that_cannot_grow_errs_against_the_key(make_table, clock):
    limiter = make_table("1000/s", max_bytes=2**12)
    times = []
    for _ in range(10_000):
        clock.advance(ns=400_000)
        if limiter.allow():
            times.append(clock.now_ns)
    assert limiter.stats().overflowed
    assert len(times) > 2000
    assert all(later - earlier >= 10**9 for earlier, later in zip(times, times[1000:], strict=False))


def test_a_log_of_a_million_hits_is_exact(make_table, clock):
    limiter = make_table("1000000/hour")
    for _ in range(1_000_000):
        clock._set(clock.now_ns + 1000)  # advance() would take most of the test's time
        limiter.allow()
    assert limiter.hit(cost=700_000).retry_after == 3599.7
    assert limiter.stats().overflowed == 0


@pytest.mark.parametrize(
    "policies",
    [
        ["40/s"],
        ["9/100ms; 30/s", TokenBucket("20/s")],
        [SlidingWindow("50/s", 100), SlidingLog("900/s", per_key=False)],
    ],
    ids=str,
)
def test_logs_agree_with_the_reference_while_they_grow_wrap_and_move(make_table, clock, policies):
    choose = random.Random(3)
    limiter, model = make_table(*policies), Limiter(*policies, store=ReferenceStore(), clock=clock)
    unsettled = []
    for step in range(20_000):
        clock.advance(ns=choose.randrange(10**6) if step % 5000 else 10**9)
        key, cost = int(choose.paretovariate(0.3)), choose.choice([1, 1, 1, 2, 5])
        unsettled.append((limiter.hit(key, cost), model.hit(key, cost)))
        assert unsettled[-1][0] == unsettled[-1][1]
        if len(unsettled) > 300:
            got, expected = unsettled.pop(choose.randrange(300))
            limiter.settle(got, step % 3)
            model.settle(expected, step % 3)


@each_kind("leaky", "fixed", "aligned")  # a window is held until it ends
def test_refunds_make_room_in_a_full_table(make_table, kind):
    limiter = make_table(kind("1/hour"), max_bytes=SMALL)
    for decision in [limiter.hit(key) for key in range(10_000)]:
        limiter.settle(decision, 0)
    assert limiter.stats().keys == 0
    assert flood(limiter, 1000, 10**6).all()


def test_expired_entries_of_living_keys_make_room_in_a_full_table(make_table, clock):
    limiter = make_table("1000/day", max_bytes=2**22)
    for step in [*[1e-9] * 250, 23 * 3600]:
        clock.advance(step)
        flood(limiter, 400)
    assert not flood(limiter, 100_000, 1000).all()
    clock.advance(2 * 3600)
    assert flood(limiter, 3000, 10**6).all()


def test_a_charge_with_no_room_raises_and_can_be_made_later(make_table, clock):
    limiter = make_table(TokenBucket("1/s"), max_bytes=2**12)
    slow_call = limiter.hit("a")
    clock.advance(5)
    flood(limiter)
    with pytest.raises(StoreError, match="full"):
        limiter.settle(slow_call, 101)
    clock.advance(5)
    limiter.settle(slow_call, 101)
    assert limiter.hit("a").retry_after == 100


def test_logs_that_grow_together_use_much_of_the_store_before_it_is_full(make_table, clock):
    limiter, hits = make_table("1000000/hour", max_bytes=2**24), 0
    while not limiter.stats().overflowed:
        clock.advance(ns=1)
        hits += flood(limiter, 1000).sum()
    assert hits * 16 > 2**24 / 5
