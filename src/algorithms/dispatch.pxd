"""The one file that dispatches on a policy's algorithm.

A bucket or a window is a counter, whose whole state fits one compare-and-swap. A slot may also own one block on its
region's heap: a log's ring, or a bucket's notes.
"""

from libc.stdint cimport uint64_t

from algorithms cimport bucket, counter, journal, log, notes, window
from algorithms.bucket cimport ROUND_DOWN, ROUND_UP
from algorithms.log cimport Log
from algorithms.notes cimport Notes, Refund
from algorithms.rules cimport (
    LEAKY_BUCKET, LOG, MIN_ORDER, PLACES, TOKEN_BUCKET, WINDOW, Receipt, Rule, Slot, State, Tokens, block_at,
    block_bytes, frozen, unpack,
)
from base.arithmetic cimport NEVER, SECOND, saturating_sub
from base.atomics cimport Pair, load, load_pair, store_pair, unlikely
from hashing cimport fingerprint


cdef struct View:  # one key's state under one policy, while its shard's lock is held
    const Rule* rule
    Slot* slot  # NULL for a new key
    char* region
    uint64_t now
    State state  # a counter's, in the rule's numbers
    Log log
    uint64_t until  # when a hit that is made on the log now expires
    bint new_entry  # whether that hit starts an entry


cdef inline bint __fastcall is_counter(uint64_t algorithm) noexcept nogil:
    return algorithm < LOG


cdef inline bint __fastcall is_bucket(uint64_t algorithm) noexcept nogil:
    return algorithm < WINDOW


cdef inline bint is_known(uint64_t algorithm) noexcept nogil:
    return algorithm <= PLACES


cdef inline void prepare(Rule* rule) noexcept nogil:
    """Work out the fields that follow from the policy's numbers."""
    rule.word = counter.rate_word(rule) if is_bucket(rule.algorithm) else 0
    rule.salt = rule.updates + (fingerprint.stir(rule.word) if is_bucket(rule.algorithm) else 0)
    if not rule.is_calendar:
        rule.ends = NEVER
    if is_bucket(rule.algorithm) and rule.count:
        bucket.prepare(rule)
    elif rule.segments:
        rule.step.time = rule.period // rule.segments


# Counters, as functions of their state

cdef inline uint64_t __fastcall attempt(
    const Rule* rule, State state, uint64_t now, uint64_t cost, uint64_t max_delay, State* after
) noexcept nogil:
    """How long until `cost` fits with a delay of at most `max_delay`. If that is 0, `after` has the cost charged."""
    cdef uint64_t wait, held = delay(rule, state, now)
    after[0] = state
    if unlikely(cost == 0 or cost > rule.limit):
        wait = NEVER if cost else 0
    elif is_bucket(rule.algorithm):
        wait = bucket.attempt(rule, state, now, cost, after)
    else:
        wait = window.attempt(rule, state, now, cost, after)
    return max(wait, held) if held > max_delay else wait


cdef inline uint64_t used(const Rule* rule, State state, uint64_t now) noexcept nogil:
    return bucket.used(rule, state, now) if is_bucket(rule.algorithm) else window.used(state, now)


cdef inline uint64_t reset_after(const Rule* rule, State state, uint64_t now) noexcept nogil:
    if is_bucket(rule.algorithm):
        return saturating_sub(bucket.idle_at(state), now)
    return window.reset_after(rule, state, now)


cdef inline uint64_t __fastcall delay(const Rule* rule, State state, uint64_t now) noexcept nogil:
    return saturating_sub(bucket.idle_at(state), now) if rule.algorithm == LEAKY_BUCKET else 0


cdef inline void __fastcall write_receipt(
    Receipt* receipt, const Rule* rule, State after, uint64_t now, uint64_t cost
) noexcept nogil:
    """The receipt must be blank. A leaky bucket refunds nothing, since later callers' delays allow for the hit."""
    if cost and rule.algorithm == TOKEN_BUCKET:
        receipt.alone, receipt.after = bucket.charged(rule, State(0, 0), now, cost), after
        receipt.time = now
    elif cost and rule.algorithm == WINDOW:
        receipt.alone = after


cdef inline void convert_receipt(const Rule* old, const Rule* new, Receipt* receipt) noexcept nogil:
    """Carry it across an update."""
    if not is_bucket(new.algorithm):
        receipt.alone.time = min(receipt.alone.time, new.cut)
    elif old.count != new.count or old.period != new.period:
        receipt.fastest = max(receipt.fastest, notes.speed(old.count, old.period))
        receipt.alone = bucket.converted(old.count, old.period, new, receipt.alone, new.since, ROUND_DOWN)
        receipt.after, receipt.refunded = State(0, 0), Tokens(0, 0)


# The commonest hit, which needs no View: it fits, on a known key, in the slot as it is

cdef inline bint __fastcall is_plain(
    const Rule* rule, Slot* slot, uint64_t now, uint64_t cost, State* after, bint is_log
) noexcept nogil:
    """If so, `after` is for `charge_plain`. A constant `is_log` leaves the other's code out."""
    if not slot:
        return False
    if is_log:
        after[0] = State(log.plain_expiry(rule, slot, now) if cost == 1 else 0, 0)
        return after.time != 0
    if slot.word != rule.word or now >= load(&rule.ends) or counter.lacks_code(rule):
        return False
    return not attempt(rule, counter.freeze(slot), now, cost, NEVER, after)


cdef inline void __fastcall charge_plain(Slot* slot, char* region, State after, bint is_log) noexcept nogil:
    if is_log:
        log.append(slot, region, after.time)
    else:
        store_pair(&slot.cell, frozen(after))


# Any algorithm, on a key that is being decided

cdef inline void __fastcall look(
    View* view, const Rule* rule, Slot* slot, char* region, uint64_t now
) noexcept nogil:
    view.rule, view.slot, view.region, view.now, view.state = rule, slot, region, now, State(0, 0)
    view.log, view.until, view.new_entry = Log(NULL, 0, 0, 0, 0, 0, 0, 0, 0, 0), 0, False
    if is_counter(rule.algorithm):
        if slot:
            view.state = counter.freeze(slot)
            if unlikely(is_foreign(view)):
                period = counter.period_in(rule, slot, region)
                view.state = bucket.converted(counter.count_in(slot), period, rule, view.state, now, ROUND_UP)
        return
    if slot:
        view.log = log.read(slot, region)
        log.expire(&view.log, now)
    view.until = log.next_expiry(rule, &view.log, now)
    view.new_entry = log.starts_entry(rule, &view.log, view.until)


cdef inline bint __fastcall is_foreign(const View* view) noexcept nogil:
    return is_bucket(view.rule.algorithm) and view.slot and counter.is_foreign(view.rule, view.slot, view.region)


cdef inline uint64_t __fastcall wait(const View* view, uint64_t cost, uint64_t max_delay, uint64_t rank) noexcept nogil:
    cdef State after
    if is_counter(view.rule.algorithm):
        return attempt(view.rule, view.state, view.now, cost, max_delay, &after)
    cdef uint64_t longest = log.wait(view.rule, &view.log, view.now, cost)
    # A place may be released at any time. A waiter hears of that, so it is told when one lapses.
    return SECOND if SECOND < longest < NEVER and view.rule.algorithm == PLACES and not rank else longest


cdef inline uint64_t __fastcall used_in(const View* view) noexcept nogil:
    return used(view.rule, view.state, view.now) if is_counter(view.rule.algorithm) else view.log.total


cdef inline uint64_t __fastcall reset_after_in(const View* view) noexcept nogil:
    if is_counter(view.rule.algorithm):
        return reset_after(view.rule, view.state, view.now)
    return saturating_sub(log.idle_at(&view.log), view.now)


cdef inline bint __fastcall must_grow(const View* view, uint64_t cost) noexcept nogil:
    """Whether charging the cost exactly takes a new block."""
    if is_counter(view.rule.algorithm):
        return cost and lacks_notes(view)
    return cost and not log.has_room(&view.log, view.new_entry, cost)


cdef inline bint __fastcall lacks_notes(const View* view) noexcept nogil:
    """A log can be charged with no new block, at its own expense, but such a bucket cannot."""
    if not is_bucket(view.rule.algorithm) or not view.slot:
        return False
    return counter.needs_notes(view.rule, view.slot, view.region, view.now) and not counter.line_in(view.slot)


cdef inline bint refund_must_grow(const View* view, const Receipt* receipt, uint64_t cost) noexcept nogil:
    if view.rule.algorithm != TOKEN_BUCKET or not view.slot or is_foreign(view):
        return False
    return not counter.notes_of(view.slot, view.region, view.now) and work_out(view, receipt, cost).needs_record


cdef inline uint64_t grown_order(const View* view) noexcept nogil:
    return MIN_ORDER if is_counter(view.rule.algorithm) else log.order_for(&view.log)


cdef inline void grow(View* view, uint64_t line) noexcept nogil:
    """Give the slot the block of `grown_order` at that line."""
    if is_counter(view.rule.algorithm):
        counter.start_notes(view.rule, view.slot, view.region, line)
    else:
        log.move(&view.log, view.region, line, grown_order(view))
        store_pair(&view.slot.cell, log.cell_of(&view.log))


cdef inline void __fastcall save_counter(View* view, State state) noexcept nogil:
    view.state = state
    if unlikely(view.slot.word != view.rule.word):
        counter.save_bucket(view.rule, view.slot, view.region, state, view.now)
    else:
        store_pair(&view.slot.cell, frozen(state))


cdef inline void __fastcall charge(View* view, uint64_t cost, Receipt* receipt) noexcept nogil:
    """Record a cost, whether or not it fits. `receipt` is blank, or NULL."""
    if not is_counter(view.rule.algorithm):
        log.charge(&view.log, view.slot, view.until, view.new_entry, cost)
        if receipt:
            receipt.alone.time = view.until
        return
    if is_bucket(view.rule.algorithm):
        save_counter(view, bucket.charged(view.rule, view.state, view.now, cost))
    else:
        save_counter(view, window.charged(view.rule, view.state, view.now, cost))
    if receipt:
        write_receipt(receipt, view.rule, view.state, view.now, cost)
        noted = counter.notes_of(view.slot, view.region, view.now)
        if noted:
            receipt.refunded, receipt.changes = noted.refunded, noted.changes


cdef inline Refund work_out(const View* view, const Receipt* receipt, uint64_t cost) noexcept nogil:
    cdef const Notes* noted = counter.notes_of(view.slot, view.region, view.now)
    return notes.work_out(view.rule, view.state, noted.refunded if noted else Tokens(0, 0), receipt, cost, view.now)


cdef inline void refund_bucket(View* view, const Receipt* receipt, uint64_t charged, uint64_t cost) noexcept nogil:
    """It gives nothing back if the refund cannot be noted."""
    cdef Notes* noted = counter.notes_of(view.slot, view.region, view.now)
    cdef uint64_t changes = noted.changes if noted else 0  # It falls only once the key has been as good as new.
    if changes > receipt.changes:
        cost = min(cost, notes.still_owed(view.rule, noted, receipt, charged, view.now))
        counter.refund_across_rates(view.rule, view.slot, noted, view.region, cost, view.now)
    elif changes == receipt.changes and not is_foreign(view):
        given = work_out(view, receipt, cost)
        if given.needs_record and noted:
            notes.note_refund(view.rule, noted, view.state, given.time)
        if (given.time.time or given.time.amount) and (noted or not given.needs_record):
            save_counter(view, bucket.minus(view.rule, view.state, given.time))


cdef inline void refund(View* view, const Receipt* receipt, uint64_t charged, uint64_t cost) noexcept nogil:
    """Give back `cost` of what a hit was charged."""
    if view.rule.algorithm == TOKEN_BUCKET:
        refund_bucket(view, receipt, charged, cost)
    elif receipt.alone.time <= view.now:
        return
    elif view.rule.algorithm == WINDOW:
        save_counter(view, window.refunded(view.state, receipt.alone.time, cost))
    else:
        log.refund(&view.log, view.slot, view.region, receipt.alone.time, cost)


cdef inline void restore(View* view, State state) noexcept nogil:
    """Set a counter's state, or add an entry of (expiry, cost) to a log."""
    if is_counter(view.rule.algorithm):
        save_counter(view, state)
    else:
        log.charge(&view.log, view.slot, view.until, view.new_entry, state.amount)


cdef inline void aim(View* view, uint64_t until) noexcept nogil:
    """Make a log's next charge expire no sooner than that."""
    view.until = max(until, view.until)
    view.new_entry = log.starts_entry(view.rule, &view.log, view.until)


# What the table needs to know of a slot: its idle time, its block's size, and how to clear, copy, convert and check it

cdef inline uint64_t __fastcall idle_at(uint64_t algorithm, const Slot* slot, char* region) noexcept nogil:
    """From when the slot is as good as new; 0 if it is blank."""
    cdef State state = unpack(load_pair(&slot.cell))
    if not is_counter(algorithm):
        return slot.word if slot.cell.high else 0
    if not is_bucket(algorithm):
        return state.time
    if unlikely(counter.line_in(slot)):
        return max(bucket.idle_at(state), (<Notes*>block_at(region, counter.line_in(slot))).matter_until)
    return bucket.idle_at(state)


cdef inline void __fastcall freeze(uint64_t algorithm, Slot* slot) noexcept nogil:
    if is_counter(algorithm):
        counter.freeze(slot)


cdef inline void clear(uint64_t algorithm, Slot* slot, char* region) noexcept nogil:
    """A log keeps its ring, so that a sweep sees the memory."""
    cdef Log blank
    if is_counter(algorithm):
        counter.freeze(slot)
        journal.commit(region, slot, counter.with_line(slot.word, 0), Pair(0, 0), NULL, 0)
    else:
        blank = log.read(slot, region)
        log.empty(&blank)
        store_pair(&slot.cell, log.cell_of(&blank))


cdef inline uint64_t __fastcall block_order(uint64_t algorithm, const Slot* slot) noexcept nogil:
    if is_counter(algorithm):
        return MIN_ORDER if counter.line_in(slot) else 0
    return log.read(slot, NULL).order


cdef inline uint64_t least_order(uint64_t algorithm, const Slot* slot, char* region, uint64_t now) noexcept nogil:
    """Of a block that holds all that still counts."""
    if is_counter(algorithm):
        return block_order(algorithm, slot)
    cdef Log current = log.read(slot, region)
    log.expire(&current, now)
    return min(current.order, log.order_for(&current)) if current.entries else 0


cdef inline bint can_shrink(uint64_t algorithm) noexcept nogil:
    """Whether a copy can make do with less than `least_order`, at the key's expense."""
    return not is_counter(algorithm)


cdef inline void copy_block(
    uint64_t algorithm, Slot* slot, char* source, char* region, uint64_t line, uint64_t order, uint64_t now
) noexcept nogil:
    """`slot` is a copy in `region` of one whose block is in `source`. Give it the block at that line."""
    cdef Log moved
    if is_counter(algorithm):
        if order:
            (<Notes*>block_at(region, line))[0] = (<Notes*>block_at(source, counter.line_in(slot)))[0]
        slot.word = counter.with_line(slot.word, line)
    else:
        moved = log.read(slot, source)
        if order < moved.order:
            log.expire(&moved, now)
        log.move(&moved, region, line, order)
        slot.cell = log.cell_of(&moved)


cdef inline void convert(const Rule* new, uint64_t old_period, Slot* slot, char* region) noexcept nogil:
    """Carry the slot across an update, as of the instant of that. It is safe to repeat."""
    if is_bucket(new.algorithm):
        counter.convert_bucket(new, old_period, slot, region)
    elif is_counter(new.algorithm):
        state = counter.freeze(slot)
        store_pair(&slot.cell, frozen(State(min(state.time, new.cut), state.amount)))
    else:
        log.convert(new, slot, region)


cdef inline bint is_sound(uint64_t algorithm, const Slot* slot, uint64_t heap_start, uint64_t heap_top) noexcept nogil:
    """Whether using the slot stays within the heap between those offsets."""
    cdef Log stored = log.read(slot, NULL)
    cdef uint64_t start = 64 * (counter.line_in(slot) if is_counter(algorithm) else stored.line)
    cdef uint64_t size = block_bytes(block_order(algorithm, slot))
    if not (is_bucket(algorithm) or (slot.word == 0 if is_counter(algorithm) else log.is_sound(&stored))):
        return False
    return not size or heap_start <= start <= start + size <= heap_top
