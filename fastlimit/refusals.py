"""A backend that repeats another's refusals for a moment, so that a flood on one key does not reach the server.

It only ever refuses, so it cannot admit too much.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from fastlimit._checks import SECOND
from fastlimit._core import FOREVER, HIT, Batch, Decision, Terms, make_decision
from fastlimit.backend import Backend, CallKeys, Costs, Name
from fastlimit.clock import reader
from fastlimit.policies import Policy

_STRIKES = 3
_SPAN_NS = SECOND // 10  # The strikes must fall within this, and a refusal is repeated for at most this.
_MAX_KEYS = 4096
_MAX_COSTS = 4  # for each key
_LONGEST_KEY = 1024  # bytes


class _Streak:
    """The recent refusals of one call. Whoever forgets it only drops it, so a reply that is on its way is lost too."""

    __slots__ = ("numbers", "refusal", "strikes")

    def __init__(self, numbers: object) -> None:
        self.numbers = numbers
        self.strikes: tuple[int, ...] = ()  # when the last ones came
        # Until when it is repeated, its policy, limit and remaining, and when its wait and its reset end.
        self.refusal: tuple[int, Any, int, int, int, int] = 0, None, 0, 0, 0, 0


class _Streaks:
    """Limiters of one name share these, so that a reset or refund through any of them takes effect at once."""

    __slots__ = ("__weakref__", "by_key")

    def __init__(self) -> None:
        self.by_key: dict[CallKeys, dict[Costs, _Streak]] = {}

    def forget(self, key: CallKeys | None, *, has_global: bool) -> None:
        self.by_key.clear() if key is None or has_global else self.by_key.pop(key, None)


_by_name: "WeakValueDictionary[str, _Streaks]" = WeakValueDictionary()


class RefusalsBackend(Backend):
    """Only hits are answered here. A peek does not consume, and a waiter has a deadline in `block_ns`."""

    def __init__(self, inner: Backend, name: str) -> None:
        super().__init__(inner.policies, inner.clock)
        self.inner, self.spans_processes, self.now = inner, inner.spans_processes, reader(inner.clock)
        self.shared = _by_name.setdefault(name, _Streaks())
        self.streaks, self.numbers = self.shared.by_key, object()  # `numbers` stands for this limiter's, as they are
        # Not a method, so that an inner backend can keep it without keeping this one alive.
        self.forget = partial(self.shared.forget, has_global=not all(policy.per_key for policy in inner.policies))

    @property
    def policies(self) -> tuple[Policy, ...]:
        return self.inner.policies

    def allow(self, key: CallKeys, costs: Costs) -> bool:
        if (known := self.streaks.get(key)) and (streak := known.get(costs)) and streak.numbers is self.numbers:
            # Only a whole decision says for how long a refusal holds.
            return self.now() >= streak.refusal[0] and self.decide(key, costs, HIT).allowed
        if allowed := self.inner.allow(key, costs):
            self.streaks.pop(key, None)
        else:
            self._streak(key, costs).strikes = (self.now(),)
        return allowed

    def try_decide(self, key: CallKeys, costs: Costs, terms: Terms) -> Decision | None:
        if (known := self.streaks.get(key)) and (streak := known.get(costs)) and streak.numbers is self.numbers:
            until, policy, limit, remaining, fits_at, reset_at = streak.refusal
            if (now := self.now()) < until and terms.consume and terms.max_delay_ns == FOREVER:
                wait = fits_at - now if fits_at else FOREVER
                return make_decision(policy, limit, remaining, wait, reset_at - now if reset_at > now else 0, 0)
        return None

    def decide(self, key: CallKeys, costs: Costs, terms: Terms) -> Decision:
        if terms.block_ns == FOREVER and (refusal := self.try_decide(key, costs, terms)) is not None:
            return refusal
        known, numbers, asked_at = self.streaks.get(key), self.numbers, self.now()
        decision = self.inner.decide(key, costs, terms)
        if terms.consume:
            self._note(
                key, costs, decision, known, numbers, asked_at, is_hit=terms.block_ns == terms.max_delay_ns == FOREVER
            )
        return decision

    async def decide_async(self, key: CallKeys, costs: Costs, terms: Terms) -> Decision:
        known, numbers, asked_at = self.streaks.get(key), self.numbers, self.now()
        if known and terms.block_ns == FOREVER:
            refusal = self.try_decide(key, costs, terms)
            if refusal is not None:
                return refusal
        try:
            decision = await self.inner.decide_async(key, costs, terms)
        except BaseException:  # A hit that is cancelled is refunded.
            self.forget(key)
            raise
        if terms.consume and (known or not decision):
            self._note(
                key, costs, decision, known, numbers, asked_at, is_hit=terms.block_ns == terms.max_delay_ns == FOREVER
            )
        return decision

    def allow_many(self, batch: Batch) -> None:
        self.inner.allow_many(batch)

    async def allow_many_async(self, batch: Batch) -> None:
        await self.inner.allow_many_async(batch)

    def settle(self, decision: Decision, costs: Costs) -> None:
        with self._forgetting(decision._keys):
            self.inner.settle(decision, costs)

    async def settle_async(self, decision: Decision, costs: Costs) -> None:
        with self._forgetting(decision._keys):
            await self.inner.settle_async(decision, costs)

    def reset(self, name: Name, key: bytes) -> None:
        with self._forgetting((key,)):
            self.inner.reset(name, key)

    async def reset_async(self, name: Name, key: bytes) -> None:
        with self._forgetting((key,)):
            await self.inner.reset_async(name, key)

    def clear(self) -> None:
        with self._forgetting(None):
            self.inner.clear()

    async def clear_async(self) -> None:
        with self._forgetting(None):
            await self.inner.clear_async()

    def update(self, policies: tuple[Policy, ...]) -> None:
        self.inner.update(policies)
        self.numbers = object()

    def stats(self) -> tuple[int, int, int]:
        return self.inner.stats()

    @contextmanager
    def _forgetting(self, key: CallKeys | None) -> Iterator[None]:
        try:
            yield
        finally:
            self.forget(key)

    def _streak(self, key: CallKeys, costs: Costs) -> _Streak:
        """A new one. When there is no room all are dropped, which costs each flood only a few more calls."""
        streak = _Streak(self.numbers)
        if sum(map(len, key)) <= _LONGEST_KEY:
            if len(self.streaks) >= _MAX_KEYS:
                self.streaks.clear()
            known = self.streaks.setdefault(key, {})
            if len(known) >= _MAX_COSTS:
                known.clear()
            known[costs] = streak
        return streak

    def _note(
        self,
        key: CallKeys,
        costs: Costs,
        decision: Decision,
        known: dict[Costs, _Streak] | None,
        numbers: object,
        asked_at: int,
        *,
        is_hit: bool,
    ) -> None:
        """`known` and `numbers` are as they were when the call was made."""
        if decision or decision.reason != "policy":
            self.streaks.pop(key, None)
        elif is_hit:
            now, streak = self.now(), known.get(costs) if known else None
            if not streak or streak.numbers is not numbers:
                self._streak(key, costs).strikes = (now,)
                return
            strikes = streak.strikes = (*streak.strikes, now)[-_STRIKES:]
            goes_on = streak.refusal[0] and asked_at < streak.refusal[0] + _SPAN_NS
            if goes_on or (len(strikes) == _STRIKES and now - strikes[0] <= _SPAN_NS):
                wait = decision._wait_ns
                times = 0 if wait == FOREVER else now + wait, now + decision._reset_ns
                until = min(asked_at + wait, now + _SPAN_NS)
                streak.refusal = until, decision.policy, decision.limit, decision.remaining, *times
