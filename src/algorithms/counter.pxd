"""Buckets and windows behind one set of verbs: the algorithms whose whole state fits one compare-and-swap."""

from libc.stdint cimport uint64_t

from algorithms cimport bucket, window
from algorithms.rules cimport LEAKY_BUCKET, TOKEN_BUCKET, WINDOW, Rule, State
from base.arithmetic cimport NEVER, saturating_sub
from base.atomics cimport unlikely


cdef inline bint is_bucket(const Rule* rule) noexcept nogil:
    return rule.algorithm < WINDOW


cdef inline void prepare(Rule* rule) noexcept nogil:
    """Work out the fields that follow from the policy's numbers."""
    if is_bucket(rule) and rule.count:
        bucket.prepare(rule)
    elif rule.segments:
        rule.step.time = rule.period // rule.segments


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
