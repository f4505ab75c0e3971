# Charging one incoming request.

cimport cython
from libc.stdint cimport int64_t, uint64_t

from base cimport uptime
from base.arithmetic cimport NEVER

from types import CoroutineType

from fastlimit.errors import LockTimeout, StoreError


cdef class RequestLimitBase:
    """The base of RequestLimit: the path of an admitted request. RequestLimit has the rest, as the methods that are called here."""

    cdef object limiter, key, cost  # each a value, or a callable of the request
    cdef object describe
    cdef readonly bint _blocking, _enforce

    def __init__(self, limiter, key, cost, describe, bint blocking, bint enforce):
        self.limiter, self.key, self.cost = limiter, key, cost
        self.describe, self._blocking, self._enforce = describe, blocking, enforce

    async def check(self, request, dict hits not None):
        """AdmittedHit the request and add it to `hits`. Returns the refusal, or None once the request may go on."""
        limiter, key, cost = self.limiter, self.key, self.cost
        if callable(limiter):
            if type(limiter := limiter(request)) is CoroutineType:
                limiter = await limiter
            if limiter is None:
                return None
        if callable(key) and type(key := key(request)) is CoroutineType:
            key = await key
        if callable(cost) and type(cost := cost(request)) is CoroutineType:
            cost = await cost
        # Read before the hit: a later reading would round the end of an aligned window up to the next second.
        clock = limiter._clock
        cdef uint64_t now = uptime.read(True) + EPOCH if clock is None else clock.now_ns
        cdef Decision decision
        try:
            decision = self.hit_at_once(limiter, key, cost)
            if decision is None:
                decision = await limiter.aio.hit(key, cost)
        except StoreError as error:
            return self._fail(limiter, error)
        cdef RequestHit hit = RequestHit.__new__(RequestHit)
        hit.limiter, hit.decision, hit.fields = limiter, decision, self.describe(limiter, decision, now)
        hit.slack = <int64_t>decision.outcome.remaining
        if decision.outcome.wait and self._enforce:
            hit.slack, hit.fields = -1, hit.fields | self._retry_after(decision)
        hits[self] = hit
        if decision.outcome.wait:
            return await self._refuse(request, decision)
        if decision.outcome.delay and self._enforce:
            await self._wait_out(limiter, decision.outcome.delay)

    def check_blocking(self, request, hits):
        """`check`, which in a blocking guard has nothing to suspend for."""
        try:
            self.check(request, hits).send(None)
        except StopIteration as finished:
            return finished.value
        raise TypeError("this adapter cannot await its callables; write them with def, not async def")

    @cython.final
    cdef Decision hit_at_once(self, LimiterBase limiter, key, cost):
        """None if that would block an event loop."""
        if self._blocking:
            return limiter.decide(key, cost, True, NEVER, NEVER)
        try:
            return limiter.decide(key, cost, True, NEVER, 0) if limiter.table else None
        except LockTimeout:
            return None
