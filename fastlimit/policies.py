"""The five policies: immutable values that say what a key may spend."""

from dataclasses import dataclass, fields, replace
from enum import IntEnum
from fractions import Fraction
from typing import ClassVar, NamedTuple, Self

from fastlimit._checks import DAY, SECOND, flag, whole
from fastlimit.rates import MAX_COUNT, Rate, parse_rates

MAX_POLICIES = 64
_MAX_FILL_NS = 36_525 * DAY  # 100 years


class Algorithm(IntEnum):
    """As numbered in src/algorithms/rules.pxd and in stored state."""

    TOKEN_BUCKET = 0
    LEAKY_BUCKET = 1
    WINDOW = 2
    LOG = 3


class Rule(NamedTuple):
    """A policy as stores see it."""

    algorithm: Algorithm
    is_global: bool
    segments: int  # of a period, in Unix time; 0 where a hit counts from its own instant
    rate_count: int
    period_ns: int
    limit: int


@dataclass(frozen=True, slots=True, init=False, repr=False)
class Policy:
    """What the five policies share. With `per_key=False` all keys draw on one budget."""

    rate: Rate
    per_key: bool

    _algorithm: ClassVar[Algorithm]
    _size: ClassVar[str | None] = None  # the field that holds a bucket's limit

    def __init__(self, rate: Rate | str, *, per_key: bool = True) -> None:
        if isinstance(rate, str):
            text, (rate, *others) = rate, parse_rates(rate)
            if others:
                raise ValueError(f"a policy takes one rate, not {text!r}; give the limiter a policy for each")
        if not isinstance(rate, Rate):
            raise TypeError(f"rate must be a string such as '100/minute' or a Rate, not {type(rate).__name__}")
        object.__setattr__(self, "rate", rate)
        object.__setattr__(self, "per_key", flag("per_key", per_key))

    @property
    def limit(self) -> int:
        """The most that can be admitted at once."""
        return int(getattr(self, self._size)) if self._size else self.rate.count

    def __repr__(self) -> str:
        options = "".join(f", {field.name}={getattr(self, field.name)}" for field in fields(self)[2:])
        return f"{type(self).__name__}({str(self.rate)!r}{options}{'' if self.per_key else ', per_key=False'})"

    def _segments(self) -> int:
        return 0

    def _rule(self) -> Rule:
        rate = self.rate
        return Rule(self._algorithm, not self.per_key, self._segments(), rate.count, rate.period_ns, self.limit)

    def _kind(self) -> str:
        """All that an update cannot change. It is part of `identity`, so it is stored."""
        parts = self._algorithm, self._segments(), self.per_key, self.rate.count > 0
        return ".".join(str(int(part)) for part in parts)

    def _with_numbers(self, count: int, period_ns: int, limit: int) -> Self:
        if (count, period_ns, limit) == (self.rate.count, self.rate.period_ns, self.limit):
            return self
        size = {self._size: limit} if self._size else {}
        return replace(self, rate=Rate(count, Fraction(period_ns, SECOND)), **size)  # type: ignore[arg-type]


def _bucket_size(name: str, size: int | None, rate: Rate) -> int:
    size = whole(name, rate.count if size is None else size, min(rate.count, 1), MAX_COUNT)
    if size * rate.period_ns > rate.count * _MAX_FILL_NS:
        raise ValueError(f"a {name} of {size:,} at {rate} would take over 100 years to come back")
    return size


@dataclass(frozen=True, slots=True, init=False, repr=False)
class TokenBucket(Policy):
    """Starts with `burst` tokens (the rate's count by default) and refills continuously."""

    burst: int

    _algorithm = Algorithm.TOKEN_BUCKET
    _size = "burst"

    def __init__(self, rate: Rate | str, burst: int | None = None, *, per_key: bool = True) -> None:
        Policy.__init__(self, rate, per_key=per_key)
        object.__setattr__(self, "burst", _bucket_size("burst", burst, self.rate))


@dataclass(frozen=True, slots=True, init=False, repr=False)
class LeakyBucket(Policy):
    """Holds up to `capacity` and drains continuously. Callers who wait out their `delay` leave evenly spaced."""

    capacity: int

    _algorithm = Algorithm.LEAKY_BUCKET
    _size = "capacity"

    def __init__(self, rate: Rate | str, capacity: int | None = None, *, per_key: bool = True) -> None:
        Policy.__init__(self, rate, per_key=per_key)
        object.__setattr__(self, "capacity", _bucket_size("capacity", capacity, self.rate))


@dataclass(frozen=True, slots=True, init=False, repr=False)
class FixedWindow(Policy):
    """Counts hits in windows of one period, from a key's first hit or, if `aligned`, from multiples in Unix time."""

    aligned: bool

    _algorithm = Algorithm.WINDOW

    def __init__(self, rate: Rate | str, aligned: bool = False, *, per_key: bool = True) -> None:
        Policy.__init__(self, rate, per_key=per_key)
        object.__setattr__(self, "aligned", flag("aligned", aligned))

    def _segments(self) -> int:
        return int(self.aligned)


@dataclass(frozen=True, slots=True, init=False, repr=False)
class SlidingWindow(Policy):
    """Counts hits in `segments` of the period. A segment's hits all return one period after it began."""

    segments: int

    _algorithm = Algorithm.LOG

    def __init__(self, rate: Rate | str, segments: int = 10, *, per_key: bool = True) -> None:
        Policy.__init__(self, rate, per_key=per_key)
        object.__setattr__(self, "segments", whole("segments", segments, 1, 1000))

    def _segments(self) -> int:
        return self.segments


@dataclass(frozen=True, slots=True, init=False, repr=False)
class SlidingLog(Policy):
    """Counts each hit for exactly one period: the one policy that never passes more than the count in any."""

    _algorithm = Algorithm.LOG


def gather(given: tuple[Policy | str, ...]) -> tuple[Policy, ...]:
    """A limiter's arguments as policies. A string stands for a SlidingLog of each rate in it."""
    policies: list[Policy] = []
    for item in given:
        if isinstance(item, str):
            policies.extend(map(SlidingLog, parse_rates(item)))
        elif isinstance(item, Policy) and type(item) is not Policy:
            policies.append(item)
        else:
            raise TypeError(f"expected a policy such as TokenBucket('10/second') or a rate string, not {item!r}")
    if not 0 < len(policies) <= MAX_POLICIES:
        raise ValueError(f"a limiter takes 1 to {MAX_POLICIES} policies, not {len(policies)}")
    return tuple(policies)


def identity(name: str, policies: tuple[Policy, ...]) -> bytes:
    """A digest for stored names. Format 1 knew a limiter by it, and with no policies it stands for a long name."""
    import hashlib  # It is slow to load, and a limiter in memory never needs it.

    kinds = ",".join(policy._kind() for policy in policies)
    return hashlib.sha256(f"{kinds}:{name}".encode("utf-8", "surrogatepass")).digest()


def check_update(old: tuple[Policy, ...], new: tuple[Policy, ...]) -> None:
    if len(old) != len(new):
        raise ValueError(f"update needs as many policies as the limiter has: {len(old)}, not {len(new)}")
    for before, after in zip(old, new, strict=True):
        if before._kind() != after._kind():
            raise ValueError(
                f"cannot update {before} to {after}: only the count (not to or from 0), period, burst and "
                "capacity may change"
            )
