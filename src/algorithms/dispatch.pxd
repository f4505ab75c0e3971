"""The one file that dispatches on a policy's algorithm.

A key has a cell for each policy. A bucket or a window is a counter, whose whole state fits its cell and so one
compare-and-swap. A log's cell points to a ring on its region's heap; `base` is that region.
"""

from libc.stdint cimport uint64_t

from algorithms cimport bucket, log, window
from algorithms.log cimport Entry, Log, Ring
from algorithms.rules cimport LEAKY_BUCKET, LIVE, LOG, TOKEN_BUCKET, WINDOW, Rule, State, pack, tag_in, unpack
from base.arithmetic cimport NEVER, saturating_sub
from base.atomics cimport Pair, load_pair, store, store_pair, unlikely


cdef enum:
    FIRST_HEAP_BYTES = 16 << log.MIN_ORDER  # that a new key takes for each policy that is not a counter


cdef struct View:  # one key's state under one policy, while its shard's lock is held
    const Rule* rule
    Pair* cell  # NULL for a new key
    uint64_t now
    Ring ring
    Entry blank  # the ring of a new key
    uint64_t expiry  # of a hit made now; `growth` sets it


cdef inline bint is_counter(const Rule* rule) noexcept nogil:
    return rule.algorithm != LOG


cdef inline bint is_bucket(const Rule* rule) noexcept nogil:
    return rule.algorithm < WINDOW


cdef inline bint prepare(Rule* rule) noexcept nogil:
    """Work out the fields that follow from the policy's numbers. Returns whether the algorithm is known."""
    if is_bucket(rule) and rule.count:
        bucket.prepare(rule)
    elif rule.segments:
        rule.step.time = rule.period // rule.segments
    return rule.algorithm <= LOG


# Counters, as functions of their state


cdef inline State charged(const Rule* rule, State state, uint64_t now, uint64_t cost) noexcept nogil:
    if is_bucket(rule):
        return bucket.charged(rule, state, now, cost)
    return window.charged(rule, state, now, cost)


cdef inline uint64_t __fastcall attempt(
    const Rule* rule, State state, uint64_t now, uint64_t cost, State* after
) noexcept nogil:
    """How long until `cost` fits. If that is 0, `after` is the state with the cost charged."""
    after[0] = state
    if unlikely(cost == 0 or cost > rule.limit):
        return NEVER if cost else 0
    if is_bucket(rule):
        return bucket.attempt(rule, state, now, cost, after)
    return window.attempt(rule, state, now, cost, after)


cdef inline uint64_t used(const Rule* rule, State state, uint64_t now) noexcept nogil:
    return bucket.used(rule, state, now) if is_bucket(rule) else window.used(state, now)


cdef inline uint64_t idle_at(const Rule* rule, State state) noexcept nogil:
    return bucket.idle_at(state) if is_bucket(rule) else state.time


cdef inline uint64_t reset_after(const Rule* rule, State state, uint64_t now) noexcept nogil:
    return saturating_sub(bucket.idle_at(state), now) if is_bucket(rule) else window.reset_after(rule, state, now)


cdef inline uint64_t delay(const Rule* rule, State state, uint64_t now) noexcept nogil:
    return reset_after(rule, state, now) if rule.algorithm == LEAKY_BUCKET else 0


cdef inline uint64_t __fastcall attempt_within(
    const Rule* rule, State state, uint64_t now, uint64_t cost, uint64_t max_delay, State* after
) noexcept nogil:
    """As `attempt`, but a delay over `max_delay` must be waited out first."""
    cdef uint64_t wait = attempt(rule, state, now, cost, after), held = delay(rule, state, now)
    return max(wait, held) if held > max_delay else wait


cdef inline State receipt(const Rule* rule, State after, uint64_t now, uint64_t cost) noexcept nogil:
    """What a refund will need to know of an admitted hit. Its time is when the hit stops counting."""
    if cost == 0 or rule.algorithm == LEAKY_BUCKET:
        return State(0, 0)
    return bucket.charged(rule, State(0, 0), now, cost) if rule.algorithm == TOKEN_BUCKET else after


cdef inline State refunded(const Rule* rule, State state, uint64_t now, State receipt, uint64_t cost) noexcept nogil:
    if is_bucket(rule):
        return bucket.refunded(rule, state, now, receipt, cost)
    return window.refunded(state, receipt, cost)


cdef inline State converted(const Rule* old, const Rule* new, State state, uint64_t now, bint round_up) noexcept nogil:
    """A state, or the receipt of a hit under any algorithm, carried across an update made at `now`."""
    if is_bucket(new):
        return bucket.converted(old, new, state, now, round_up)
    return window.converted(new, state, now)


# Any algorithm, on a key that is being decided

cdef inline void __fastcall look(View* view, const Rule* rule, Pair* cell, char* base, uint64_t now) noexcept nogil:
    view.rule, view.cell, view.now, view.blank = rule, cell, now, Entry(0, 0)
    view.ring = log.view_at(<Log*>cell, base, now) if cell and not is_counter(rule) else Ring(&view.blank, 0, 0, 0)


cdef inline State state_in(const View* view) noexcept nogil:
    return unpack(load_pair(view.cell)) if view.cell else State(0, 0)


cdef inline uint64_t __fastcall wait(const View* view, uint64_t cost, uint64_t max_delay) noexcept nogil:
    cdef State after
    if is_counter(view.rule):
        return attempt_within(view.rule, state_in(view), view.now, cost, max_delay, &after)
    return log.wait(view.rule, &view.ring, view.now, cost)


cdef inline uint64_t __fastcall growth(View* view, uint64_t cost, uint64_t since) noexcept nogil:
    """The heap bytes that charging the cost needs first. `since` is when the rule began."""
    if is_counter(view.rule) or not cost or not view.cell:
        return 0
    view.expiry = log.next_expiry(view.rule, &view.ring, view.now, since)
    return 2 * heap_bytes(view.rule, view.cell) if unlikely(log.must_grow(&view.ring, view.expiry)) else 0


cdef inline void grow(const View* view, char* base, uint64_t* heap_top) noexcept nogil:
    cdef uint64_t order = log.order(<Log*>view.cell) + 1
    log.move(<Log*>view.cell, &view.ring, base, take_heap(heap_top, order), order)


cdef inline State __fastcall charge(View* view, uint64_t cost, uint64_t tag) noexcept nogil:
    """Record a cost, whether or not it fits, and return its receipt. `growth` must have been called."""
    if not is_counter(view.rule):
        log.charge(<Log*>view.cell, &view.ring, view.expiry, cost)
        return State(view.expiry, 0)
    cdef State after = charged(view.rule, state_in(view), view.now, cost)
    store_pair(view.cell, pack(after, tag))
    return receipt(view.rule, after, view.now, cost)


cdef inline void refund(View* view, State receipt, uint64_t cost, uint64_t tag) noexcept nogil:
    if not view.cell or idle_at(view.rule, receipt) <= view.now:
        return
    if is_counter(view.rule):
        store_pair(view.cell, pack(refunded(view.rule, state_in(view), view.now, receipt, cost), tag))
    else:
        log.refund(<Log*>view.cell, &view.ring, receipt.time, cost)


cdef inline void forget(const View* view, uint64_t tag) noexcept nogil:
    if is_counter(view.rule):
        store_pair(view.cell, pack(State(0, 0), tag))
    else:
        log.forget(<Log*>view.cell)


cdef inline uint64_t __fastcall used_in(const View* view) noexcept nogil:
    return used(view.rule, state_in(view), view.now) if is_counter(view.rule) else log.used(&view.ring)


cdef inline uint64_t __fastcall reset_after_in(const View* view) noexcept nogil:
    if is_counter(view.rule):
        return reset_after(view.rule, state_in(view), view.now)
    return saturating_sub(log.idle_at(&view.ring), view.now)


# What the table needs to know of a cell: its size, its idle time, and how to make, copy and check it

cdef inline uint64_t heap_bytes(const Rule* rule, const Pair* cell) noexcept nogil:
    return 0 if is_counter(rule) else log.ring_bytes(log.order(<Log*>cell))


cdef inline uint64_t cell_idle_at(const Rule* rule, const Pair* cell, char* base) noexcept nogil:
    if is_counter(rule):
        return idle_at(rule, unpack(load_pair(cell)))
    cdef Ring ring = log.view(<Log*>cell, base)
    return log.idle_at(&ring)


cdef inline uint64_t take_heap(uint64_t* heap_top, uint64_t order) noexcept nogil:
    store(heap_top, heap_top[0] + log.ring_bytes(order))
    return heap_top[0] - log.ring_bytes(order)


cdef inline void create(const Rule* rule, Pair* cell, char* base, uint64_t* heap_top) noexcept nogil:
    """Finish a blank cell."""
    if not is_counter(rule):
        log.create(<Log*>cell, base, take_heap(heap_top, log.MIN_ORDER))


cdef inline uint64_t heap_bytes_of_copy(const View* view, bint roomy) noexcept nogil:
    return 0 if is_counter(view.rule) else log.ring_bytes(order_of_copy(view, roomy))


cdef inline uint64_t order_of_copy(const View* view, bint roomy) noexcept nogil:
    return log.order_for_copy(view.rule, <Log*>view.cell, &view.ring, roomy)


cdef inline void copy(
    const View* view, Pair* target, char* base, uint64_t* heap_top, uint64_t tag, bint roomy
) noexcept nogil:
    if is_counter(view.rule):
        target[0] = pack(state_in(view), tag)
        return
    cdef uint64_t order = order_of_copy(view, roomy)
    log.move(<Log*>target, &view.ring, base, take_heap(heap_top, order), order)


cdef inline void convert(
    const Rule* old, const Rule* new, Pair* cell, char* base, uint64_t now, uint64_t tag
) noexcept nogil:
    """Safe to repeat: a counter's tag shows that it has been done."""
    if not is_counter(new):
        log.convert(new, <Log*>cell, base, now)
    elif tag_in(load_pair(cell)) % LIVE != tag:
        store_pair(cell, pack(converted(old, new, unpack(cell[0]), now, round_up=True), tag))


cdef inline bint is_sound(const Rule* rule, const Pair* cell, char* base, uint64_t start, uint64_t end) noexcept nogil:
    """Whether using the cell stays within the heap between those offsets."""
    return is_counter(rule) or log.is_sound(<Log*>cell, base, start, end)
