"""What the state machine seldom reaches: wide arithmetic, long logs, keys left idle across updates, and fleets."""

import pickle
import random
from fractions import Fraction
from importlib.resources import files

import pytest

from fastlimit import FixedWindow, LeakyBucket, Limiter, ManualClock, Rate, SlidingLog, SlidingWindow, TokenBucket
from fastlimit.reference import ReferenceStore
from tests.helpers import each_kind, go_to, play, run_python

BILLION = 10**9


def test_wide_arithmetic_is_exact(server):
    script = (files("fastlimit.redis") / "lua/numbers.lua").read_text() + """
        local function number(i) return join(ARGV[2 * i - 1] + 0, ARGV[2 * i] + 0) end
        local quotient, remainder = divide(muladd(number(1), number(2), number(3)), number(4))
        local high, low = split(quotient - number(1) + number(1))
        return { less(number(1), number(2)) and 1 or 0, high, low, split(remainder) }
    """  # fmt: skip
    draw, run = random.Random(1), server.client.register_script(script)
    for _ in range(3000):
        edges = [2 ** draw.randrange(65), 3 * 10**15, 2**53, draw.getrandbits(draw.randint(1, 64))]
        a, b, c, d = (max(draw.choice(edges) + draw.randint(-1, 1), 1) for _ in range(4))
        d = max(d, a * b >> 64)
        quotient, remainder = divmod(a * b + c, d)
        answer = run(args=[part for number in (a, b, c, d) for part in divmod(number, BILLION)])
        assert answer == [a < b, *divmod(quotient, BILLION), *divmod(remainder, BILLION)]


@each_kind()
@pytest.mark.parametrize("seconds", [7, 300 * 86_400])
def test_long_use_agrees_with_the_reference(redis_store, kind, seconds):
    """Key 0 is busy, and the others sit through several updates between uses."""
    draw, clock = random.Random(seconds), ManualClock(1_800_000_000)

    def policy():
        return kind(
            Rate(draw.randint(200, 900), Fraction(draw.randint(seconds * BILLION // 3, seconds * BILLION), BILLION))
        )

    first, hits = policy(), []
    twins = [Limiter(first, name="a", store=store, clock=clock) for store in (redis_store(), ReferenceStore())]
    for _ in range(4000):
        key, cost, roll = draw.choice([0] * 200 + [1, 2, 3]), draw.choice([1, 1, 1, 2, 30, 150]), draw.random()
        if roll < 0.02:
            new = policy()
            for twin in twins:
                twin.update(new)
        elif roll < 0.25 and hits:
            real = draw.choice([0, 0, 0, 1, 5])
            for twin, hit in zip(twins, hits.pop(-draw.randint(1, min(len(hits), 60))), strict=True):
                twin.settle(hit, real)
        else:
            got, expected = (twin.hit(key, cost) for twin in twins)
            assert got == expected
            hits += [(got, expected)] * got.allowed
        clock.advance(ns=draw.choice([0, draw.randrange(seconds * BILLION // 100)]))


@pytest.fixture
def process(redis_store, clock):
    """Limiters that share state, and know no more of each other than processes would."""
    return lambda policy: Limiter(policy, name="fleet", store=redis_store(), clock=clock)


@each_kind("token", "leaky")
def test_starting_with_new_numbers_is_an_update(process, clock, kind):
    play(process(kind("2/hour")), clock, (0, 2, True))
    go_to(clock, 600)
    play(process(kind("2/minute")), clock, (659, 1, False), (660, 2, True))


def test_an_unpickled_limiter_is_not_an_update(process, clock):
    old = process("1/s")
    go_to(clock, 1)
    play(process("1/hour"), clock, (1, 1, True), (2, 1, False))
    stale = pickle.loads(pickle.dumps(old))
    assert stale.hit("key").retry_after == 3599


@each_kind()
@pytest.mark.parametrize("built", ["before", "after"])
@pytest.mark.parametrize(("verb", "cost"), [("peek", 1), ("hit", 0), ("hit", 1), ("allow", 6)])
def test_a_call_that_is_not_charged_lifts_no_lockout(server, process, clock, kind, built, verb, cost):
    daily, hasty = process(kind("5/day")), process(kind("5/second"))
    play(daily, clock, (1, 5, True))
    if built == "after":
        go_to(clock, 2)
        hasty = process(kind("5/second"))
    changes = server.changes()
    assert bool(getattr(hasty, verb)("key", cost)) == (cost == 0)
    assert server.changes() == changes
    play(daily, clock, (60, 1, False))


@each_kind()
@pytest.mark.parametrize("rate", ["5/second", "5/day"])
def test_a_peek_after_an_update_writes_nothing(server, process, kind, rate):
    limiter = process(kind("5/hour"))
    limiter.allow(cost=5)
    limiter.update(kind(rate))
    changes = server.changes()
    assert not limiter.peek()
    assert server.changes() == changes


def test_a_refund_that_is_dropped_lifts_no_lockout(process, clock):
    hasty, daily = process(TokenBucket("5/second")), process(TokenBucket("5/day"))
    first = hasty.hit("key")
    play(daily, clock, (1, 4, True))
    hasty.settle(first, 0)
    play(daily, clock, (60, 1, False))


@pytest.mark.parametrize("kind", [TokenBucket, LeakyBucket])
def test_a_refusal_under_a_faster_rate_names_a_true_wait(process, clock, kind):
    slow, fast = process(kind("10/hour")), process(kind("10/second"))
    play(slow, clock, (1, 10, True))
    assert fast.hit("key").retry_after == 0.1
    play(fast, clock, (1.099, 1, False), (1.1, 1, True))


def test_a_refusal_keeps_a_slowed_bucket_from_expiring(server, redis_store):
    limiter = Limiter(TokenBucket("5/minute"), name="a", store=redis_store())
    limiter.allow(cost=5)
    limiter.update(TokenBucket("5/day"))
    assert not limiter.allow(cost=5)
    assert server.client.ttl(*server.client.keys()) > 3600


def test_a_bucket_is_converted_from_anothers_rate_at_its_next_use(process, clock):
    old, new = process(TokenBucket("10/10s")), process(TokenBucket("10/100s"))
    play(old, clock, (1, 10, True))
    go_to(clock, 3.5)
    assert new.hit("key", 3).retry_after == 5
    play(new, clock, (8.4, 3, False), (8.5, 3, True))


@each_kind()
@pytest.mark.parametrize("seed", range(3))
def test_two_sets_of_numbers_at_once_create_no_permits(process, clock, kind, seed):
    """Neither admits more than it would alone, nor both more than the two rates allow."""
    limiters, admitted, draw = [process(kind("60/minute")), process(kind("1/second"))], [0, 0], random.Random(seed)
    while clock.now_ns < 119 * BILLION:
        clock.advance(draw.choice([0.1, 1]))
        which = draw.randrange(2)
        admitted[which] += sum(limiters[which].allow_many([""] * draw.choice([1, 60])))
    assert 60 <= sum(admitted) <= 60 + 120


@pytest.mark.parametrize("kind", [FixedWindow, SlidingWindow, SlidingLog])
def test_a_shorter_period_elsewhere_frees_nothing_early(process, clock, kind):
    long, short = process(kind("600/minute")), process(kind("10/second"))
    play(short, clock, (6, 1, True))
    play(long, clock, (6, 599, True))
    play(short, clock, (6.5, 1, False))
    play(long, clock, (65, 2, False), (66, 600, True))


def test_a_refund_is_dropped_if_anothers_rate_may_have_paid_it(process, clock):
    slow, fast = process(TokenBucket("10/hour")), process(TokenBucket("10/second"))
    go_to(clock, 1)
    first = slow.hit("key", 10)
    play(fast, clock, (3, 10, True))
    slow.settle(first, 0)
    assert not slow.allow("key")


def test_a_forked_child_is_another_process(redis_url):
    code = """
        import os, sys
        from fastlimit import FixedWindow, Limiter, ManualClock

        def in_child(job):
            if not os.fork():
                job()
                os._exit(0)
            assert os.wait()[1] == 0

        def shorten_and_spend():
            limiter.update(FixedWindow("5/50s", aligned=True))
            limiter.peek()
            clock.advance(50)
            assert limiter.allow(cost=5)

        clock = ManualClock()
        limiter = Limiter(FixedWindow("5/100s", aligned=True), name="forked", store=sys.argv[1], clock=clock)
        first, second = limiter.hit(), limiter.hit(cost=4)
        in_child(lambda: limiter.settle(first, 0))
        assert limiter.peek().remaining == 1
        in_child(shorten_and_spend)
        clock.advance(50)
        limiter.settle(second, 0)
        assert not limiter.allow()
    """
    run_python(code, redis_url)


def test_a_refund_is_dropped_if_anothers_update_returned_the_hit(process, clock):
    one, other = (process(FixedWindow("5/100s", aligned=True)) for _ in range(2))
    first = one.hit("key", 4)
    other.allow("key")
    other.update(FixedWindow("5/50s", aligned=True))
    play(other, clock, (1, 1, False), (50, 5, True))
    one.settle(first, 0)
    assert not other.allow("key")


@each_kind("leaky")
def test_a_refund_survives_other_processes_with_the_same_numbers(process, kind):
    one, other = process(kind("10/hour")), process(kind("10/hour"))
    first = one.hit(cost=6)
    other.allow()
    one.settle(first, 0)
    assert other.peek().remaining == 9


def test_updates_apply_on_the_servers_clock(redis_store):
    limiter = Limiter("10/day", TokenBucket("10/day"), name="a", store=redis_store())
    first = limiter.hit(cost=4)
    limiter.allow(cost=6)
    limiter.update("10/hour", TokenBucket("10/hour"))
    assert 3590 < limiter.peek(cost=(1, 0)).retry_after < 3600.1
    assert 350 < limiter.peek(cost=(0, 1)).retry_after < 360.1
    limiter.settle(first, 1)
    assert limiter.peek().remaining == 3
