"""The one file that dispatches on a policy's algorithm.

A bucket or a window is a counter, whose whole state fits one compare-and-swap. A slot may also own one block on its
region's heap: a log's ring, or a bucket's refunds.
"""

from libc.stdint cimport uint64_t

from algorithms cimport bucket, counter, journal, log, refunds, window
from algorithms.bucket cimport ROUND_DOWN, ROUND_UP
from algorithms.counter cimport PERIOD_SHIFT
from algorithms.log cimport Log
from algorithms.refunds cimport Refund, Refunds
from algorithms.rules cimport (
    LEAKY_BUCKET, LOG, MIN_ORDER, TOKEN_BUCKET, WINDOW, Receipt, Rule, Slot, State, Tokens, block_at, block_bytes,
    frozen, unpack,
)
from base.arithmetic cimport NEVER, saturating_sub
from base.atomics cimport Pair, load_pair, store, store_pair, unlikely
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
    return algorithm != LOG


cdef inline bint __fastcall is_bucket(uint64_t algorithm) noexcept nogil:
    return algorithm < WINDOW


cdef inline bint is_known(uint64_t algorithm) noexcept nogil:
    return algorithm <= LOG


cdef inline void prepare(Rule* rule) noexcept nogil:
    """Work out the fields that follow from the policy's numbers."""
    rule.word = counter.rate_word(rule.count, rule.updates) if is_bucket(rule.algorithm) else 0
    rule.salt = rule.updates + (fingerprint.stir(rule.count) if is_bucket(rule.algorithm) else 0)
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
    elif cost and rule.algorithm == WINDOW:
        receipt.alone = after


cdef inline void convert_receipt(const Rule* old, const Rule* new, Receipt* receipt) noexcept nogil:
    """Carry it across an update."""
    if not is_bucket(new.algorithm):
        receipt.alone = window.converted(new, receipt.alone, new.since)
    elif old.count != new.count or old.period != new.period:
        receipt.alone = bucket.converted(old.count, old.period, new, receipt.alone, new.since, ROUND_DOWN)
        receipt.after, receipt.refunded = State(0, 0), Tokens(0, 0)


# The commonest hit on a log, which needs no View

cdef inline uint64_t __fastcall plain_expiry(
    const Rule* rule, const Slot* slot, uint64_t now, uint64_t cost
) noexcept nogil:
    return log.plain_expiry(rule, slot, now) if slot and cost == 1 and not is_counter(rule.algorithm) else 0


cdef inline void __fastcall append(Slot* slot, char* region, uint64_t until) noexcept nogil:
    log.append(slot, region, until)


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
                view.state = bucket.converted(counter.count_in(slot), rule.period, rule, view.state, now, ROUND_UP)
        return
    if slot:
        view.log = log.read(slot, region)
        log.expire(&view.log, now)
    view.until = log.next_expiry(rule, &view.log, now)
    view.new_entry = log.starts_entry(rule, &view.log, view.until)


cdef inline bint __fastcall is_foreign(const View* view) noexcept nogil:
    """Whether the slot is a bucket's, and was last written by a caller with another count."""
    return is_bucket(view.rule.algorithm) and view.slot and counter.count_in(view.slot) != view.rule.count


cdef inline uint64_t __fastcall wait(const View* view, uint64_t cost, uint64_t max_delay) noexcept nogil:
    cdef State after
    if is_counter(view.rule.algorithm):
        return attempt(view.rule, view.state, view.now, cost, max_delay, &after)
    return log.wait(view.rule, &view.log, view.now, cost)


cdef inline uint64_t __fastcall used_in(const View* view) noexcept nogil:
    return used(view.rule, view.state, view.now) if is_counter(view.rule.algorithm) else view.log.total


cdef inline uint64_t __fastcall reset_after_in(const View* view) noexcept nogil:
    if is_counter(view.rule.algorithm):
        return reset_after(view.rule, view.state, view.now)
    return saturating_sub(log.idle_at(&view.log), view.now)


cdef inline bint __fastcall must_grow(const View* view, uint64_t cost) noexcept nogil:
    """Whether charging the cost exactly takes a new block."""
    return cost and not is_counter(view.rule.algorithm) and not log.has_room(&view.log, view.new_entry, cost)


cdef inline bint refund_must_grow(const View* view, const Receipt* receipt, uint64_t cost) noexcept nogil:
    if view.rule.algorithm != TOKEN_BUCKET or not view.slot or is_foreign(view):
        return False
    return not counter.refunds_of(view.slot, view.region, view.now) and work_out(view, receipt, cost).needs_record


cdef inline uint64_t grown_order(const View* view) noexcept nogil:
    return MIN_ORDER if is_counter(view.rule.algorithm) else log.order_for(&view.log)


cdef inline void grow(View* view, uint64_t line) noexcept nogil:
    """Give the slot the block of `grown_order` at that line."""
    if is_counter(view.rule.algorithm):
        (<Refunds*>block_at(view.region, line))[0] = Refunds(Tokens(0, 0), 0)
        store(&view.slot.word, counter.with_line(view.slot.word, line))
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
        receipt.refunded = refunded(view.slot, view.region, view.now)


cdef inline Tokens refunded(const Slot* slot, char* region, uint64_t now) noexcept nogil:
    cdef const Refunds* recorded = counter.refunds_of(slot, region, now)
    return recorded.total if recorded else Tokens(0, 0)


cdef inline Refund work_out(const View* view, const Receipt* receipt, uint64_t cost) noexcept nogil:
    return refunds.work_out(view.rule, view.state, refunded(view.slot, view.region, view.now), receipt, cost, view.now)


cdef inline void refund(View* view, const Receipt* receipt, uint64_t cost) noexcept nogil:
    """A bucket gives nothing back if another rate has used it since, or if the refund cannot be recorded."""
    cdef Refund given
    cdef Refunds* recorded
    if not view.slot or is_foreign(view):
        return
    if view.rule.algorithm == TOKEN_BUCKET:
        given, recorded = work_out(view, receipt, cost), counter.refunds_of(view.slot, view.region, view.now)
        if given.needs_record and recorded:
            refunds.record(view.rule, recorded, view.state, given.time)
        if (given.time.time or given.time.amount) and (recorded or not given.needs_record):
            save_counter(view, bucket.minus(view.rule, view.state, given.time))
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
        return max(bucket.idle_at(state), (<Refunds*>block_at(region, counter.line_in(slot))).matter_until)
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
            (<Refunds*>block_at(region, line))[0] = (<Refunds*>block_at(source, counter.line_in(slot)))[0]
        slot.word = counter.with_line(slot.word, line)
    else:
        moved = log.read(slot, source)
        if order < moved.order:
            log.expire(&moved, now)
        log.move(&moved, region, line, order)
        slot.cell = log.cell_of(&moved)


cdef inline void convert(const Rule* new, uint64_t old_period, Slot* slot, char* region) noexcept nogil:
    """Carry the slot across an update, as of the instant of that. It is safe to repeat."""
    if not is_counter(new.algorithm):
        log.convert(new, slot, region)
        return
    cdef State state = counter.freeze(slot)
    cdef uint64_t word = new.word, old_count = counter.count_in(slot)
    if not is_bucket(new.algorithm):
        store_pair(&slot.cell, frozen(window.converted(new, state, new.since)))
    elif slot.word >> PERIOD_SHIFT != new.word >> PERIOD_SHIFT:
        if old_count == new.count and old_period == new.period:
            word = counter.with_line(word, counter.line_in(slot))
        else:
            state = bucket.converted(old_count, old_period, new, state, new.since, ROUND_UP)
        journal.commit(region, slot, word, frozen(state), NULL, 0)


cdef inline bint is_sound(uint64_t algorithm, const Slot* slot, uint64_t heap_start, uint64_t heap_top) noexcept nogil:
    """Whether using the slot stays within the heap between those offsets."""
    cdef Log stored = log.read(slot, NULL)
    cdef uint64_t start = 64 * (counter.line_in(slot) if is_counter(algorithm) else stored.line)
    cdef uint64_t size = block_bytes(block_order(algorithm, slot))
    if not (is_bucket(algorithm) or (slot.word == 0 if is_counter(algorithm) else log.is_sound(&stored))):
        return False
    return not size or heap_start <= start <= start + size <= heap_top
