"""The client's side of the Lua script: writing its calls and reading its replies. See call.lua."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from struct import Struct
from typing import Any

from fastlimit._checks import SECOND
from fastlimit._core import FOREVER, Decision, make_decision
from fastlimit.backend import Costs
from fastlimit.clock import ManualClock, reader
from fastlimit.errors import StoreError
from fastlimit.policies import Algorithm
from fastlimit.redis.client.commands import Failure, bulk
from fastlimit.redis.layout import BUCKETS, Count, Layout
from fastlimit.redis.script import script_for

ALLOW, HIT, PEEK, CHARGE, REFUND = range(5)
FETCH = -1  # the reply that asks for a key's earlier values

_HEADER = Struct(">BHdd")
_BUCKET = Struct(">B?5sII10d")
_TALLY = Struct(">B?5d")  # a window or a log
_RECEIPT = Struct(">10d")
_VERDICT = Struct(">BQQ")
_STANDING = Struct(">7Q")

_MAX_AMOUNT = 2**41 - 1
_ANY_ROOM = 2**100
_MAX_CACHED = 256


@dataclass(slots=True)
class Request:
    """An admitted hit's request is also its ticket, with the `reply` that a refund needs."""

    codec: "Codec"
    verb: int
    label: bytes
    costs: Costs
    max_delay_ns: int = FOREVER
    key: tuple[bytes, ...] = ()  # of a hit, for whoever is told of its refund
    reply: bytes = b""
    hit: "Request | None" = None  # what a refund corrects


class Codec:
    def __init__(self, layout: Layout, clock: ManualClock | None) -> None:
        self.layout, self.clock, self.now, self.lapses_at = layout, clock, reader(clock), layout.lapses_at
        self.counts, self.tag = layout.counts, layout.names.tag
        self.reply_size = _VERDICT.size + _STANDING.size * len(self.counts)
        # The script itself can tell whether a key has earlier values, if they have its hash tag.
        self.patterns = layout.patterns + ([] if self.tag else [layout.earlier(count)[-1] for count in self.counts])
        self.names: dict[int, list[bytes]] = {}  # by a label's length, the pieces that it joins
        self.arguments: dict[tuple[int, Costs, int], tuple[bytes, bytes]] = {}  # what is before and after the names

    @cached_property
    def successor(self) -> "Codec":
        return Codec(self.layout.successor, self.clock)

    def command(self, request: Request, seeds: Sequence[bytes] = ()) -> bytes:
        label, call = request.label, (request.verb, request.costs, request.max_delay_ns)
        if seeds or request.hit or self.clock:
            start, end = self._arguments(request, seeds)
        else:
            start, end = self.arguments.get(call) or _remember(self.arguments, call, self._arguments(request, ()))
        pieces = self.names.get(len(label)) or _remember(self.names, len(label), self._pieces(len(label)))
        return start + label.join(pieces) + end

    def _pieces(self, label_size: int) -> list[bytes]:
        pieces = [bulk(b"%d" % len(self.patterns))]
        for first, *rest in self.patterns:
            pieces[-1] += b"$%d\r\n%b" % (len(first) + sum(label_size + len(piece) for piece in rest), first)
            pieces += rest
            pieces[-1] += b"\r\n"
        return pieces

    def _arguments(self, request: Request, seeds: Sequence[bytes]) -> tuple[bytes, bytes]:
        verb, counts = request.verb, self.counts
        now = divmod(self.now(), SECOND) if self.clock else (-1, 0)
        rules = [_rule(count, request, self.layout) for count in counts]
        if request.hit:
            rules = [rule + receipt for rule, receipt in zip(rules, self._receipts(request.hit), strict=True)]
        arguments = [_HEADER.pack(verb, len(counts), *now), *rules, *seeds]
        rule, cost = counts[0].rule, request.costs[0]
        counter = verb == ALLOW and len(counts) == 1 and rule.algorithm is Algorithm.WINDOW and cost > 0 and not seeds
        if counter:
            arguments += b"%d" % (rule.limit - cost), b"%d" % cost
            ms, rest = divmod(rule.period_ns, 10**6)
            if cost <= rule.limit and ms >= 1000 and not (rest or rule.segments or self.clock or self.tag):
                arguments.append(b"%d" % (ms - 1))  # A key lasts through the millisecond of its expiry.
        script = script_for(frozenset(count.rule.algorithm for count in counts), counter=counter)
        return b"*%d\r\n%b" % (3 + len(self.patterns) + len(arguments), script), b"".join(map(bulk, arguments))

    def _receipts(self, hit: Request) -> list[bytes]:
        _, *then = _VERDICT.unpack_from(hit.reply)
        standings = _STANDING.iter_unpack(hit.reply[_VERDICT.size :])
        return [
            _RECEIPT.pack(*standing, hit.costs[count.policy], *then)
            for count, standing in zip(self.counts, standings, strict=True)
        ]

    def decision(self, request: Request, reply: Any) -> Decision:
        """About the policy with the longest wait, or else with the least remaining."""
        if type(reply) is not bytes or len(reply) != self.reply_size:
            raise failure(reply)
        request.reply = reply
        fits, now_s, now_ns = _VERDICT.unpack_from(reply)
        now, at, delay = now_s * SECOND + now_ns, _VERDICT.size, 0
        found: dict[int, tuple[int, int, int, int, int]] = {}  # by policy, in the order in which they rank
        for index, (algorithm, _, segments, count, period, limit, *_), _, until in self.counts:
            due_s, due_ns, amount, wait_s, wait_ns, _, _ = _STANDING.unpack_from(reply, at)
            cost, reset, wait, at = request.costs[index], due_s * SECOND + due_ns - now, 0, at + _STANDING.size
            if algorithm in BUCKETS:
                owed = reset * count + amount  # A token is `period` of these, and each nanosecond pays `count`.
                remaining, reset = limit + -owed // period, reset + (amount > 0)
                if cost and not fits:
                    wait = max(-(((limit - cost) * period - owed) // count), 0)
                if algorithm is Algorithm.LEAKY_BUCKET:
                    ahead = -((cost * period * (fits and request.verb == HIT) - owed) // count)
                    delay, wait = max(delay, ahead), max(wait, ahead if ahead > request.max_delay_ns else 0)
            else:
                remaining = limit - amount
                if reset < 0 or (segments and not amount):  # Refunded to nothing, only an unaligned window stays open.
                    reset = 0
                if cost and not fits and cost > remaining:
                    wait = max(wait_s * SECOND + wait_ns - now, 1)
            if until != FOREVER:
                left = max(until - self.now(), 1)
                wait, reset = min(wait, left), min(reset, left)
            if cost > limit:
                wait = FOREVER
            if index in found:
                other = found[index]
                wait, remaining, reset = max(wait, -other[0]), min(remaining, other[3]), max(reset, other[4])
            if remaining < 0:
                remaining = 0
            found[index] = -wait, 0 if wait else remaining, index, remaining, reset
        wait, _, index, remaining, reset = min(found.values())
        if fits != (not wait) or max(reset, -wait, delay) > FOREVER:
            raise failure(reply)
        policy = self.layout.policies[index]
        return make_decision(policy, policy.limit, remaining, -wait, reset, 0 if wait else delay, request)


def corrections(hit: Request, costs: Costs, codec: Codec) -> list[Request]:
    """A refund goes to the values that the hit was charged to, and a further charge to those of `codec`."""
    differences = [real - charged for real, charged in zip(costs, hit.costs, strict=True)]
    less, more = (tuple(max(sign * difference, 0) for difference in differences) for sign in (-1, 1))
    both = Request(hit.codec, REFUND, hit.label, less, hit=hit), Request(codec, CHARGE, hit.label, more)
    return [request for request in both if any(request.costs)]


def undoing(request: Request, reply: Any) -> list[Request]:
    """What gives back all that the request was charged."""
    with suppress(StoreError):
        if request.verb == HIT and request.codec.decision(request, reply):
            return corrections(request, (0,) * len(request.costs), request.codec)
    return []


def verdict(reply: Any) -> bool:
    if reply == 1 or reply == 0:
        return bool(reply)
    raise failure(reply)


def failure(reply: Any) -> StoreError:
    return StoreError(reply.text if isinstance(reply, Failure) else "the server's reply is not one that Redis gives")


def _remember(cache: dict[Any, Any], key: object, value: Any) -> Any:
    if len(cache) >= _MAX_CACHED:
        cache.clear()
    cache[key] = value
    return value


def _rule(of: Count, request: Request, layout: Layout) -> bytes:
    """Its `room` is the most that the key may have spent, if the cost is to fit."""
    (algorithm, _, segments, count, period, limit, *_), cost = of.rule, request.costs[of.policy]
    start = algorithm, bool(layout.look_until[of.policy]) and request.verb != REFUND
    room = _ANY_ROOM if request.verb >= CHARGE or not cost else limit - cost
    if algorithm not in BUCKETS:
        return _TALLY.pack(*start, min(cost, _MAX_AMOUNT) if limit else 0, room, *divmod(period, SECOND), segments)
    room *= period
    if algorithm is Algorithm.LEAKY_BUCKET:
        room, cost = min(room, request.max_delay_ns * count), 0 if request.verb == REFUND else cost
    (price, price_part), (room, room_part) = divmod(cost * period, count), divmod(room, count)
    rate = count.to_bytes(5), *divmod(period, SECOND)
    times = *divmod(price, SECOND), price_part, *divmod(room, SECOND), room_part, *divmod(layout.since, SECOND)
    return _BUCKET.pack(*start, *rate, count, cost, *times)
