"""What a call does when Redis cannot answer it: the store's `on_error`."""

import logging
import math
from time import monotonic

from fastlimit._checks import SECOND
from fastlimit._core import FOREVER, Decision, make_decision
from fastlimit.clock import ManualClock
from fastlimit.errors import StoreError
from fastlimit.limiter import Limiter
from fastlimit.policies import Policy
from fastlimit.redis.client.resp import Failure
from fastlimit.redis.store import OnError

_log = logging.getLogger("fastlimit")

_LOG_INTERVAL = 10.0  # seconds
_DENIED_WAIT_NS = SECOND  # also how often a waiter asks again


class Fallback:
    def __init__(self, on_error: OnError, policies: tuple[Policy, ...], name: str, clock: ManualClock | None) -> None:
        self.on_error, self.name = on_error, name
        self.local = Limiter(*policies, name=name, clock=clock) if on_error == "local" else None
        self.logged_at = -math.inf

    def report(self, failure: Failure) -> None:
        if self.on_error == "raise":
            raise StoreError(failure.text)
        if monotonic() - self.logged_at >= _LOG_INTERVAL:
            self.logged_at = monotonic()
            _log.warning("limiter %r applies on_error=%r: %s", self.name, self.on_error, failure.text)

    def decide(
        self,
        failure: Failure,
        policies: tuple[Policy, ...],
        key: bytes,
        costs: tuple[int, ...],
        consume: bool,
        max_delay_ns: int,
    ) -> Decision:
        """Its ticket is the local limiter's own decision, or None."""
        self.report(failure)
        if self.local:
            hit = self.local._decide(key, costs, consume, max_delay_ns, FOREVER)
            reset_ns = round(hit.reset_after * SECOND)
            return make_decision(hit.policy, hit.limit, hit.remaining, hit._wait_ns, reset_ns, hit._delay_ns, hit)
        for policy, cost in zip(policies, costs, strict=True):
            if cost > policy.limit:
                return make_decision(policy, policy.limit, 0, FOREVER, 0, 0)
        if self.on_error == "deny" and any(costs):
            return make_decision(policies[0], policies[0].limit, 0, _DENIED_WAIT_NS, _DENIED_WAIT_NS, 0)
        least = min(policies, key=lambda policy: policy.limit)
        return make_decision(least, least.limit, least.limit, 0, 0, 0)
