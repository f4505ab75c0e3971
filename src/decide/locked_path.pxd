"""Deciding any hit, under its shard's lock."""

from libc.stdint cimport uint64_t

from algorithms cimport dispatch
from algorithms.dispatch cimport View
from algorithms.rules cimport State
from base.arithmetic cimport SECOND, saturating_sub
from base.atomics cimport unlikely
from decide cimport locked_keys, outcomes
from decide.locked_keys cimport LockedKeys
from decide.outcomes cimport ALLOWED, REFUSED, STORE_FULL, UNDECIDED, Outcome, Request, Verdict
from table.file_format cimport Region
from table.locks cimport Caller
from table.rebuild cimport DONE, FAILED, FULL, Status
from table.shards cimport Table


cdef inline Verdict decide(Table* table, Request request, Outcome* outcome, Caller* caller) noexcept nogil:
    """Check every policy, then charge every policy."""
    cdef LockedKeys locked
    cdef uint64_t policy, wait, longest = 0, blocker = 0, delay = 0
    cdef Status room = DONE
    cdef const View* view
    cdef State state
    if not locked_keys.enter(table, &locked, request.fingerprint, request.reading, caller):
        return UNDECIDED
    for policy in range(table.policy_count):
        view = &locked.views[policy]
        wait = dispatch.wait(view, request.costs[policy], request.max_delay)
        if outcome:
            delay = max(delay, dispatch.delay(view.rule, dispatch.state_in(view), locked.now))
        if wait > longest:
            longest, blocker = wait, policy
    if not longest and unlikely(not locked_keys.is_ready(table, &locked, request.costs)):
        room = locked_keys.reserve(table, &locked, request.costs, request.consume, caller)
    cdef bint allowed = not longest and (room == DONE or (room == FULL and table.admit_when_full))
    if allowed and request.consume:
        for policy in range(table.policy_count):
            state = locked_keys.charge(&locked, policy, request.costs[policy])
            if outcome:
                outcome.receipts[policy] = state
    if outcome:
        outcome.wait, outcome.delay, outcome.version = longest, delay if allowed else 0, locked.version
        if allowed:
            describe_scarcest(outcome, table, &locked)
        elif longest:
            describe(outcome, &locked, blocker)
        else:
            describe_full(outcome, &locked)
    locked_keys.leave(table, &locked)
    return ALLOWED if allowed else UNDECIDED if room == FAILED else REFUSED


cdef inline void describe(Outcome* outcome, LockedKeys* locked, uint64_t policy) noexcept nogil:
    outcome.policy = policy
    outcomes.describe(outcome, &locked.views[policy])


cdef inline void describe_scarcest(Outcome* outcome, const Table* table, LockedKeys* locked) noexcept nogil:
    cdef uint64_t policy
    cdef Outcome other = outcome[0]
    describe(outcome, locked, 0)
    for policy in range(1, table.policy_count):
        describe(&other, locked, policy)
        if other.remaining < outcome.remaining:
            outcome[0] = other


cdef inline void describe_full(Outcome* outcome, LockedKeys* locked) noexcept nogil:
    """No policy refused, so the wait is an estimate of when there will be room."""
    cdef uint64_t policy = 0
    cdef Region* region = locked.keys[locked.first].shard.region
    while locked.rules[policy].is_global != locked.first:
        policy += 1
    describe(outcome, locked, policy)
    outcome.remaining, outcome.reason = 0, STORE_FULL
    outcome.wait = outcome.reset_after = (saturating_sub(region.room_at, locked.now) if region else 0) or SECOND
