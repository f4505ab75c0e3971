"""Changing what keys owe, other than by a hit: settle, reset and clear."""

from libc.stdint cimport uint64_t

cimport census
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
from rebuild cimport DONE, FAILED, FULL, OUTDATED, Status
from rules cimport LOG, State
from visit cimport Seat, Visit


cdef struct Charge:  # an admitted hit
    uint64_t fingerprint
    uint64_t version  # of the numbers that its marks are in
    const uint64_t* costs
    const State* marks


cdef inline Status settle(Table* table, Charge hit, const uint64_t* costs, Caller* caller) noexcept nogil:
    """Unless it is DONE, nothing has changed."""
    cdef Visit visit
    if not visits.enter(table, &visit, hit.fingerprint, 0, caller):
        return FAILED
    cdef Status status = correct(table, &visit, hit, costs, caller) if visit.version == hit.version else OUTDATED
    visits.leave(table, &visit)
    return status


cdef inline Status correct(
    Table* table, Visit* visit, Charge hit, const uint64_t* costs, Caller* caller
) noexcept nogil:
    cdef uint64_t more[MAX_POLICIES]
    cdef uint64_t policy
    for policy in range(table.width):
        more[policy] = excess(costs[policy], hit.costs[policy]) if visit.rules[policy].count else 0
    cdef Status room = visits.reserve(table, visit, more, True, caller)
    if room == FAILED or (room == FULL and not table.admit_when_full):
        return room
    for policy in range(table.width):
        visits.charge(visit, policy, more[policy])
    for policy in range(table.width):
        if costs[policy] < hit.costs[policy]:
            refund(visit, policy, hit.marks[policy], hit.costs[policy] - costs[policy])
    if is_counted(table, visit) and census.idle_at(table, &visit.seats[0].shard, visit.seats[0].slot) <= visit.now:
        forget(table, visit)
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


cdef inline bint reset(Table* table, uint64_t fingerprint, Caller* caller) noexcept nogil:
    cdef Visit visit
    if not visits.enter(table, &visit, fingerprint, 0, caller):
        return False
    if is_counted(table, &visit):
        forget(table, &visit)
    visits.leave(table, &visit)
    return True


cdef inline bint is_counted(const Table* table, const Visit* visit) noexcept nogil:
    return table.has_keys and visit.seats[0].slot and not visit.seats[0].slot.forgotten


cdef inline void forget(const Table* table, Visit* visit) noexcept nogil:
    cdef Seat* seat = &visit.seats[0]
    cdef uint64_t policy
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
        region.room_at = visit.now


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
