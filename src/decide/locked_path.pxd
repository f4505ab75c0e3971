"""Deciding any hit, under its shard's lock."""

from libc.stdint cimport uint64_t

from algorithms cimport counter, log as logs
from algorithms.rules cimport LOG, Rule, State
from base.arithmetic cimport SECOND, saturating_sub
from base.atomics cimport unlikely
from decide cimport locked_keys
from decide.locked_keys cimport LockedKeys
from decide.outcomes cimport ALLOWED, REFUSED, UNDECIDED, Outcome, Request, Verdict, describe_counter, describe_log
from table.locks cimport Caller
from table.rebuild cimport DONE, FAILED, FULL, Status
from table.shards cimport Region, Table


cdef inline Verdict decide(Table* table, Request request, Outcome* outcome, Caller* caller) noexcept nogil:
    """Check every policy, then charge every policy."""
    cdef LockedKeys locked
    cdef uint64_t policy, wait, longest = 0, blocker = 0, delay = 0
    cdef Status room = DONE
    cdef const Rule* rule
    cdef State state, after
    if not locked_keys.enter(table, &locked, request.fingerprint, request.reading, caller):
        return UNDECIDED
    for policy in range(table.policy_count):
        rule = &locked.rules[policy]
        if rule.algorithm == LOG:
            wait = logs.wait(rule, &locked.rings[policy], locked.now, request.costs[policy])
        else:
            state = locked_keys.state_of(&locked, policy)
            wait = counter.attempt_within(rule, state, locked.now, request.costs[policy], request.max_delay, &after)
            delay = max(delay, counter.delay(rule, state, locked.now))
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
    if locked.rules[policy].algorithm == LOG:
        describe_log(outcome, &locked.rules[policy], &locked.rings[policy], locked.now)
    else:
        describe_counter(outcome, &locked.rules[policy], locked_keys.state_of(locked, policy), locked.now)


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
    outcome.remaining = 0
    outcome.wait = outcome.reset_after = (saturating_sub(region.room_at, locked.now) if region else 0) or SECOND
