"""The model that the core is checked against: the same behaviour, written the obvious way. It is slow.

An account is one key's standing under one policy. Times are nanoseconds.
"""

import math
import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from fractions import Fraction
from typing import Any
from weakref import WeakSet

from fastlimit._checks import DAY
from fastlimit._core import FOREVER, Batch, Decision, make_decision
from fastlimit.backend import Backend
from fastlimit.clock import ManualClock, reader
from fastlimit.policies import FixedWindow, LeakyBucket, Policy, SlidingWindow, TokenBucket
from fastlimit.store import Store

__all__ = ["ReferenceStore"]

_EXACT_HITS = 1000  # Past this many, a log merges hits that return in the same thousandth of a period.

_lock = threading.RLock()
if sys.platform != "win32":
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class ReferenceStore(Store):
    """Pure Python, for tests and benchmarks. It is never full."""

    __slots__ = ()

    def _open(self, policies: tuple[Policy, ...], name: str | None, clock: ManualClock | None) -> Backend:
        return _Backend(policies, clock)


class _Bucket:
    """A debt of tokens, paid off at the policy's rate."""

    def __init__(self, policy: Policy, now: int) -> None:
        self.policy, self.now, self.used = policy, now, Fraction(0)
        # The refunds that may have lowered the debt under a later hit, and until when such a hit could still count.
        self.refunded, self.refunds_matter_until = Fraction(0), 0

    @property
    def speed(self) -> Fraction:
        return Fraction(self.policy.rate.count, self.policy.rate.period_ns)

    def advance(self, now: int) -> None:
        self.used = max(self.used - self.speed * (now - self.now), Fraction(0))
        self.now = now
        if self.is_idle():
            self.refunded = Fraction(0)

    def is_idle(self) -> bool:
        return not self.used and self.refunds_matter_until <= self.now

    def time_to_return(self, amount: Fraction | int) -> int:
        return math.ceil(amount / self.speed)

    def reset_after(self) -> int:
        return self.time_to_return(self.used) if self.used else 0

    def charge(self, cost: Fraction | int) -> None:
        longest = min(math.floor(10**18 / self.speed), 250 * 365 * DAY)  # debt saturates
        self.used = min(self.used + cost, longest * self.speed)

    def charge_hit(self, cost: int) -> "_BucketHit":
        self.charge(cost)
        alone = _Bucket(self.policy, self.now)
        alone.charge(cost)
        return _BucketHit(alone, copy(self))

    def refund(self, hit: "_BucketHit", amount: int) -> None:
        """Gives back no more than the least that the key has owed since the hit, or it would create permits."""
        if isinstance(self.policy, TokenBucket):
            refunded_since = self.refunded - hit.after.refunded
            debt_at_hit = max(hit.after.used - refunded_since, Fraction(0)) if refunded_since >= 0 else Fraction(0)
            given = min(Fraction(amount), max(hit.alone.used, debt_at_hit), self.used)
            if given and debt_at_hit < self.used:  # Otherwise no hit is later than this one.
                self.refunded += given
                self.refunds_matter_until = max(self.refunds_matter_until, self.now + self.reset_after())
            self.used -= given

    def update(self, policy: Policy, rounding: Callable[[Fraction], int]) -> None:
        if policy.rate != self.policy.rate:
            self.refunded, self.refunds_matter_until = Fraction(0), 0
        grain = Fraction(1, policy.rate.period_ns)  # the least part of a token that the new rate can refill
        owed, self.used, self.policy = rounding(self.used / grain) * grain, Fraction(0), policy
        if owed:
            self.charge(owed)


@dataclass
class _BucketHit:
    alone: _Bucket  # has taken only this hit
    after: _Bucket  # is the key's own, just after the hit

    def advance(self, now: int) -> None:
        self.alone.advance(now)
        self.after.advance(now)

    def update(self, policy: Policy, rounding: Callable[[Fraction], int]) -> None:
        if policy.rate != self.after.policy.rate:
            self.after = _Bucket(policy, self.after.now)
        self.alone.update(policy, rounding)


@dataclass
class _Tally:
    """Hits that return together: a window, a segment, or a log's hits of one instant."""

    expiry: int
    cost: int


class _Tallies:
    """Windows and logs."""

    def __init__(self, policy: Policy, now: int) -> None:
        self.policy, self.now, self.used = policy, now, 0
        self.tallies: deque[_Tally] = deque()
        self.merged = False  # whether a hit may have moved to a later tally

    def expiry(self) -> int:
        """When a hit made now would return, were it the key's only one."""
        policy, period = self.policy, self.policy.rate.period_ns
        if isinstance(policy, SlidingWindow):
            segment = self.now * policy.segments // period
            return math.ceil(Fraction((segment + policy.segments) * period, policy.segments))
        if isinstance(policy, FixedWindow) and policy.aligned:
            return (self.now // period + 1) * period
        return self.now + period

    def advance(self, now: int) -> None:
        while self.tallies and self.tallies[0].expiry <= now:
            self.used -= self.tallies.popleft().cost
        self.now, self.merged = now, self.merged and bool(self.tallies)

    def is_idle(self) -> bool:
        return not self.tallies

    def time_to_return(self, amount: Fraction | int) -> int:
        for tally in self.tallies:
            amount -= tally.cost
            if amount <= 0:
                break
        return tally.expiry - self.now

    def reset_after(self) -> int:
        stays_open = isinstance(self.policy, FixedWindow) and not self.policy.aligned  # even if refunded to nothing
        return next((tally.expiry - self.now for tally in reversed(self.tallies) if tally.cost or stays_open), 0)

    def add(self, expiry: int, cost: int) -> None:
        if not self.tallies or self.tallies[-1].expiry != expiry:
            self.tallies.append(_Tally(expiry, 0))
        self.tallies[-1].cost += cost
        self.used += cost

    def charge_hit(self, cost: int) -> "_Tallies":
        """Returns an account that holds this hit alone."""
        expiry = self.tallies[0].expiry if self.tallies and isinstance(self.policy, FixedWindow) else self.expiry()
        if len(self.tallies) >= _EXACT_HITS and self.tallies[-1].expiry != expiry:
            period = self.policy.rate.period_ns
            if self.tallies[-1].expiry * _EXACT_HITS // period == expiry * _EXACT_HITS // period:
                self.tallies[-1].expiry, self.merged = expiry, True
        self.add(expiry, cost)
        hit = _Tallies(self.policy, self.now)
        hit.add(expiry, cost)
        return hit

    def refund(self, hit: "_Tallies", amount: int) -> None:
        if not hit.tallies:
            return
        expiry = hit.tallies[0].expiry
        tally = next((tally for tally in self.tallies if tally.expiry >= expiry), None)
        if tally and (tally.expiry == expiry or self.merged):
            self.used -= min(amount, tally.cost)
            tally.cost -= min(amount, tally.cost)
            if not tally.cost and not isinstance(self.policy, FixedWindow):
                self.tallies.remove(tally)

    def update(self, policy: Policy, rounding: Callable[[Fraction], int]) -> None:
        counted, self.tallies, self.used, self.policy = self.tallies, deque(), 0, policy
        for tally in counted:
            self.add(min(tally.expiry, self.expiry()), tally.cost)


_Account = _Bucket | _Tallies


@dataclass(eq=False)
class _Ticket:
    key: bytes
    costs: tuple[int, ...]
    hits: dict[int, Any]  # by policy, what its account's `charge_hit` gave


class _Backend(Backend):
    def __init__(self, policies: tuple[Policy, ...], clock: ManualClock | None) -> None:
        super().__init__(len(policies), clock)
        self._policies, self.now = policies, reader(clock)
        self.accounts: dict[tuple[int, bytes | None], _Account] = {}  # by policy and key; None stands for all keys
        self.tickets: WeakSet[_Ticket] = WeakSet()
        self.sweep_at = 1024  # accounts

    @property
    def policies(self) -> tuple[Policy, ...]:
        return self._policies

    def place(self, index: int, key: bytes) -> tuple[int, bytes | None]:
        return index, key if self.policies[index].per_key else None

    def accounts_of(self, key: bytes, now: int) -> list[_Account]:
        accounts = []
        for index, policy in enumerate(self.policies):
            kind = _Bucket if isinstance(policy, TokenBucket | LeakyBucket) else _Tallies
            account = self.accounts.get(self.place(index, key)) or kind(policy, now)
            account.advance(now)
            accounts.append(account)
        return accounts

    def charge(self, key: bytes, accounts: list[_Account], costs: tuple[int, ...]) -> _Ticket:
        if len(self.accounts) >= self.sweep_at:
            self.sweep(accounts[0].now)
        ticket = _Ticket(key, costs, {})
        for index, (account, cost) in enumerate(zip(accounts, costs, strict=True)):
            if cost and account.policy.limit:
                ticket.hits[index] = account.charge_hit(cost)
                self.accounts[self.place(index, key)] = account
        self.tickets.add(ticket)
        return ticket

    def sweep(self, now: int) -> None:
        for place, account in list(self.accounts.items()):
            account.advance(now)
            if account.is_idle():
                del self.accounts[place]
        self.sweep_at = max(1024, 2 * len(self.accounts))

    def decide(self, key: bytes, costs: tuple[int, ...], consume: bool, max_delay_ns: int, block_ns: int) -> Decision:
        with _lock:
            accounts = self.accounts_of(key, self.now())
            delays = [account.reset_after() if isinstance(account.policy, LeakyBucket) else 0 for account in accounts]
            waits = [
                max(_wait(account, cost), delay if delay > max_delay_ns else 0)
                for account, cost, delay in zip(accounts, costs, delays, strict=True)
            ]
            if any(waits):
                return _describe(accounts[waits.index(max(waits))], max(waits), 0, None)
            ticket = self.charge(key, accounts, costs) if consume else None
            return _describe(min(accounts, key=_remaining), 0, max(delays), ticket)

    def allow_many(self, batch: Batch) -> None:
        for index, (key, costs) in enumerate(batch.requests(0, len(batch.answers))):
            batch.answers[index] = self.allow(key, costs)

    def settle(self, decision: Decision, costs: tuple[int, ...]) -> None:
        ticket: _Ticket = decision._ticket
        differences = [real - charged for real, charged in zip(costs, ticket.costs, strict=True)]
        with _lock:
            now = self.now()
            accounts = self.accounts_of(ticket.key, now)
            self.charge(ticket.key, accounts, tuple(max(difference, 0) for difference in differences))
            for index, hit in ticket.hits.items():
                hit.advance(now)
                accounts[index].refund(hit, max(-differences[index], 0))

    def reset(self, key: bytes) -> None:
        with _lock:
            for index in range(len(self.policies)):
                self.accounts.pop((index, key), None)

    def clear(self) -> None:
        with _lock:
            self.accounts.clear()

    def update(self, policies: tuple[Policy, ...]) -> None:
        with _lock:
            now, self._policies = self.now(), policies
            # Rounding goes against the key: it owes more, and can be refunded less.
            for (index, _), account in self.accounts.items():
                account.advance(now)
                account.update(policies[index], math.ceil)
            for ticket in self.tickets:
                for index, hit in ticket.hits.items():
                    hit.advance(now)
                    hit.update(policies[index], math.floor)

    def stats(self) -> tuple[int, int, int]:
        with _lock:
            keys = {key for _, key in self.accounts if key is not None}
            return len(keys), sys.getsizeof(self.accounts) + sum(map(sys.getsizeof, self.accounts.values())), 0


def _wait(account: _Account, cost: int) -> int:
    if cost > account.policy.limit:
        return FOREVER
    lacking = account.used + cost - account.policy.limit
    return account.time_to_return(lacking) if cost and lacking > 0 else 0


def _remaining(account: _Account) -> int:
    return max(math.floor(account.policy.limit - account.used), 0)


def _describe(account: _Account, wait: int, delay: int, ticket: _Ticket | None) -> Decision:
    policy = account.policy
    return make_decision(policy, policy.limit, _remaining(account), wait, account.reset_after(), delay, ticket)
