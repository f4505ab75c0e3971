"""A policy as the algorithms see it."""

from libc.stdint cimport uint64_t

from base.arithmetic cimport MAX_AMOUNT, muldiv_down, muldiv_up
from base.atomics cimport Pair


cdef enum Algorithm:
    TOKEN_BUCKET
    LEAKY_BUCKET
    WINDOW
    LOG


cdef enum:
    # A bucket's or window's cell is (time, live bit | 22-bit tag | 41-bit amount).
    AMOUNT_BITS = 41
    LIVE = 1 << 22


cdef struct State:
    # A bucket is as new at `time + amount / rule.count`. A window ends at `time` and has admitted `amount`.
    uint64_t time
    uint64_t amount


cdef struct Rule:  # all words, so that it can be copied with atomic loads
    uint64_t algorithm
    uint64_t is_global  # per_key=False
    uint64_t segments  # of a period, in Unix time; 0 where a hit counts from its own instant
    uint64_t count
    uint64_t period
    uint64_t limit
    State step  # buckets: the time that one token takes; otherwise, the shortest segment's
    State span  # buckets: the time that `limit` tokens take
    uint64_t max_debt  # buckets: ns


cdef inline Pair pack(State state, uint64_t tag) noexcept nogil:
    return Pair(state.time, tag << AMOUNT_BITS | state.amount)


cdef inline State unpack(Pair cell) noexcept nogil:
    return State(cell.low, cell.high & MAX_AMOUNT)


cdef inline uint64_t tag_in(Pair cell) noexcept nogil:
    return cell.high >> AMOUNT_BITS


cdef inline uint64_t expiry(const Rule* rule, uint64_t now) noexcept nogil:
    """When a hit made now stops counting in a new window, or in a log."""
    if rule.segments == 0:
        return now + rule.period
    cdef uint64_t into_period = now % rule.period
    cdef uint64_t segment = muldiv_down(into_period, rule.segments, rule.period)
    return now - into_period + rule.period + muldiv_up(segment, rule.period, rule.segments)
