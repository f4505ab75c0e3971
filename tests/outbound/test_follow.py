"""What `follow` makes of a response's headers."""

import http.client
import logging
import random
from contextlib import closing
from types import SimpleNamespace

import httpx2
import pytest

from fastlimit import Concurrency, FixedWindow, LeakyBucket, Limiter, ManualClock, RedisStore, TokenBucket
from fastlimit.http import follow, follow_async
from tests.helpers import each_kind, in_threads
from tests.redis.servers import Server

NOW, DATE = 1_798_883_100, "Sat, 02 Jan 2027 09:45:00 GMT"


def reply(status=200, text=""):
    """`text` is header lines, with | between them."""
    return httpx2.Response(status, headers=[line.split(": ", 1) for line in text.split(" | ") if line])


def left(remaining, reset, limit=""):
    return reply(200, f"X-RateLimit-Remaining: {remaining} | X-RateLimit-Reset: {reset} | X-RateLimit-Limit: {limit}")


def openai(**quotas):
    parts = ("limit", "remaining", "reset")
    lines = (f"x-ratelimit-{part}-{unit}: {n}" for unit in quotas for part, n in zip(parts, quotas[unit], strict=True))
    return reply(200, " | ".join(lines))


def pause_after(response, now=NOW):
    limiter = Limiter("1000/s", clock=ManualClock(now))
    follow(limiter, "api", response)
    return limiter.peek("api").retry_after


def remaining(limiter):
    return [policy.remaining for policy in limiter.usage("api")]


@pytest.mark.parametrize(
    ("status", "text", "seconds"),
    [
        *[(status, "Retry-After: 30", 30) for status in (403, 429, 500, 503, 529)],
        *[(status, "Retry-After: 30", 0) for status in (200, 302, 404)],
        *[(429, f"Retry-After: {wait}", 30) for wait in ("30.0", "30s", "30000ms", "0m30s", " 30 ", "20, 30")],
        *[(429, f"Retry-After: {wait}", 30) for wait in (NOW + 30, (NOW + 30) * 1000, "2027-01-02T10:45:30+01:00")],
        (429, "Retry-After: Sat, 02 Jan 2027 09:46:00 GMT", 60),
        (429, "Retry-After: Saturday, 02-Jan-27 09:46:00 GMT", 60),
        (429, "Retry-After: Sat Jan  2 09:46:00 2027", 60),
        (429, "Retry-After: Sat, 02 Jan 2027 09:46:00 GMT | Retry-After: Sat, 02 Jan 2027 09:47:00 GMT", 120),
        (429, "Retry-After: soon | Retry-After: 30", 30),
        (429, "retry-after-ms: 250 | Retry-After: 1", 0.25),
        (429, "x-ms-retry-after-ms: 1500", 1.5),
        (429, "retry-after-ms: soon | Retry-After: 1", 1),
        (429, "Retry-After: 5 | X-RateLimit-Remaining: 0 | X-RateLimit-Reset: 60", 5),
        (429, "X-RateLimit-Reset: 30", 30),
        (429, "x-ratelimit-reset-requests: 1m30s", 90),
        (403, f"x-ratelimit-remaining: 0 | x-ratelimit-reset: {NOW + 90}", 90),
        (403, f"x-ratelimit-remaining: 4000 | x-ratelimit-reset: {NOW + 90}", 0),
        (200, "X-RateLimit-Reset: 30", 0),
        (429, "", 0),
        (429, "Retry-After: Sat, 02 Jan 2027 09:44:00 GMT", 0),
        (429, f"Retry-After: {'9' * 5000}", 3600),
        (429, "Retry-After: Fri, 31 Dec 9999 23:59:59 GMT", 3600),
        (503, "Retry-After: 600", 60),
        (503, "X-RateLimit-Remaining: 0 | X-RateLimit-Reset: 600", 60),
        *[(429, f"Retry-After: {junk}", 0) for junk in ("", "-5", "nan", "inf", "soon", f"1 Jan {'9' * 30} 0:0")],
    ],
    ids=lambda value: str(value)[:60],
)
def test_a_refusal_pauses_for_the_wait_that_was_meant(status, text, seconds):
    assert pause_after(reply(status, text)) == seconds


@pytest.mark.parametrize(
    "text",
    [
        *[
            f"X-RateLimit-Remaining: 0 | X-RateLimit-Reset: {at}"
            for at in (41, NOW + 41, f"{NOW + 41}.0", (NOW + 41) * 1000)
        ],
        f"x-rate-limit-remaining: 0 | x-rate-limit-reset: {NOW + 41}",
        "x-ratelimit-remaining: 0.0 | x-ratelimit-reset: 41",
        f"X-RateLimit-Remaining: 0 | X-RateLimit-Reset: {NOW + 50} | X-RateLimit-Reset-After: 41.0",
        f"RateLimit-Remaining: 0 | RateLimit-Reset: {NOW + 41}",
        "RateLimit-Limit: 20, 20;w=60 | RateLimit-Remaining: 0 | RateLimit-Reset: 41",
        "RateLimit: limit=20, remaining=0, reset=41",
        'RateLimit: "api"; r=0; t=41 | RateLimit-Policy: "api";q=20;w=60',
        'RateLimit: "day";a=900;w=5000, "a,b;w=1";a=0;w=41;pk=:YQ==:',
        'RateLimit: day;a=900;w=5000 | RateLimit: API;a=0 | RateLimit-Policy: "api";q=20;w=41',
        "x-ratelimit-limit-tokens: -1 | x-ratelimit-remaining-tokens: 0 | x-ratelimit-reset-tokens: 41",
        "anthropic-ratelimit-input-tokens-remaining: 0 | anthropic-ratelimit-input-tokens-reset: 2027-01-02T09:45:41Z",
    ],
)
def test_a_spent_quota_pauses_until_its_reset_before_any_refusal(text):
    assert pause_after(reply(200, text)) == 41


@pytest.mark.parametrize(
    "text",
    [
        "X-RateLimit-Remaining: 0",
        "X-RateLimit-Remaining: -1 | X-RateLimit-Reset: 41",
        "X-RateLimit-Remaining: 0 | X-RateLimit-Reset: later",
        "X-RateLimit-Remaining: 0 | X-RateLimit-Reset: 41 | Age: 12",
        'RateLimit: "up";r=0;t=41 | RateLimit-Policy: "up";q=5;qu="concurrent-requests"',
        "RateLimit: ;;;,,=",
    ],
)
def test_what_is_malformed_stale_or_about_something_else_is_ignored(text):
    assert pause_after(reply(200, text)) == 0


def test_no_header_raises_or_pauses_for_more_than_an_hour():
    choose = random.Random(1)
    names = ["retry-after", "retry-after-ms", "date", "age", "ratelimit", "ratelimit-policy"]
    for part in ("limit", "remaining", "reset"):
        names += [f"x-ratelimit-{part}", f"x-ratelimit-{part}-tokens", f"anthropic-ratelimit-requests-{part}"] * 2
    words = [
        "0",
        "7",
        "0.5",
        "9" * 400,
        f"0.{'0' * 310}1",
        "s",
        "ms",
        ",",
        ";",
        '"',
        "a=",
        "w=",
        "\u00b2",
        "\0",
        DATE,
        "0001-01-01T00:00+23:59",
    ]
    for _ in range(3000):
        limiter = Limiter("100/s", TokenBucket("9000/s"), FixedWindow("0/s", per_key=False), clock=ManualClock(NOW))
        headers = {
            name: "".join(choose.choices(words, k=choose.choice([1, 1, 2, 5]))) for name in choose.sample(names, 15)
        }
        follow(limiter, "api", SimpleNamespace(status=choose.choice([200, 429]), headers=headers))
        assert limiter.peek("api", 0).retry_after <= 3600


def test_an_instant_is_measured_on_the_servers_clock():
    response = reply(429, f"Date: {DATE} | Retry-After: {NOW + 30}")
    assert pause_after(response, NOW - 500) == pause_after(response, NOW + 500) == 30
    assert pause_after(response, NOW + 0.75) == 29.25  # The clocks agree, and ours is finer.


def test_the_last_few_are_spread_over_the_time_that_is_left():
    assert [pause_after(left(count, 60, limit=100)) for count in (10, 9, 2, 0)] == [0, 6, 20, 60]


def test_the_last_few_may_go_at_once_if_the_limiter_counts_them_until_the_reset(clock):
    limiter = Limiter("100/minute", clock=clock)
    follow(limiter, "api", left(3, 60, limit=100))
    assert sum(limiter.allow("api") for _ in range(10)) == 3


def test_a_bucket_is_not_waited_on_until_it_is_full():
    assert pause_after(openai(requests=(600, 0, "1m0s"))) == 6
    assert pause_after(openai(requests=(600, 60, "54s"))) == 0


@each_kind("leaky")
def test_what_others_spent_is_charged_once_and_never_given_back(make, kind):
    limiter = make(kind("100/minute"))
    for count, expected in [(40, 40), (40, 40), (70, 40), (5000, 40), (30, 30)]:
        follow(limiter, "api", left(count, 60))
        assert remaining(limiter) == [expected]
    assert limiter.peek("other").remaining == 100


def test_replies_that_come_at_once_are_charged_once(make):
    limiter = make("1000/minute")
    in_threads(*[lambda: follow(limiter, "api", left(700, 60))] * 8)
    assert remaining(limiter) == [700]


@each_kind()
def test_a_charge_never_outlasts_the_servers_reset(kind, clock):
    limiter = Limiter(kind("10000/day"), clock=clock)
    follow(limiter, "api", left(3, 10, limit=100))
    assert not limiter.peek("api")
    clock.advance(10)
    assert remaining(limiter) == [10000]


def test_only_the_keys_own_counts_are_charged(clock):
    policies = Concurrency(90, timeout=1), FixedWindow("90/s", per_key=False), LeakyBucket("90/s"), "90/s"
    limiter = Limiter(*policies, clock=clock)
    follow(limiter, "api", left(20, 60))
    assert remaining(limiter) == [90, 90, 90, 20]


@pytest.mark.parametrize(
    ("rates", "expected"),
    [
        (["500/minute", "90000/minute"], [200, 30000]),
        (["90000/minute", "500/minute"], [30000, 200]),
        (["90000/minute"], [30000]),
        (["500/minute"], [200]),
        (["300/second", "500/minute", "90000/minute"], [200, 200, 30000]),
    ],
)
def test_requests_are_told_from_tokens(rates, expected, clock):
    limiter = Limiter(*rates, clock=clock)
    follow(limiter, "api", openai(requests=(500, 200, "59s"), tokens=(90000, 30000, "59s")))
    assert remaining(limiter) == expected


def test_a_count_of_requests_leaves_a_policy_of_tokens_alone(clock):
    limiter = Limiter("500/minute", "90000/minute", clock=clock)
    follow(limiter, "api", left(200, 60))
    assert remaining(limiter) == [200, 90000]


def test_input_and_output_tokens_go_to_the_policies_most_like_them(clock):
    limiter = Limiter(*map(TokenBucket, ["50/minute", "29000/minute", "7800/minute"]), clock=clock)
    quotas = {
        "requests": (50, 40),
        "input-tokens": (30000, 9000),
        "output-tokens": (8000, 5000),
        "tokens": (38000, 14000),
    }
    headers = {}
    for unit, (limit, count) in quotas.items():
        parts = {"limit": limit, "remaining": count, "reset": f"1970-01-01T00:00:{60 - 60 * count // limit:02}Z"}
        headers |= {f"anthropic-ratelimit-{unit}-{part}": str(value) for part, value in parts.items()}
    follow(limiter, "api", httpx2.Response(200, headers=headers))
    assert remaining(limiter) == [40, 9000, 5000]


async def test_follow_async_does_the_same(make):
    limiter = make("100/minute")
    await follow_async(limiter, "api", left(40, 60))
    assert remaining(limiter) == [40]
    await follow_async(limiter, "api", reply(429, "Retry-After: 30"))
    assert limiter.peek("api").retry_after == 30


def test_the_standard_librarys_response_will_do(echo, clock):
    limiter = Limiter("5/s", clock=clock)
    with closing(http.client.HTTPConnection(echo.address.removeprefix("http://"))) as connection:
        connection.request("GET", "/?status=429&Retry-After=20&Retry-After=30")
        follow(limiter, "api", connection.getresponse())
    assert limiter.peek("api").retry_after == 30


def test_an_observer_does_not_hear_of_a_charge(clock):
    heard = []
    limiter = Limiter("100/minute", clock=clock, observer=lambda *hit: heard.append(hit))
    follow(limiter, "api", left(40, 60))
    assert (remaining(limiter), heard) == ([40], [])


def test_misuse_is_named():
    with pytest.raises(TypeError, match="expected a response"):
        follow(Limiter("5/s"), "api", {"Retry-After": "5"})
    with pytest.raises(ValueError, match="exactly one of"):
        follow(Limiter("5/s per user; 50/s per org"), {"user": 1, "org": 2}, reply())


def test_a_failure_to_store_it_is_logged(caplog):
    with Server() as server:
        limiter = Limiter("5/s", name="api", store=RedisStore(server.url))
    with caplog.at_level(logging.WARNING, "fastlimit"):
        follow(limiter, "api", reply(429, "Retry-After: 30"))
    assert "could not store" in caplog.text
