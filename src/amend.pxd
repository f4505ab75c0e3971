"""Changing what keys owe, other than by a hit: settle, reset and clear."""

from libc.stdint cimport uint64_t

cimport counter
cimport hitlog
cimport locks
cimport rebuild
cimport visit as visits
from arithmetic cimport excess
from atomics cimport store
from census cimport SAMPLE_KEYS
from layout cimport MAX_POLICIES, Region, Shard, Table, shard_at
from locks cimport Caller
from rebuild cimport DONE, STALLED, Status
from rules cimport LOG, State
from visit cimport Seat, Visit


cdef inline Status settle(
    Table* table, Visit* visit, const uint64_t* charged, const State* marks, const uint64_t* costs, Caller* caller
) noexcept nogil:
    """The marks must be in the visit's version of the numbers."""
    cdef uint64_t more[MAX_POLICIES]
    cdef uint64_t policy
    for policy in range(table.width):
        more[policy] = excess(costs[policy], charged[policy]) if visit.rules[policy].count else 0
    if visits.reserve(table, visit, more, True, caller) == STALLED:
        return STALLED
    for policy in range(table.width):
        visits.charge(visit, policy, more[policy])
    for policy in range(table.width):
        if costs[policy] < charged[policy]:
            refund(visit, policy, marks[policy], charged[policy] - costs[policy])
    return DONE


cdef inline void refund(Visit* visit, uint64_t policy, State mark, uint64_t cost) noexcept nogil:
    cdef State state
    if not visits.seat_of(visit, policy).slot or counter.idle_at(&visit.rules[policy], mark) <= visit.now:
        return
    if visit.rules[policy].kind == LOG:
        hitlog.refund(visits.log_of(visit, policy), &visit.rings[policy], mark.time, cost)
    else:
        state = visits.state_of(visit, policy)
        visits.set_state(visit, policy, counter.refunded(&visit.rules[policy], state, visit.now, mark, cost))


cdef inline void reset(Table* table, Visit* visit) noexcept nogil:
    cdef Seat* seat = &visit.seats[0]
    cdef uint64_t policy
    if not table.has_keys or not seat.slot or seat.slot.forgotten:
        return
    for policy in range(table.width):
        if visit.rules[policy].site_wide:
            continue
        if visit.rules[policy].kind == LOG:
            hitlog.forget(visits.log_of(visit, policy))
        else:
            visits.set_state(visit, policy, State(0, 0))
    cdef Region* region = seat.shard.region
    region.forgotten += 1
    store(&seat.slot.forgotten, True)
    if region.forgotten * SAMPLE_KEYS >= region.keys:
        rebuild.schedule(region, visit.now, visit.now)


cdef inline bint clear(Table* table, Caller* caller) noexcept nogil:
    cdef uint64_t index
    cdef Shard shard
    cdef Status status
    for index in range(table.shards + 1):
        if not locks.acquire(table, &table.locks[index], caller):
            return False
        shard = shard_at(table, index)
        status = rebuild.empty(table, &shard, caller) if shard.region else DONE
        locks.release(&table.locks[index])
        if status != DONE:
            return False
    return True
