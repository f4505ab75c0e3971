import asyncio
import functools
import inspect

import pytest

from fastlimit import Limiter, RateLimitExceeded


@pytest.fixture
def limiter(clock):
    return Limiter("5/minute", clock=clock)


def test_a_function_keeps_its_signature_and_is_charged_by_its_arguments(limiter):
    def send(user: str, *, size: int = 1) -> str:
        """Sends."""
        return user

    throttled = limiter.throttle(key=lambda user, size: user, cost=lambda user, size: size, timeout=0)(send)
    assert (throttled.__name__, throttled.__doc__) == ("send", "Sends.")
    assert inspect.signature(throttled) == inspect.signature(send)
    assert [throttled("a", size=4), throttled("b", size=4)] == ["a", "b"]
    with pytest.raises(RateLimitExceeded):
        throttled("a", size=2)


class Client:
    async def __call__(self, value):
        return value


async def echo(value):
    return value


@pytest.mark.parametrize("function", [echo, functools.partial(echo), Client(), Client().__call__])
def test_an_async_function_stays_async(limiter, function):
    throttled = limiter.throttle(key="k", cost=2)(function)
    assert inspect.iscoroutinefunction(throttled)
    assert asyncio.run(throttled(7)) == 7
    assert limiter.peek("k").remaining == 3


def test_a_method(limiter):
    class Account:
        @limiter.throttle(key=lambda self: self.name)
        def poll(self):
            return self

        name = "mine"

    account = Account()
    assert account.poll() is account
    assert limiter.peek("mine").remaining == 4


def test_blocks_yield_the_decision_and_pass_errors_on(limiter):
    throttle = limiter.throttle(cost=2, timeout=0)

    async def main():
        async with throttle as decision:
            return decision

    with pytest.raises(KeyError), throttle as first:
        raise KeyError
    assert (first.remaining, asyncio.run(main()).remaining) == (3, 1)
    with pytest.raises(RateLimitExceeded):
        asyncio.run(main())


def generator():
    yield


async def async_generator():
    yield


@pytest.mark.parametrize(
    ("options", "target", "error", "cause"),
    [
        ({}, generator, TypeError, "generator"),
        ({}, async_generator, TypeError, "generator"),
        ({}, staticmethod(echo), TypeError, "above the throttle"),
        ({}, Client, TypeError, "decorates a function"),
        ({"key": None}, echo, TypeError, "NoneType"),
        ({"cost": -1}, echo, ValueError, "negative"),
        ({"timeout": -1}, echo, ValueError, "timeout"),
    ],
)
def test_misuse_fails_at_decoration(limiter, options, target, error, cause):
    with pytest.raises(error, match=cause):
        limiter.throttle(**options)(target)


def test_a_decorator_without_parentheses(limiter):
    with pytest.raises(TypeError, match="positional"):
        limiter.throttle(echo)


def test_a_block_takes_no_callables(limiter):
    with pytest.raises(TypeError, match="no arguments"), limiter.throttle(key=str):
        pass
