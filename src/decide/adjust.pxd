"""Changing what keys owe, other than by a hit: settle, reset, clear, and restoring counts from an older file."""

from libc.stdint cimport uint64_t
from libc.string cimport memset

from algorithms cimport dispatch
from algorithms.dispatch cimport View
from algorithms.rules cimport Receipt, State
from base.arithmetic cimport SECOND, saturating_sub
from decide cimport locked_keys
from decide.locked_keys cimport LockedKeys
from table cimport locks, rebuild
from table.file_format cimport MAX_POLICIES, Region
from table.locks cimport Caller
from table.rebuild cimport DONE, FAILED, FULL, OUTDATED, Status
from table.shards cimport Shard, Table, lock_of, shard_at
from table.sizing cimport SAMPLE_KEYS


cdef struct AdmittedHit:
    uint64_t fingerprint
    uint64_t version  # of the numbers that its receipts are in
    const uint64_t* costs
    const Receipt* receipts


cdef inline bint enter(
    Table* table, LockedKeys* locked, View* views, uint64_t fingerprint, Caller* caller
) noexcept nogil:
    cdef uint64_t policy
    if not locked_keys.enter(table, locked, fingerprint, 0, caller, table.key_count):
        return False
    for policy in range(table.policy_count):
        views[policy].rule, views[policy].until = &locked.rules[policy], 0
        locked_keys.look_again(table, locked, &views[policy])
    locked_keys.keep_time(table, locked, table.key_count)
    return True


cdef inline Status settle(Table* table, AdmittedHit hit, const uint64_t* costs, Caller* caller) noexcept nogil:
    """Unless it is DONE, nothing has changed."""
    cdef LockedKeys locked
    cdef View views[MAX_POLICIES]
    if not enter(table, &locked, views, hit.fingerprint, caller):
        return FAILED
    cdef Status status = OUTDATED
    if locked.version == hit.version:
        status = correct(table, &locked, views, hit, costs, caller)
    locked_keys.leave(table, &locked, views, table.key_count)
    return status


cdef inline Status correct(
    Table* table, LockedKeys* locked, View* views, AdmittedHit hit, const uint64_t* costs, Caller* caller
) noexcept nogil:
    cdef uint64_t more[MAX_POLICIES]
    cdef uint64_t less[MAX_POLICIES]
    cdef uint64_t policy
    cdef View* view
    for policy in range(table.policy_count):
        more[policy] = saturating_sub(costs[policy], hit.costs[policy]) if locked.rules[policy].count else 0
        less[policy] = saturating_sub(hit.costs[policy], costs[policy])
    cdef Status room = locked_keys.reserve_slots(table, locked, views, more, True, caller)
    if room == FAILED or (room == FULL and not table.admit_when_full):
        return room
    if locked_keys.reserve_blocks(table, locked, views, more, hit.receipts, less, caller) == FAILED:
        return FAILED
    for policy in range(table.policy_count):
        view = &views[policy]
        if more[policy] and view.slot:
            dispatch.charge(view, more[policy], NULL)
        elif less[policy] and view.slot:
            dispatch.refund(view, &hit.receipts[policy], less[policy])
            if dispatch.idle_at(view.rule.algorithm, view.slot, view.region) <= locked.now:
                clear_slot(view)
    return DONE


cdef inline bint reset(Table* table, uint64_t fingerprint, Caller* caller) noexcept nogil:
    cdef LockedKeys locked
    cdef View views[MAX_POLICIES]
    cdef uint64_t policy
    if not enter(table, &locked, views, fingerprint, caller):
        return False
    for policy in range(table.policy_count):
        if views[policy].slot and not locked.rules[policy].is_global:
            clear_slot(&views[policy])
    locked_keys.leave(table, &locked, views, table.key_count)
    return True


cdef inline void clear_slot(const View* view) noexcept nogil:
    cdef Region* region = <Region*>view.region
    dispatch.clear(view.rule.algorithm, view.slot, view.region)
    region.cleared += 1
    region.sweep_at = min(region.sweep_at, view.now + SECOND)
    if region.cleared * SAMPLE_KEYS >= region.slots:
        region.recheck_at = view.now


cdef inline Status restore(
    Table* table, uint64_t fingerprint, uint64_t policy, State state, Caller* caller
) noexcept nogil:
    """Set a key's counter, or add an entry of (expiry, cost) to its log."""
    cdef LockedKeys locked
    cdef View views[MAX_POLICIES]
    cdef uint64_t costs[MAX_POLICIES]
    if not enter(table, &locked, views, fingerprint, caller):
        return FAILED
    memset(costs, 0, table.policy_count * sizeof(uint64_t))
    costs[policy] = state.amount or 1
    dispatch.aim(&views[policy], state.time)
    cdef Status status = locked_keys.reserve_slots(table, &locked, views, costs, True, caller)
    if status == DONE:
        status = locked_keys.reserve_blocks(table, &locked, views, costs, NULL, NULL, caller)
    if status == DONE and views[policy].slot:
        dispatch.restore(&views[policy], state)
    locked_keys.leave(table, &locked, views, table.key_count)
    return status


cdef inline bint clear(Table* table, Caller* caller) noexcept nogil:
    cdef uint64_t index
    cdef Shard shard
    cdef Status status
    for index in range(table.shape.shards):
        if not locks.lock_shard(table, index, caller):
            return False
        shard = shard_at(table, index)
        status = rebuild.empty(table, &shard, caller) if shard.region else DONE
        locks.release(lock_of(table, index))
        if status != DONE:
            return False
    return True
