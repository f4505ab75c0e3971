"""Refunding a token bucket.

A refund may give back no more than the least that the key has owed since the hit: past that, the bucket would have
been full anyway, and the refund would create permits. That least debt is at least what the hit alone still owes. It is
also at least the key's debt just after the hit, less what has refilled or been refunded since. So a key that has been
refunded behind a later hit keeps a total of such refunds, in a block on the heap.
"""

from libc.stdint cimport uint64_t

from algorithms cimport bucket
from algorithms.rules cimport Receipt, Rule, State, Tokens
from base.arithmetic cimport MAX_DEBT_NS
from base.atomics cimport store


cdef struct Refunds:
    Tokens total
    uint64_t matter_until  # No hit from before a refund still counts after this.


cdef struct Refund:
    State time  # to take off the debt
    bint needs_record  # A later hit may count on the debt that this takes away.


cdef inline Refund work_out(
    const Rule* rule, State state, Tokens total, const Receipt* receipt, uint64_t tokens, uint64_t now
) noexcept nogil:
    cdef bint borrow = total.fraction < receipt.refunded.fraction
    cdef uint64_t whole = total.whole - receipt.refunded.whole - borrow
    cdef uint64_t fraction = total.fraction - receipt.refunded.fraction + borrow * rule.period
    cdef State owed = bucket.debt(state, now), alone = bucket.debt(receipt.alone, now), behind = State(0, 0)
    if not whole >> 63:  # The total only falls if the key is reset.
        behind = bucket.minus(rule, bucket.debt(receipt.after, now), duration_within_debt(rule, whole, fraction))
    cdef State most = bucket.earlier(alone if bucket.before(behind, alone) else behind, owed)
    cdef Refund refund
    refund.time = bucket.earlier(duration_within_debt(rule, tokens, 0), most)
    refund.needs_record = bucket.before(State(0, 0), refund.time) and bucket.before(behind, owed)
    return refund


cdef inline State duration_within_debt(const Rule* rule, uint64_t whole, uint64_t fraction) noexcept nogil:
    cdef State time = bucket.duration(rule, whole, fraction)
    return time if time.time < MAX_DEBT_NS else State(MAX_DEBT_NS, 0)


cdef inline void record(const Rule* rule, Refunds* refunds, State state, State time) noexcept nogil:
    """A kill between these stores leaves too high a total, which only lowers later refunds."""
    cdef Tokens tokens = bucket.tokens_in(time, rule.count, rule.period)
    cdef uint64_t fraction = refunds.total.fraction + tokens.fraction
    store(&refunds.matter_until, max(refunds.matter_until, bucket.idle_at(state)))
    store(&refunds.total.whole, refunds.total.whole + tokens.whole + fraction // rule.period)
    store(&refunds.total.fraction, fraction % rule.period)
