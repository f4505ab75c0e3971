"""A key for each policy, and the kinds of key."""

import asyncio
import ipaddress
import uuid
from collections import defaultdict
from types import MappingProxyType

import numpy as np
import pytest

from fastlimit import FixedWindow, LeakyBucket, SlidingLog, SlidingWindow, TokenBucket

KINDS = [TokenBucket, LeakyBucket, FixedWindow, SlidingWindow, SlidingLog]


@pytest.mark.parametrize("kind", KINDS)
def test_a_users_refusals_do_not_drain_the_organisation(make, kind):
    api = make(kind("2/hour", per="user"), kind("5/hour", per="org"))
    assert sum(api.allow({"user": 1, "org": "acme"}) for _ in range(20)) == 2
    assert sum(api.allow({"user": user, "org": "acme"}) for user in range(2, 20)) == 3
    assert [each.remaining for each in api.usage({"user": 19, "org": "acme"})] == [2, 0]
    assert api.hit({"user": 19, "org": "acme"}).policy.per == "org"
    assert api.hit({"user": 1, "org": "other"}).policy.per == "user"
    assert api.allow({"user": 19, "org": "other"})


def test_a_refusal_stores_nothing(make_table):
    api = make_table("1/hour per user; 1/hour per org")
    for user in range(100):
        api.allow({"user": user, "org": "acme"})
    assert api.stats().keys == 2


def test_equal_keys_of_different_names_count_apart(make):
    api = make("1/hour per a; 1/hour per b")
    assert api.allow({"a": 1, "b": 2})
    assert api.allow({"a": 2, "b": 1})
    assert api.allow({"a": 3, "b": 3})
    assert not api.allow({"a": 3, "b": 4})


def test_names_mix_with_a_global_budget(make):
    api = make("1/hour per user; 2/minute per user; 9/hour per org", SlidingLog("3/hour", per_key=False))
    assert [api.allow({"user": user, "org": user}) for user in (1, 1, 2, 3, 4)] == [True, False, True, True, False]


def test_a_mapping_needs_every_name_and_may_have_others(make):
    api = make("1/hour per user; 1/hour per org")
    for bad in ({"user": 1}, defaultdict(str, user=1), "ann", ("ann", "acme")):
        for verb in (api.allow, api.hit, api.peek, api.acquire, api.usage, lambda key: api.allow_many([key])):
            with pytest.raises(ValueError, match="'org'"):
                verb(bad)
    with pytest.raises(TypeError, match="NoneType"):
        api.allow({"user": 1, "org": None})
    assert api.allow(MappingProxyType({"org": "acme", "user": 1, "plan": object()}))


def test_one_name_takes_a_plain_key_too(make):
    api = make("2/hour per ip")
    assert [api.allow(key) for key in ("a", {"ip": "a"}, "a", ("a", "b"))] == [True, True, False, True]
    assert api.allow_many(np.array([1, 1, 1])).tolist() == [True, True, False]
    api.reset("a")
    assert api.peek({"ip": "a"}).remaining == 2


def test_reset_and_pause_take_exactly_one_name(make):
    api, key = make("1/hour per user; 1/hour per org"), {"user": 1, "org": 1}
    api.allow(key)
    for bad in (key, {}, {"team": 1}, 1):
        with pytest.raises(ValueError, match="exactly one"):
            api.reset(bad)
        with pytest.raises(ValueError, match="exactly one"):
            api.pause(bad, seconds=1)
    api.reset({"user": 1})
    assert [each.remaining for each in api.usage(key)] == [1, 0]


def test_a_hit_keeps_the_keys_that_it_was_made_with(make):
    api, key = make("5/hour per user; 5/hour per org"), {"user": np.array(1), "org": "acme"}
    hit = api.hit(key, 4)
    key["user"][()], key["org"] = 2, "other"
    api.settle(hit, (1, 2))
    assert [each.remaining for each in api.usage({"user": 1, "org": "acme"})] == [4, 3]


def test_batches_and_async_verbs(make):
    api = make("2/hour per user; 3/hour per org")
    keys = [{"user": user, "org": "acme"} for user in (1, 1, 1, 2, 2)]
    with pytest.raises(ValueError, match="'org'"):
        api.allow_many([*keys, {"user": 1}])
    with pytest.raises(ValueError, match="mapping"):
        api.allow_many(np.arange(3))
    assert api.allow_many(keys).tolist() == [True, True, False, True, False]

    async def main():
        await api.aio.reset({"org": "acme"})
        assert (await api.aio.allow_many(keys)).tolist() == [False, False, False, True, False]
        assert await api.aio.acquire({"user": 3, "org": "acme"})
        assert [each.remaining for each in await api.aio.usage(keys[0])] == [0, 1]

    asyncio.run(main())


def test_uuids_and_addresses_are_their_text(make):
    limiter = make("1/hour")
    for key in (uuid.UUID(int=7), ipaddress.ip_address("10.0.0.1"), ipaddress.ip_address("2001:db8::1")):
        assert limiter.allow(key)
        assert not limiter.allow(str(key))


def test_different_tuples_are_different_keys(make):
    limiter = make("1/hour")
    keys = [
        ("a:b", "c"),
        ("a", "b:c"),
        ("a", "b", "c"),
        (("a", "b"), "c"),
        ("a", ("b", "c")),
        ("a",),
        "a",
        (),
        ("",),
        "",
    ]
    assert all(limiter.allow_many(keys))
    assert not any(map(limiter.allow, keys))
    assert limiter.allow((1, "x"))
    assert not limiter.allow(("1", b"x"))


def test_a_tuple_that_doubles_at_each_level_is_refused_quickly(make):
    key = ("a",)
    for _ in range(100):
        key = key, key
    with pytest.raises(ValueError, match="256 items"):
        make("1/hour").allow(key)
