"""When a policy will have room, going by one of its answers. Only the store ever admits, so this may be wrong."""

from fastlimit._core import FOREVER, Decision
from fastlimit.policies import Algorithm

_BUCKETS = Algorithm.TOKEN_BUCKET, Algorithm.LEAKY_BUCKET


class Forecast:
    """Times are those at which to ask, since a call takes about as long to reach the store as the last one did.

    An `amount` is all that is to be charged after the answer.
    """

    __slots__ = ("asked_at", "cost", "decision", "index")

    def __init__(self, decision: Decision, index: int, cost: int, asked_at: int) -> None:
        self.decision, self.index, self.asked_at = decision, index, asked_at  # `index` is the policy's
        self.cost = decision.remaining if decision else cost  # what fits once the decision's wait is over

    def earliest(self, amount: int) -> int:
        """The amount cannot fit before this, unless something is given back."""
        decision, policy = self.decision, self.decision.policy
        wait = decision._wait_ns if amount >= self.cost else 0
        if policy._algorithm is Algorithm.PLACES or not decision.limit:
            return self.asked_at
        if amount <= decision.remaining:
            return self.asked_at + wait
        if policy._algorithm in _BUCKETS:
            return self.asked_at + max(wait, self._at_the_rate(amount) if decision.reason == "policy" else 0)
        return self.asked_at + wait + (amount - decision.remaining - 1) // decision.limit * policy.rate.period_ns

    def likely(self, amount: int) -> int:
        """A log's hits are taken to come back evenly, between the end of the wait and the reset."""
        decision, algorithm = self.decision, self.decision.policy._algorithm
        if amount <= decision.remaining:
            return self.earliest(amount)
        if algorithm is Algorithm.PLACES or not decision.limit:
            return FOREVER
        if algorithm in _BUCKETS or amount >= decision.limit:
            wait = self._at_the_rate(amount)
        else:
            first = decision._reset_ns if algorithm is Algorithm.WINDOW else decision._wait_ns
            wait = first + (decision._reset_ns - first) * (amount - self.cost) // max(decision.limit - self.cost, 1)
        return max(self.asked_at + wait, self.earliest(amount))

    def spilled(self, amount: int, now: int) -> int:
        """What a bucket has lost by being full, if only this amount has been taken."""
        decision, rate = self.decision, self.decision.policy.rate
        if decision.policy._algorithm not in _BUCKETS:
            return 0
        return max(now - self.asked_at - self._at_the_rate(amount + decision.limit), 0) * rate.count // rate.period_ns

    def _at_the_rate(self, amount: int) -> int:
        decision, rate = self.decision, self.decision.policy.rate
        return decision._reset_ns + (amount - decision.limit) * rate.period_ns // max(rate.count, 1)


def lacks_places(decision: Decision) -> bool:
    return decision.policy._algorithm is Algorithm.PLACES and decision.reason != "paused"


def least_wait(decision: Decision) -> int:
    """A place may be released at any time."""
    return 0 if lacks_places(decision) else decision._wait_ns
