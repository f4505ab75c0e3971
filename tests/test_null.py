"""`null://` admits everything and stores nothing."""

import asyncio
import pickle

import numpy as np
import pytest

from fastlimit import Concurrency, LeakyBucket, Limiter, ManualClock, SlidingLog
from tests.helpers import each_kind


def off(*policies, **options):
    return Limiter(*policies, store="null://", **options)


@each_kind()
@pytest.mark.parametrize("count", [0, 2])
def test_every_verb_admits_any_cost(kind, count):
    limiter = off(kind(f"{count}/day"))
    limiter.pause("a", seconds=900)
    for cost in (1, 1, 1, 0, 10**15):
        assert limiter.allow("a", cost) is True
        with limiter.throttle(key="a", cost=cost, timeout=0) as entered:
            decisions = [entered, limiter.hit("a", cost), limiter.peek("a", cost), limiter.acquire("a", cost)]
        for each in [*decisions, *limiter.usage("a")]:
            assert (each.allowed, each.limit, each.remaining, each.reason) == (True, count, count, "policy")
            assert (each.retry_after, each.reset_after, each.delay) == (0, 0, 0)
    limiter.settle(limiter.hit("a"), 99)
    assert limiter.allow("a")
    limiter.reset("a")
    limiter.clear()
    assert limiter.stats() == (0, 0, 0)


def test_the_async_verbs():
    async def main():
        aio = off(LeakyBucket("1/day")).aio
        await aio.pause("a", seconds=900)
        await aio.settle(await aio.hit("a", 5), 9)
        answers = [await verb("a", 5) for verb in (aio.allow, aio.hit, aio.peek, aio.acquire)]
        answers += [*await aio.allow_many(["a"] * 3), *await aio.usage("a")]
        await aio.reset("a")
        await aio.clear()
        return [bool(answer) for answer in answers]

    assert asyncio.run(main()) == [True] * 8


def test_places_never_run_out():
    limiter = off(Concurrency(1, timeout=60))
    with limiter.throttle(timeout=0), limiter.throttle(timeout=0):
        held = [limiter.hit() for _ in range(3)]
    assert all(held)
    limiter.release(held[0])
    asyncio.run(limiter.aio.release(held[1]))
    with pytest.raises(TypeError, match="Decision"):
        limiter.allow()


def test_batches():
    clock = ManualClock()
    limiter = off("1/day", clock=clock)
    assert list(limiter.allow_many([])) == []
    assert list(limiter.allow_many(["a"] * 3, [1, 5, 0])) == [True] * 3
    assert np.asarray(limiter.allow_many(np.zeros(50_000, int))).sum() == 50_000
    assert list(limiter.allow_many(["a", "a"], at=[5, 7])) == [True, True]
    assert clock.now_ns == 7


def test_a_decision_describes_the_tightest_policy_in_force():
    limiter = off("9/second; 5/day")
    view = limiter.using("1/second; 0/day")
    limiter.update("3/second; 5/day")
    assert (limiter.hit().policy, view.hit().policy) == (SlidingLog("3/second"), SlidingLog("0/day"))
    assert [each.remaining for each in limiter.usage()] == [3, 5]
    limiter.settle(view.hit(), 0)


@pytest.mark.parametrize("name", [None, "api"])
def test_it_can_be_pickled(name):
    copy = pickle.loads(pickle.dumps(off("5/day", name=name).using("1/day")))
    assert (copy.name, copy.policies, copy.allow("a", 9)) == (name, (SlidingLog("1/day"),), True)


def test_the_observer_hears_each_hit():
    heard = []
    limiter = off("1/day", observer=lambda _, key, decision: heard.append((key, decision.allowed)))
    limiter.allow("a"), limiter.allow_many(["a", "b"])
    assert heard == [("a", True), ("a", True), ("b", True)]


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda limiter: limiter.allow(None), TypeError),
        (lambda limiter: limiter.allow("a", -1), ValueError),
        (lambda limiter: limiter.hit("a", 1.5), TypeError),
        (lambda limiter: limiter.allow_many(["a", None]), TypeError),
        (lambda limiter: limiter.acquire("a", timeout=-1), ValueError),
        (lambda limiter: limiter.pause("a", seconds="1"), TypeError),
        (lambda limiter: limiter.using("1/second"), ValueError),
        (lambda limiter: limiter.settle(off("1/day").hit(), 0), ValueError),
        (lambda limiter: off("1/day per user; 2/day per org").allow({"user": 1}), ValueError),
    ],
)
def test_arguments_are_still_checked(call, error):
    with pytest.raises(error):
        call(off("1/day"))


def test_an_inbound_adapter():
    flask = pytest.importorskip("flask")
    from fastlimit.flask import rate_limit

    app = flask.Flask(__name__)
    app.get("/")(rate_limit(lambda request: off("1/day", Concurrency(1, timeout=60)), cost=5)(lambda: "ok"))
    responses = [app.test_client().get("/", buffered=True) for _ in range(30)]
    assert {(each.status_code, each.headers["X-RateLimit-Remaining"]) for each in responses} == {(200, "1")}


def test_an_outbound_adapter_is_not_held_back():
    httpx = pytest.importorskip("httpx")
    from fastlimit.httpx import RateLimitTransport

    headers = {"Retry-After": "900", "X-RateLimit-Remaining": "0", "X-RateLimit-Reset": "900"}
    upstream = httpx.MockTransport(lambda request: httpx.Response(429, headers=headers))
    transport = RateLimitTransport(off("1/day"), transport=upstream, follow=True, timeout=0)
    with httpx.Client(transport=transport) as client:
        assert [client.get("http://localhost/").status_code for _ in range(5)] == [429] * 5
