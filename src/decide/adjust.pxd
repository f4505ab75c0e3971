"""Changing what keys owe, other than by a hit: settle, reset, clear, holds, and restoring counts from an older file."""

from libc.stdint cimport uint64_t
from libc.string cimport memset

from algorithms cimport dispatch
from algorithms.dispatch cimport View
from algorithms.rules cimport Receipt, Slot, State
from base.arithmetic cimport SECOND, saturating_sub
from base.atomics cimport store
from decide cimport locked_keys, locked_path
from decide.locked_keys cimport LockedKeys
from table cimport holds, locks, rebuild, topics
from table.file_format cimport MAX_POLICIES, TOPICS, Region
from table.holds cimport PAUSE, Hold
from table.locks cimport Caller
from table.rebuild cimport DONE, FAILED, FULL, OUTDATED, Status
from table.shards cimport Shard, Table, insert_slot, lock_of, shard_at
from table.sizing cimport SAMPLE_KEYS, Need


cdef struct AdmittedHit:
    const uint64_t* fingerprints
    uint64_t version  # of the numbers that its receipts are in
    const uint64_t* costs
    const Receipt* receipts


cdef inline bint enter(
    Table* table, LockedKeys* locked, View* views, const uint64_t* fingerprints, Caller* caller
) noexcept nogil:
    cdef uint64_t policy
    if not locked_keys.enter(table, locked, fingerprints, 0, caller, table.key_count):
        return False
    for policy in range(table.policy_count):
        views[policy].rule, views[policy].until = &locked.rules[policy], 0
        locked_keys.look_again(table, locked, &views[policy])
        locked_keys.keep_time(table, &views[policy])
    return True


cdef inline bint enter_one(
    Table* table, LockedKeys* locked, View* views, uint64_t fingerprint, Caller* caller
) noexcept nogil:
    """For a verb that takes the key of only one name."""
    cdef uint64_t fingerprints[MAX_POLICIES]
    cdef uint64_t key
    for key in range(table.name_count):
        fingerprints[key] = fingerprint
    return enter(table, locked, views, fingerprints, caller)


cdef inline Status settle(Table* table, AdmittedHit hit, const uint64_t* costs, Caller* caller) noexcept nogil:
    """Unless it is DONE, nothing has changed."""
    cdef LockedKeys locked
    cdef View views[MAX_POLICIES]
    if not enter(table, &locked, views, hit.fingerprints, caller):
        return FAILED
    cdef Status status = OUTDATED
    if locked_keys.is_past_calendar(&locked, table.policy_count, caller):
        status = FAILED
    elif locked.version == hit.version:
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
    if room == DONE or (room == FULL and table.admit_when_full):
        room = max(room, locked_keys.reserve_blocks(table, locked, views, more, hit.receipts, less, caller))
    if room == FAILED or (room == FULL and not table.admit_when_full):
        return room
    for policy in range(table.policy_count):
        view = &views[policy]
        if more[policy] and locked_path.has_place(view):
            dispatch.charge(view, more[policy], NULL)
        elif less[policy] and view.slot:
            dispatch.refund(view, &hit.receipts[policy], hit.costs[policy], less[policy])
            signal(table, locked, view.rule.key)
            if dispatch.idle_at(view.rule.algorithm, view.slot, view.region) <= locked.now:
                clear_slot(view)
    return DONE


cdef inline void signal(const Table* table, const LockedKeys* locked, uint64_t key) noexcept nogil:
    topics.signal(table, topics.topic_of(table, locked.shards[key].index, locked.keys[key]))


cdef inline uint64_t scope_of(const Table* table, const LockedKeys* locked, uint64_t key) noexcept nogil:
    cdef uint64_t policy
    for policy in range(table.policy_count):
        if locked.rules[policy].key == key:
            return locked.rules[policy].scope
    return 0


cdef inline bint reset(Table* table, uint64_t key, uint64_t fingerprint, Caller* caller) noexcept nogil:
    cdef LockedKeys locked
    cdef View views[MAX_POLICIES]
    cdef uint64_t policy
    if not enter_one(table, &locked, views, fingerprint, caller):
        return False
    for policy in range(table.policy_count):
        if views[policy].slot and locked.rules[policy].key == key:
            clear_slot(&views[policy])
    cdef Slot* pause = holds.find_hold(&locked.shards[key], locked.keys[key], scope_of(table, &locked, key), PAUSE)
    if pause:
        store(&pause.word, 0)
        note_cleared(locked.shards[key].region, locked.now)
    signal(table, &locked, key)
    locked_keys.leave(table, &locked, views, table.key_count)
    return True


cdef inline Status hold(
    Table* table, uint64_t key, uint64_t fingerprint, Hold kind, uint64_t rank, uint64_t duration, Caller* caller
) noexcept nogil:
    """A pause is never shortened. A claim yields only to its own rank, which may end it, or to a lower one."""
    cdef LockedKeys locked
    cdef View views[MAX_POLICIES]
    if not enter_one(table, &locked, views, fingerprint, caller):
        return FAILED
    cdef Shard* shard = &locked.shards[key]
    cdef uint64_t scope = scope_of(table, &locked, key), until = locked.now + duration
    cdef Slot* slot = holds.find_hold(shard, locked.keys[key], scope, kind)
    cdef Status status = DONE
    if duration and not slot:
        status = locked_keys.make_room(table, &locked, views, key, Need(1, 0), caller)
        if status == DONE:
            slot = insert_slot(shard, holds.stored_hold(locked.keys[key], scope, kind), 0)
    if slot == NULL:
        pass
    elif kind == PAUSE:
        holds.put(table, shard, locked.keys[key], slot, rank, max(until, slot.word))
    elif rank == slot.cell.high or (duration > 0 and (rank < slot.cell.high or slot.word <= locked.now)):
        if until < slot.word:
            signal(table, &locked, key)
        holds.put(table, shard, locked.keys[key], slot, rank, until)
    locked_keys.leave(table, &locked, views, table.key_count)
    return status


cdef inline void clear_slot(const View* view) noexcept nogil:
    dispatch.clear(view.rule.algorithm, view.slot, view.region)
    note_cleared(<Region*>view.region, view.now)


cdef inline void note_cleared(Region* region, uint64_t now) noexcept nogil:
    region.cleared += 1
    region.sweep_at = min(region.sweep_at, now + SECOND)
    if region.cleared * SAMPLE_KEYS >= region.slots:
        region.recheck_at = now


cdef inline Status restore(
    Table* table, uint64_t fingerprint, uint64_t policy, State state, Caller* caller
) noexcept nogil:
    """Set a key's counter, or add an entry of (expiry, cost) to its log."""
    cdef LockedKeys locked
    cdef View views[MAX_POLICIES]
    cdef uint64_t costs[MAX_POLICIES]
    if not enter_one(table, &locked, views, fingerprint, caller):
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
    cdef uint64_t index, topic
    cdef Shard shard
    cdef Status status
    for index in range(table.shape.shards):
        if not locks.lock_shard(table, index, caller):
            return False
        shard = shard_at(table, index)
        status = rebuild.empty(table, &shard, caller) if shard.region else DONE
        for topic in range(index * TOPICS, (index + 1) * TOPICS):
            topics.signal(table, topic)
        locks.release(lock_of(table, index))
        if status != DONE:
            return False
    return True
