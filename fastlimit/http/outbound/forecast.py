"""What the server has left now, from what it last reported and all that has been sent since.

A reply is out of date on arrival, since other requests are in flight, here and in other processes. So each request
takes a number from a counter in the limiter's store. If the reply to number 40 says that 7 remain, numbers up to 47
may go, whoever sends them and in whatever order the replies come.
"""

import logging
import threading
from collections import deque
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple
from weakref import WeakKeyDictionary

from fastlimit._core import Decision
from fastlimit.backend import Backend
from fastlimit.errors import StoreError
from fastlimit.http.outbound.headers import Quota
from fastlimit.http.outbound.verbs import Verbs
from fastlimit.limiter import Limiter
from fastlimit.policies import FixedWindow
from fastlimit.rates import MAX_COUNT, Rate

_log = logging.getLogger("fastlimit")

REQUESTS = -1  # the unit of a count of requests; that of a count of tokens is its policy's index
KEYS_REMEMBERED = 10_000

_COUNTER_PERIOD = 3600
_REPLIES_HEEDED = 8  # Requests overtake each other, so any one reply can promise a little too much.
_OVERTAKING = 2.0  # seconds by which a request may reach the server after later ones, as when its process stalls
_LONGEST_GUESS = 10.0  # seconds; see `_Reading.wait`


class Ticket(NamedTuple):
    """A request's place in the count of one unit."""

    decision: Decision
    cost: int
    time: float

    @property
    def number(self) -> int:
        return MAX_COUNT - self.decision.remaining

    def sent_since(self, earlier: "Ticket") -> int:
        """Not counting this request or the earlier one. The counter may have started again between them."""
        restarted = self.decision.reset_after + (self.time - earlier.time) - earlier.decision.reset_after
        return self.number - self.cost - (0 if restarted > _COUNTER_PERIOD / 2 else earlier.number)


Tickets = dict[int, Ticket]  # by unit


@dataclass(slots=True)
class _Reading:
    unit: int
    quota: Quota
    ticket: Ticket
    heard: float
    expires: float = field(init=False)
    spilled: float = field(init=False)  # the part of a bucket's refill that we cannot have

    def __post_init__(self) -> None:
        self.expires = self.heard + self.quota.reset
        # The server counted at some time during the request, and other users have drawn on the bucket since.
        self.spilled = min(self.quota.refill * (self.heard - self.ticket.time), self.quota.limit or 0) / 2

    def is_replaced_by(self, other: "_Reading", now: float) -> bool:
        """An old reading of a bucket would hide what the server has refunded of the estimates since."""
        is_old = self.quota.refill and self.heard + _OVERTAKING < now
        return bool(is_old) and other.unit == self.unit and other.ticket.time > self.ticket.time

    def wait(self, ticket: Ticket) -> float | None:
        """None if the request fits. Otherwise the seconds until it might, which are 0 once the reading has expired."""
        quota, now = self.quota, ticket.time
        left = quota.remaining - ticket.sent_since(self.ticket)
        if quota.refill and quota.limit:
            left += quota.refill * (now - self.ticket.time) - self.spilled
            self.spilled += max(left - quota.limit, 0)
            # A bucket loses nothing by being kept above empty, and then has room for jitter and for other users.
            short = ticket.cost + quota.low_mark - min(max(left, 0), quota.limit)
            return None if short <= 1e-6 else max(min(short / quota.refill, self.expires - now), 0)
        if ticket.cost <= left:
            return None
        if quota.remaining >= quota.low_mark:
            # The server may not have counted all that was sent. If it has, the replies on their way will say so.
            self.expires = min(self.expires, now + _LONGEST_GUESS)
        return max(self.expires - now, 0)


class Forecast:
    """Of one key's quotas."""

    def __init__(self) -> None:
        self.units: frozenset[int] | None = None  # that the server reports on; None until it has replied
        self.paused_until = 0.0
        self._replies: deque[list[_Reading]] = deque(maxlen=_REPLIES_HEEDED)
        self._lock = threading.Lock()

    def wait(self, tickets: Tickets, now: float) -> float | None:
        """None if the request fits. 0 means that only a new reply can tell, so one request should go and ask."""
        with self._lock:
            readings = [reading for reply in self._replies for reading in reply if reading.unit in tickets]
            waits = [
                reading.wait(tickets[reading.unit])
                for reading in readings
                if not any(reading.is_replaced_by(other, now) for other in readings)
            ]
        return max((wait for wait in waits if wait is not None), default=None)

    def learn(self, quotas: list[tuple[int, Quota]], tickets: Tickets, sent: float, now: float) -> None:
        """From the reply to a request. Each quota comes with its unit."""
        with self._lock:
            self.units = (self.units or frozenset()) | {unit for unit, _ in quotas}
            for reply in self._replies:
                reply[:] = [reading for reading in reply if reading.expires > sent]
            if reply := [_Reading(u, quota, tickets[u], now) for u, quota in quotas if u in tickets]:
                self._replies.append(reply)

    def forget(self) -> None:
        with self._lock:
            self._replies.clear()
            self.paused_until = 0


class Ledger:
    """A limiter's counter of what was sent, and this process's forecasts, which all its adapters share."""

    def __init__(self, limiter: Limiter) -> None:
        name = None if limiter.name is None else f"{limiter.name}:sent"
        policy = FixedWindow(Rate(MAX_COUNT, _COUNTER_PERIOD))
        self._counter = Limiter(policy, name=name, store=limiter._store, clock=limiter._backend.clock)
        self.forecast = lru_cache(KEYS_REMEMBERED)(lambda key: Forecast())

    async def take(self, verbs: Verbs, key: bytes, costs: dict[int, int], now: float) -> Tickets:
        """A request that cannot be counted goes without a ticket, and only the limiter holds it back."""
        tickets = {}
        try:
            for unit, cost in costs.items():
                decision = await verbs(self._counter).hit((key, unit), cost)
                if decision and decision.reason == "policy":
                    tickets[unit] = Ticket(decision, cost, now)
        except StoreError as error:
            _log.warning("%s could not count a request: %s", self._counter, error)
        return tickets

    async def give_back(self, verbs: Verbs, tickets: Tickets) -> None:
        for ticket in tickets.values():
            await verbs(self._counter).settle(ticket.decision, 0)


_ledgers: WeakKeyDictionary[Backend, Ledger] = WeakKeyDictionary()


def ledger_of(limiter: Limiter) -> Ledger:
    """Limiters from `using` share it, as they share their counts."""
    origin = limiter._backend.origin
    return _ledgers.get(origin) or _ledgers.setdefault(origin, Ledger(limiter))
