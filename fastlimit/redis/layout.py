"""Which values in Redis hold a limiter's counts, and where a count may be that has not reached its value yet."""

from functools import cached_property
from typing import NamedTuple

from fastlimit._core import FOREVER
from fastlimit.policies import Algorithm, Policy, Rule
from fastlimit.redis.names import Names, Pattern, codes_of

BUCKETS = (Algorithm.TOKEN_BUCKET, Algorithm.LEAKY_BUCKET)
_MAX_FORMER = 8  # periods that one policy goes on counting under


class Count(NamedTuple):
    """One value of each key. A policy has one, and for a while after a change of its period also the former one."""

    policy: int
    rule: Rule
    code: bytes
    until: int = FOREVER  # on the limiter's clock


class Layout:
    """It never changes. From `lapses_at` on, its `successor` applies."""

    def __init__(
        self, names: Names, policies: tuple[Policy, ...], since: int, former: list[Count], look_until: list[int]
    ) -> None:
        self.names, self.policies, self.since = names, policies, since  # when this process took up their numbers
        self.former, self.look_until = former, look_until  # by policy, for earlier values; 0 once that is over
        # Some proxies place a script by its first name, so that must not depend on the order of the policies.
        self.counts = sorted(_counts_of(policies), key=lambda count: (not count.rule.is_global, count.code)) + former
        self.patterns = [names.current(count.code, count.rule) for count in self.counts]
        self.lapses_at = min([FOREVER, *filter(None, look_until), *(count.until for count in former)])

    @classmethod
    def new(cls, names: Names, policies: tuple[Policy, ...], now: int) -> "Layout":
        """A pinned limiter's earlier values are on other nodes, so it looks only while they can still count."""
        ends = [now + lifetime(policy._rule()) if names.tag else FOREVER for policy in policies]
        return cls(names, policies, now, [], [end * bool(each.limit) for end, each in zip(ends, policies, strict=True)])

    @cached_property
    def successor(self) -> "Layout":
        former = [count for count in self.former if count.until > self.lapses_at]
        look_until = [end if end > self.lapses_at else 0 for end in self.look_until]
        return Layout(self.names, self.policies, self.since, former, look_until)

    def updated(self, policies: tuple[Policy, ...], now: int) -> "Layout":
        """A policy with a new period takes that period's values, as it would in a process that was built with it.

        So that what was spent stays spent, it is also held to the values that it had: a bucket to its first for good,
        and a window or log to each for as long as a hit made now would count under both periods.
        """
        claimed = {(count.code, count.rule.is_global) for count in _counts_of(policies)}
        former = []
        for index, policy in enumerate(policies):
            new = policy._rule()
            own = [count for count in (*self.former, *_counts_of(self.policies)) if count.policy == index]
            if new.algorithm in BUCKETS:
                kept = [own[0]._replace(rule=new)]
            else:
                kept = [
                    Count(index, rule._replace(limit=new.limit), code, min(until, _due(rule, now), _due(new, now)))
                    for _, rule, code, until in own
                ]
            former += [count for count in kept if (count.code, new.is_global) not in claimed][:_MAX_FORMER]
        return Layout(self.names, policies, now, former, self.look_until)

    def earlier(self, count: Count) -> list[Pattern]:
        """Where the count was before the limiter had a global budget, and last, where it was in format 1."""
        unpinned = [self.names.spread(count.code)] if self.names.tag and not count.rule.is_global else []
        return [*unpinned, self.names.format_1(count.policy, count.rule)]


def lifetime(rule: Rule) -> int:
    """The longest that a key which has kept to its limit takes to be as new."""
    return (
        -(-rule.limit * rule.period_ns // rule.rate_count)
        if rule.algorithm in BUCKETS and rule.limit
        else (rule.period_ns)
    )


def _counts_of(policies: tuple[Policy, ...]) -> list[Count]:
    """A count of 0 has no rate and never stores anything, so it is sent as a window that stays empty."""
    rules = [policy._rule() for policy in policies]
    return [
        Count(index, rule, code) if rule.limit else Count(index, rule._replace(algorithm=Algorithm.WINDOW), b"zero")
        for index, (rule, code) in enumerate(zip(rules, codes_of(rules), strict=True))
    ]


def _due(rule: Rule, now: int) -> int:
    """When a hit made now returns."""
    if not rule.segments:
        return now + rule.period_ns
    return -(-(now * rule.segments // rule.period_ns + rule.segments) * rule.period_ns // rule.segments)
