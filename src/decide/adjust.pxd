"""Changing what keys owe, other than by a hit: settle, reset and clear."""

from libc.stdint cimport uint64_t

from algorithms cimport dispatch
from algorithms.rules cimport State
from base.arithmetic cimport saturating_sub
from base.atomics cimport store
from decide cimport locked_keys
from decide.locked_keys cimport KeySlot, LockedKeys
from table cimport locks, rebuild, sizing
from table.file_format cimport MAX_POLICIES, Region
from table.locks cimport Caller
from table.rebuild cimport DONE, FAILED, FULL, OUTDATED, Status
from table.shards cimport Shard, Table, shard_at
from table.sizing cimport SAMPLE_KEYS


cdef struct AdmittedHit:  # an admitted hit
    uint64_t fingerprint
    uint64_t version  # of the numbers that its receipts are in
    const uint64_t* costs
    const State* receipts


cdef inline Status settle(Table* table, AdmittedHit hit, const uint64_t* costs, Caller* caller) noexcept nogil:
    """Unless it is DONE, nothing has changed."""
    cdef LockedKeys locked
    if not locked_keys.enter(table, &locked, hit.fingerprint, 0, caller):
        return FAILED
    cdef Status status = correct(table, &locked, hit, costs, caller) if locked.version == hit.version else OUTDATED
    locked_keys.leave(table, &locked)
    return status


cdef inline Status correct(
    Table* table, LockedKeys* locked, AdmittedHit hit, const uint64_t* costs, Caller* caller
) noexcept nogil:
    cdef uint64_t more[MAX_POLICIES]
    cdef uint64_t policy, tag
    for policy in range(table.policy_count):
        more[policy] = saturating_sub(costs[policy], hit.costs[policy]) if locked.rules[policy].count else 0
    cdef Status room = locked_keys.reserve(table, locked, more, True, caller)
    if room == FAILED or (room == FULL and not table.admit_when_full):
        return room
    for policy in range(table.policy_count):
        locked_keys.charge(locked, policy, more[policy])
    for policy in range(table.policy_count):
        if costs[policy] < hit.costs[policy]:
            tag = locked_keys.tag_for(locked, policy)
            dispatch.refund(&locked.views[policy], hit.receipts[policy], hit.costs[policy] - costs[policy], tag)
    if is_counted(table, locked) and sizing.idle_at(table, &locked.keys[0].shard, locked.keys[0].slot) <= locked.now:
        forget(table, locked)
    return DONE


cdef inline bint reset(Table* table, uint64_t fingerprint, Caller* caller) noexcept nogil:
    cdef LockedKeys locked
    if not locked_keys.enter(table, &locked, fingerprint, 0, caller):
        return False
    if is_counted(table, &locked):
        forget(table, &locked)
    locked_keys.leave(table, &locked)
    return True


cdef inline bint is_counted(const Table* table, const LockedKeys* locked) noexcept nogil:
    return table.has_keys and locked.keys[0].slot and not locked.keys[0].slot.forgotten


cdef inline void forget(const Table* table, LockedKeys* locked) noexcept nogil:
    cdef KeySlot* key = &locked.keys[0]
    cdef uint64_t policy
    for policy in range(table.policy_count):
        if not locked.rules[policy].is_global:
            dispatch.forget(&locked.views[policy], locked_keys.tag_for(locked, policy))
    cdef Region* region = key.shard.region
    region.forgotten += 1
    store(&key.slot.forgotten, True)
    if region.forgotten * SAMPLE_KEYS >= region.keys:
        region.room_at = locked.now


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
