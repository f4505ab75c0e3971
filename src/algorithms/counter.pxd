"""How a bucket or a window lies in its slot. The shard's lock must be held.

Callers may have different rates for one bucket, so its slot's word says which one the state is in. A window's is 0.

    (0, which of the record's two periods, the line of its `Notes` or 0, the count)
    (1, 0, a code for the period, the count) for a caller's own rate, which no update converts
    (1, 1, the line of its `Notes`, the count) for the same, with the period in those
"""

from libc.stdint cimport uint64_t

from algorithms cimport bucket, journal, notes
from algorithms.bucket cimport ROUND_UP
from algorithms.notes cimport Notes
from algorithms.rules cimport (
    AMOUNT_BITS, LINE_BITS, TOKEN_BUCKET, Rule, Slot, State, Tokens, block_at, frozen, live_bits, unpack,
)
from base.arithmetic cimport SECOND
from base.atomics cimport Pair, compare_and_swap_pair, load_pair, store, store_pair, unlikely


cdef enum:
    COUNT_BITS = 40
    FORM_SHIFT = COUNT_BITS + LINE_BITS
    CODED = 2
    NOTED = 3
    MILLISECONDS = 1 << (LINE_BITS - 1)  # A code is whole milliseconds if it has this bit, and otherwise whole minutes.


cdef inline uint64_t rate_word(const Rule* rule) noexcept nogil:
    cdef uint64_t form = rule.updates % 2, code = 0
    if rule.is_own:
        code = code_of(rule.period)
        form = CODED if code else NOTED
    return form << FORM_SHIFT | code << COUNT_BITS | rule.count


cdef inline uint64_t code_of(uint64_t period) noexcept nogil:
    """0 if there is none."""
    if period % (60 * SECOND) == 0:
        return period // (60 * SECOND)
    return MILLISECONDS | period // 1_000_000 if period % 1_000_000 == 0 and period // 1_000_000 < MILLISECONDS else 0


cdef inline uint64_t __fastcall form_of(uint64_t word) noexcept nogil:
    return word >> FORM_SHIFT


cdef inline bint __fastcall is_own(uint64_t word) noexcept nogil:
    return form_of(word) >= CODED


cdef inline bint __fastcall lacks_code(const Rule* rule) noexcept nogil:
    """Its word does not tell its period, so each of its slots needs notes."""
    return form_of(rule.word) == NOTED


cdef inline uint64_t count_in(const Slot* slot) noexcept nogil:
    return slot.word % (1ULL << COUNT_BITS)


cdef inline uint64_t line_in(const Slot* slot) noexcept nogil:
    return (slot.word >> COUNT_BITS) % (1 << LINE_BITS) if form_of(slot.word) != CODED else 0


cdef inline uint64_t period_in(const Rule* rule, const Slot* slot, char* region) noexcept nogil:
    """An idle slot may have lost its period, and then any will do."""
    cdef uint64_t code = (slot.word >> COUNT_BITS) % (1 << LINE_BITS), period = 0
    if form_of(slot.word) == CODED:
        period = (code - MILLISECONDS) * 1_000_000 if code >= MILLISECONDS else code * 60 * SECOND
    elif form_of(slot.word) == NOTED and code:
        period = (<Notes*>block_at(region, code)).period
    return period or rule.record_period


cdef inline uint64_t with_line(uint64_t word, uint64_t line) noexcept nogil:
    if form_of(word) == CODED and not line:
        return word
    cdef uint64_t form = <uint64_t>NOTED if is_own(word) else form_of(word)
    return form << FORM_SHIFT | line << COUNT_BITS | word % (1ULL << COUNT_BITS)


cdef inline bint __fastcall is_foreign(const Rule* rule, const Slot* slot, char* region) noexcept nogil:
    """Whether a caller with another rate last wrote it."""
    if not unlikely(slot.word != rule.word):
        return False
    if count_in(slot) != rule.count or is_own(slot.word) != is_own(rule.word):
        return True
    return period_in(rule, slot, region) != rule.period


cdef inline State __fastcall freeze(Slot* slot) noexcept nogil:
    """Send lock-free callers to the shard's lock, and return the state.

    This clears only the live bit and the tag, so nothing is lost if the process is killed before `thaw`.
    """
    cdef Pair seen = load_pair(&slot.cell)
    while seen.high >> 63 and not compare_and_swap_pair(&slot.cell, seen, frozen(unpack(seen))):
        seen = load_pair(&slot.cell)
    return unpack(seen)


cdef inline void __fastcall thaw(const Rule* rule, Slot* slot, uint64_t generation) noexcept nogil:
    if slot.word == rule.word and not lacks_code(rule):
        store(&slot.cell.high, live_bits(rule, generation) << AMOUNT_BITS | unpack(slot.cell).amount)


cdef inline Notes* notes_of(const Slot* slot, char* region, uint64_t now) noexcept nogil:
    """NULL if there are none, or if the key has since been as good as new."""
    cdef Notes* noted = <Notes*>block_at(region, line_in(slot))
    if not line_in(slot) or max(noted.matter_until, bucket.idle_at(unpack(slot.cell))) <= now:
        return NULL
    return noted


cdef inline void start_notes(const Rule* rule, Slot* slot, char* region, uint64_t line) noexcept nogil:
    (<Notes*>block_at(region, line))[0] = Notes(Tokens(0, 0), 0, 0, 0, period_in(rule, slot, region))
    store(&slot.word, with_line(slot.word, line))


cdef inline bint __fastcall needs_notes(const Rule* rule, const Slot* slot, char* region, uint64_t now) noexcept nogil:
    """Whether the slot must have them to be saved in the rule's rate."""
    if unlikely(lacks_code(rule)):
        return True
    return is_foreign(rule, slot, region) and rule.algorithm == TOKEN_BUCKET and bucket.idle_at(unpack(slot.cell)) > now


cdef inline void save_bucket(const Rule* rule, Slot* slot, char* region, State state, uint64_t now) noexcept nogil:
    """For a slot that has notes or is in another rate."""
    cdef Notes* noted = notes_of(slot, region, now)
    cdef double old_speed = notes.speed(count_in(slot), period_in(rule, slot, region))
    if noted and rule.algorithm == TOKEN_BUCKET and is_foreign(rule, slot, region):
        notes.note_change(noted, unpack(slot.cell), old_speed, notes.speed(rule.count, rule.period))
    elif not noted and lacks_code(rule):
        start_notes(rule, slot, region, line_in(slot))
        noted = <Notes*>block_at(region, line_in(slot))
    cdef uint64_t word = with_line(rule.word, line_in(slot) if noted else 0)
    journal.commit(region, slot, word, frozen(state), &noted.period if noted else NULL, rule.period)


cdef inline void convert_bucket(const Rule* new, uint64_t old_period, Slot* slot, char* region) noexcept nogil:
    """Carry it across an update. The receipts are converted too, so it keeps notes only of other callers' rates."""
    cdef State state = freeze(slot)
    cdef uint64_t line = line_in(slot), old_count = count_in(slot)
    cdef Notes* noted = notes_of(slot, region, new.since)
    if is_own(slot.word) or form_of(slot.word) == form_of(new.word):
        return
    if old_count != new.count or old_period != new.period:
        if noted and noted.changes:
            notes.note_change(noted, state, notes.speed(old_count, old_period), notes.speed(new.count, new.period))
        else:
            line = 0
        state = bucket.converted(old_count, old_period, new, state, new.since, ROUND_UP)
    journal.commit(region, slot, with_line(new.word, line), frozen(state), NULL, 0)


cdef inline void refund_across_rates(
    const Rule* rule, Slot* slot, Notes* noted, char* region, uint64_t tokens, uint64_t now
) noexcept nogil:
    """The bucket stays in the rate of whoever hit it last."""
    cdef Rule stored = rule[0]
    cdef State state = unpack(slot.cell)
    stored.count, stored.period = count_in(slot), period_in(rule, slot, region)
    if tokens and stored.count and bucket.idle_at(state) > now:
        given = bucket.earlier(notes.duration_within_debt(&stored, tokens, 0), bucket.debt(state, now))
        notes.note_refund(&stored, noted, state, given)
        store_pair(&slot.cell, frozen(bucket.minus(&stored, state, given)))
