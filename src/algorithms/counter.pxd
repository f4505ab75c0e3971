"""How a bucket or a window lies in its slot. The shard's lock must be held.

Callers may have different counts for one bucket, so its slot's word says which rate the state is in: (which of the
record's two periods, the line of its `Refunds` or 0, the count). A window's word is 0.
"""

from libc.stdint cimport uint64_t

from algorithms cimport bucket, journal
from algorithms.refunds cimport Refunds
from algorithms.rules cimport AMOUNT_BITS, LINE_BITS, Rule, Slot, State, block_at, frozen, live_bits, unpack
from base.atomics cimport Pair, compare_and_swap_pair, load_pair, store


cdef enum:
    COUNT_BITS = 40
    PERIOD_SHIFT = COUNT_BITS + LINE_BITS


cdef inline uint64_t rate_word(uint64_t count, uint64_t updates) noexcept nogil:
    return updates % 2 << PERIOD_SHIFT | count


cdef inline uint64_t count_in(const Slot* slot) noexcept nogil:
    return slot.word % (1ULL << COUNT_BITS)


cdef inline uint64_t line_in(const Slot* slot) noexcept nogil:
    return (slot.word >> COUNT_BITS) % (1 << LINE_BITS)


cdef inline uint64_t with_line(uint64_t word, uint64_t line) noexcept nogil:
    return word & ~(((1ULL << LINE_BITS) - 1) << COUNT_BITS) | line << COUNT_BITS


cdef inline State __fastcall freeze(Slot* slot) noexcept nogil:
    """Send lock-free callers to the shard's lock, and return the state.

    This clears only the live bit and the tag, so nothing is lost if the process is killed before `thaw`.
    """
    cdef Pair seen = load_pair(&slot.cell)
    while seen.high >> 63 and not compare_and_swap_pair(&slot.cell, seen, frozen(unpack(seen))):
        seen = load_pair(&slot.cell)
    return unpack(seen)


cdef inline void __fastcall thaw(const Rule* rule, Slot* slot, uint64_t generation) noexcept nogil:
    if slot.word == rule.word:
        store(&slot.cell.high, live_bits(rule, generation) << AMOUNT_BITS | unpack(slot.cell).amount)


cdef inline Refunds* refunds_of(const Slot* slot, char* region, uint64_t now) noexcept nogil:
    """NULL if there are none, or if the key has since been as good as new."""
    cdef Refunds* recorded = <Refunds*>block_at(region, line_in(slot))
    if not line_in(slot) or max(recorded.matter_until, bucket.idle_at(unpack(slot.cell))) <= now:
        return NULL
    return recorded


cdef inline void save_bucket(const Rule* rule, Slot* slot, char* region, State state, uint64_t now) noexcept nogil:
    """For a slot that has refunds or is in another rate."""
    cdef uint64_t line = line_in(slot) if refunds_of(slot, region, now) else 0
    journal.commit(region, slot, with_line(rule.word, line), frozen(state), NULL, 0)
