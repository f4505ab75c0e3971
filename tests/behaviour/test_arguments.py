"""Keys, costs and batches, good and bad."""

import array
import ctypes
import enum

import numpy as np
import pytest

from fastlimit import TokenBucket
from tests.helpers import each_kind


class Named(enum.StrEnum):
    ALICE = "alice"


@pytest.mark.parametrize(
    "spellings",
    [
        *((n, str(n), str(n).encode()) for n in (0, 42, -7, 2**63 - 1, -(2**63), 2**63, 2**64 - 1, 2**64, -(10**40))),
        (42, np.int8(42), np.uint64(42), np.array(42)),
        (2**64 - 1, np.uint64(2**64 - 1)),
        ("żółć 🙂", "żółć 🙂".encode()),
        ("\ud800", b"\xed\xa0\x80"),
        ("alice", Named.ALICE, np.str_("alice"), np.bytes_(b"alice")),
        ("x" * 100_000, b"x" * 100_000),
    ],
    ids=lambda spellings: ascii(spellings[0])[:24],
)
def test_spellings_of_one_key(make, spellings):
    limiter = make(f"{2 * len(spellings)}/minute")
    assert all(map(limiter.allow, spellings))
    assert all(limiter.allow_many(spellings))
    assert not any(map(limiter.allow, spellings))


def test_the_default_key_is_empty(make):
    limiter = make("1/minute")
    assert limiter.allow()
    assert not limiter.allow(key=b"")


def test_keys_that_differ_at_all_are_apart(make):
    keys = [
        0,
        "00",
        "-0",
        "-",
        "+1",
        1,
        -1,
        "01",
        "1 ",
        "1.0",
        "\0",
        "\0\0",
        "é",
        b"\xe9",
        "ab",
        "扡",
        2**64,
        2**64 + 1,
    ]
    keys += ["k" * size for size in range(40)] + ["k" * at + "j" + "k" * (16 - at) for at in range(17)]
    limiter = make("1/minute")
    assert all(map(limiter.allow, keys))


@pytest.mark.parametrize("verb", ["allow", "hit", "peek"])
@pytest.mark.parametrize(
    ("key", "cost", "error", "cause"),
    [
        (None, 1, TypeError, "not NoneType"),
        (1.0, 1, TypeError, "not float"),
        (("a", None), 1, TypeError, "not NoneType"),
        ({"user": 1}, 1, TypeError, "policies have per="),
        (bytearray(b"a"), 1, TypeError, "not bytearray"),
        (np.array([1, 2]), 1, TypeError, "integer"),
        ("a", -1, ValueError, "negative"),
        ("a", -(10**30), ValueError, "negative"),
        ("a", (1, -1), ValueError, "negative"),
        ("a", (1,), ValueError, "2 policies, got 1"),
        ("a", 1.0, TypeError, "not float"),
        ("a", (1, 1.0), TypeError, "not float"),
        ("a", [1, 1], TypeError, "not list"),
        ("a", None, TypeError, "not NoneType"),
    ],
)
def test_a_bad_argument_consumes_nothing(make, verb, key, cost, error, cause):
    limiter = make("5/minute", TokenBucket("5/minute", per_key=False))
    with pytest.raises(error, match=cause):
        getattr(limiter, verb)(key, cost)
    assert limiter.peek("a").remaining == 5


@each_kind()
def test_a_batch_is_allow_on_each_in_order(make, kind):
    random = np.random.default_rng(1)
    keys, costs = random.integers(-40, 40, 600), random.integers(0, 5, 600)
    single = make(kind("9/minute"))
    expected = list(map(single.allow, keys, costs))
    assert list(make(kind("9/minute")).allow_many(keys, costs)) == expected
    assert list(make(kind("9/minute")).allow_many(list(map(str, keys)), costs.tolist())) == expected


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", ">i2", ">u4", ">i8"])
def test_a_batch_reads_any_integer_array(make, dtype):
    bounds = np.iinfo(np.dtype(dtype))
    numbers = [bounds.min, bounds.max, 1, bounds.max - 1]
    unaligned = np.zeros(4, [("pad", "u1"), ("key", dtype)])["key"]
    unaligned[:] = numbers
    limiter = make("3/minute")
    for keys in (np.array(numbers, dtype), np.repeat(np.array(numbers, dtype), 2)[::-2], unaligned):
        assert all(limiter.allow_many(keys))
    assert not any(map(limiter.allow, numbers))


@pytest.mark.parametrize(
    "keys",
    [
        (1, 2, 1),
        [b"1", "2", 1],
        array.array("h", [1, 2, 1]),
        (ctypes.c_int32 * 3)(1, 2, 1),
        memoryview(b"\1\2\1"),
        np.array(["1", "2", "1"]),
        np.array([1, "2", 1], object),
    ],
    ids=lambda keys: type(keys).__name__,
)
def test_a_batch_answers_with_a_mask(make, keys):
    mask = make("1/minute").allow_many(keys)
    assert mask.format == "?"
    assert np.arange(3)[np.asarray(mask)].tolist() == [0, 1]


def test_an_empty_batch(make):
    assert make("1/minute").allow_many([], []).tolist() == []


def test_batch_costs_are_one_for_all_or_one_per_key(make):
    limiter = make("4/minute", "100/minute")
    assert list(limiter.allow_many(["a", "a"], np.int32(3))) == [True, False]
    assert list(limiter.allow_many(["b", "b"], (1, 4))) == [True, False]
    assert list(limiter.allow_many(["c", "c"], [(1, 99), (1, 2)])) == [True, False]
    assert list(limiter.allow_many(["d", "d"], np.array([2**64 - 1, 4], "u8"))) == [False, True]


@pytest.mark.parametrize(
    ("keys", "costs", "error", "cause"),
    [
        ("abc", 1, TypeError, "not str"),
        (b"abc", 1, TypeError, "not bytes"),
        ({"a"}, 1, TypeError, "not set"),
        (iter("abc"), 1, TypeError, "sequence"),
        (None, 1, TypeError, "not NoneType"),
        (["a"] * 10_000 + [None], 1, TypeError, "not NoneType"),
        (np.ones(2), 1, TypeError, "not float64"),
        (np.ones((2, 2), int), 1, TypeError, "one dimension"),
        (np.int64(1), 1, TypeError, "one dimension"),
        (["a", "b"], [1], ValueError, "2 keys, got 1"),
        (["a", "b"], [1, -1], ValueError, "negative"),
        (["a", "b"], np.array([1, -1]), ValueError, "negative"),
        (["a", "b"], np.ones(2), TypeError, "not float64"),
        (["a", "b"], 1.0, TypeError, "not float"),
        (["a", "b"], "11", TypeError, "not str"),
    ],
)
def test_a_bad_batch_consumes_nothing(make, keys, costs, error, cause):
    limiter = make(TokenBucket("5/minute", per_key=False))
    with pytest.raises(error, match=cause):
        limiter.allow_many(keys, costs)
    assert limiter.peek().remaining == 5


def test_a_list_that_changes_under_a_batch(make):
    class Vandal:
        def __index__(self):
            keys.clear()
            return 1

    keys = [Vandal(), *map(str, range(3))]
    assert list(make("1/minute").allow_many(keys)) == [True, True, False, True]


@pytest.mark.parametrize(
    "huge", [range(10**12), range(10**30), np.broadcast_to(1, 10**12)], ids=["range", "wider", "array"]
)
def test_a_batch_past_the_limit_is_refused_at_once(make, huge):
    with pytest.raises(ValueError, match=r"at most .* keys"):
        make("1/s").allow_many(huge)
    with pytest.raises(ValueError, match=r"at most .* costs"):
        make("1/s").allow_many([1], huge)


def test_a_sequence_that_never_ends_is_read_to_its_length(make):
    endless = type("Endless", (), {"__len__": lambda self: 2, "__getitem__": lambda self, index: "key"})
    assert list(make("1/s").allow_many(endless())) == [True, False]


def test_every_byte_and_the_length_of_a_key_count(make_table):
    limiter = make_table("1/hour")
    keys = [bytes(length) for length in range(300)]
    keys += [bytes(at) + b"\x80" + bytes(length - at - 1) for length in range(300) for at in range(length)]
    assert all(limiter.allow_many(keys))
    assert not any(limiter.allow(key.decode("latin-1") if key.isascii() else key) for key in keys)
