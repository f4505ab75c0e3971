"""A policy as the algorithms see it, and the slot in which they keep one key's state under it."""

from libc.stdint cimport uint64_t

from base.arithmetic cimport MAX_AMOUNT, muldiv_down, muldiv_up
from base.atomics cimport Pair, load, unlikely


cdef enum Algorithm:
    TOKEN_BUCKET
    LEAKY_BUCKET
    WINDOW
    LOG
    PLACES  # a log whose hits are released


cdef enum:
    # A bucket or a window is a counter. Its cell is (time, live bit | 0 | 21-bit tag | 41-bit amount).
    AMOUNT_BITS = 41
    TAGS = 1 << 21
    LINE_BITS = 22  # A block on a region's heap is found by the number of its first cache line.
    MIN_ORDER = 3  # A block has 2**order words.
    MAX_ORDER = 12


cdef struct Slot:
    uint64_t fingerprint  # of the key, with the policy's id in the low byte; it never changes once set
    uint64_t word  # a bucket's rate, or a log's newest expiry
    Pair cell


cdef struct State:
    # A bucket is as new at `time + amount / rule.count`. A window ends at `time` and has admitted `amount`.
    uint64_t time
    uint64_t amount


cdef struct Tokens:
    uint64_t whole  # wraps
    uint64_t fraction  # of `rule.period`


cdef struct Receipt:  # what a refund needs to know of an admitted hit
    State alone  # a bucket that has taken only this hit; otherwise, its time is when the hit stops counting
    State after  # the key's bucket just after the hit
    Tokens refunded  # the key's noted refunds until then
    uint64_t changes  # of rate that the key had noted by then
    uint64_t time  # of the hit
    double fastest  # tokens a nanosecond, under the numbers that updates have replaced since


cdef struct Rule:  # All fields are words, so that a rule can be copied with atomic loads.
    uint64_t algorithm
    uint64_t id  # of the policy's record in the table
    uint64_t key  # which of a request's keys it counts
    uint64_t segments  # of a period, in Unix time; 0 where a hit counts from its own instant
    uint64_t count
    uint64_t period
    uint64_t limit
    uint64_t since  # when the record's latest update began
    uint64_t ends  # A calendar's present window ends then, and Python must name the next. Otherwise it is NEVER.
    uint64_t word  # that a counter's slot has if it is kept in these numbers
    uint64_t salt  # ties a cell's tag to these numbers
    State step  # buckets: the time that one token takes; otherwise, the shortest segment's
    State span  # buckets: the time that `limit` tokens take
    uint64_t max_debt  # buckets: ns
    uint64_t is_calendar
    uint64_t is_global  # Its key is constant.
    uint64_t scope  # a digest of its key's name, or 0
    uint64_t is_own  # Its numbers are the caller's own, from `using`, and no update changes them.
    uint64_t record_period  # which only such a rule's can differ from
    uint64_t cut  # windows and logs: nothing that counted at `since` outlasts this
    uint64_t serial  # of the record, which changes if its id goes to another policy
    uint64_t updates  # of the record
    uint64_t new_periods  # among those


cdef inline State __fastcall unpack(Pair cell) noexcept nogil:
    return State(cell.low, cell.high & MAX_AMOUNT)


cdef inline Pair __fastcall frozen(State state) noexcept nogil:
    """A cell that only the holder of its shard's lock may use."""
    return Pair(state.time, state.amount)


cdef inline uint64_t __fastcall live_bits(const Rule* rule, uint64_t generation) noexcept nogil:
    """What lies above the amount in a cell that lock-free callers may use. No other word in a region begins so.

    The tag ties the cell to one key and one set of numbers, so that a stalled compare-and-swap cannot land on
    another's. The multiplier is odd and near the golden section, so a few rebuilds and updates cannot cancel out.
    """
    return 2 * TAGS | (generation * 1296111 + rule.salt) % TAGS


cdef inline uint64_t* __fastcall block_at(char* region, uint64_t line) noexcept nogil:
    return <uint64_t*>(region + line * 64)


cdef inline uint64_t __fastcall block_bytes(uint64_t order) noexcept nogil:
    """Order 0 stands for no block."""
    return 8ULL << order if order else 0


cdef inline uint64_t expiry(const Rule* rule, uint64_t now) noexcept nogil:
    """When a hit made now stops counting in a new window, or in a log."""
    return load(&rule.ends) if unlikely(rule.is_calendar) else expiry_after(rule.period, rule.segments, now)


cdef inline uint64_t expiry_after(uint64_t period, uint64_t segments, uint64_t now) noexcept nogil:
    if segments == 0:
        return now + period
    cdef uint64_t into_period = now % period
    cdef uint64_t segment = muldiv_down(into_period, segments, period)
    return now - into_period + period + muldiv_up(segment, period, segments)
