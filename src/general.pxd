"""Deciding any hit, under its shard's lock."""

from libc.stdint cimport uint64_t

cimport counter
cimport hitlog
cimport visit as visits
from arithmetic cimport SECOND, excess
from atomics cimport unlikely
from layout cimport Region, Table
from locks cimport Caller
from outcomes cimport ALLOWED, REFUSED, UNDECIDED, Outcome, Request, Verdict, describe_counter, describe_log
from rebuild cimport DONE, FAILED, FULL, Status
from rules cimport LOG, Rule, State
from visit cimport Visit


cdef inline Verdict decide(Table* table, Request request, Outcome* outcome, Caller* caller) noexcept nogil:
    """Check every policy, then charge every policy."""
    cdef Visit visit
    cdef uint64_t policy, wait, longest = 0, blocker = 0, delay = 0
    cdef Status room = DONE
    cdef const Rule* rule
    cdef State state, after
    if not visits.enter(table, &visit, request.fingerprint, request.reading, caller):
        return UNDECIDED
    for policy in range(table.width):
        rule = &visit.rules[policy]
        if rule.kind == LOG:
            wait = hitlog.wait(rule, &visit.rings[policy], visit.now, request.costs[policy])
        else:
            state = visits.state_of(&visit, policy)
            wait = counter.attempt_within(rule, state, visit.now, request.costs[policy], request.max_delay, &after)
            delay = max(delay, counter.delay(rule, state, visit.now))
        if wait > longest:
            longest, blocker = wait, policy
    if not longest and unlikely(not visits.is_ready(table, &visit, request.costs)):
        room = visits.reserve(table, &visit, request.costs, request.consume, caller)
    cdef bint allowed = not longest and (room == DONE or (room == FULL and table.admit_when_full))
    if allowed and request.consume:
        for policy in range(table.width):
            state = visits.charge(&visit, policy, request.costs[policy])
            if outcome:
                outcome.marks[policy] = state
    if outcome:
        outcome.wait, outcome.delay, outcome.version = longest, delay if allowed else 0, visit.version
        if allowed:
            describe_scarcest(outcome, table, &visit)
        elif longest:
            describe(outcome, &visit, blocker)
        else:
            describe_full(outcome, &visit)
    visits.leave(table, &visit)
    return ALLOWED if allowed else UNDECIDED if room == FAILED else REFUSED


cdef inline void describe(Outcome* outcome, Visit* visit, uint64_t policy) noexcept nogil:
    outcome.policy = policy
    if visit.rules[policy].kind == LOG:
        describe_log(outcome, &visit.rules[policy], &visit.rings[policy], visit.now)
    else:
        describe_counter(outcome, &visit.rules[policy], visits.state_of(visit, policy), visit.now)


cdef inline void describe_scarcest(Outcome* outcome, const Table* table, Visit* visit) noexcept nogil:
    cdef uint64_t policy
    cdef Outcome other = outcome[0]
    describe(outcome, visit, 0)
    for policy in range(1, table.width):
        describe(&other, visit, policy)
        if other.remaining < outcome.remaining:
            outcome[0] = other


cdef inline void describe_full(Outcome* outcome, Visit* visit) noexcept nogil:
    """No policy refused, so the wait is an estimate of when there will be room."""
    cdef uint64_t policy = 0
    cdef Region* region = visit.seats[visit.first].shard.region
    while visit.rules[policy].site_wide != visit.first:
        policy += 1
    describe(outcome, visit, policy)
    outcome.remaining = 0
    outcome.wait = outcome.reset_after = (excess(region.room_at, visit.now) if region else 0) or SECOND
