"""A key's slots under their shard's lock, beside those of any per_key=False policies, whose key is constant.

A function that takes `policies` or `keys` is inlined, so that a caller which gives a constant gets no loop. One that
takes a `caller` may be given NULL, and then fails where it would have to wait, convert or rebuild.
"""

from libc.stdint cimport uint64_t

from algorithms cimport counter, dispatch
from algorithms.dispatch cimport View
from algorithms.rules cimport Receipt, Rule, Slot, block_bytes
from base.atomics cimport Pair, add_to, load, order_loads, store, unlikely
from table cimport file_format, locks, rebuild, sweep, update
from table.file_format cimport GLOBAL_FINGERPRINT, Region
from table.locks cimport Caller
from table.rebuild cimport DONE, FAILED, FULL, Status
from table.shards cimport (
    Shard, Table, algorithm_of, find, is_current, lock_of, prefetch_home, probe, read_clock, rules_of, shard_at,
    take_block,
)
from table.sizing cimport Need, Sieve


cdef enum:
    MAX_KEYS = 2


cdef struct LockedKeys:
    Shard shards[MAX_KEYS]  # of the caller's key, and then of the constant one; they may be the same shard
    uint64_t keys[MAX_KEYS]  # as they are stored
    const Rule* rules
    uint64_t version
    uint64_t now


cdef inline uint64_t __fastcall key_of(const Rule* rule, uint64_t keys) noexcept nogil:
    return rule.is_global if keys > 1 else 0


cdef inline bint __fastcall enter(
    Table* table, LockedKeys* locked, uint64_t fingerprint, uint64_t reading, Caller* caller, uint64_t keys
) noexcept nogil:
    """`reading` is a batch's recent time, or 0."""
    cdef uint64_t key, known
    cdef Region* region
    for key in range(keys):
        if key or unlikely(table.all_global):
            fingerprint = GLOBAL_FINGERPRINT
        locked.shards[key].index = file_format.shard_index(fingerprint, table.shape.shards)
        locked.keys[key] = file_format.stored_key(fingerprint, table.shape.shards)
    locked.shards[0] = shard_at(table, locked.shards[0].index)
    prefetch_home(&locked.shards[0], locked.keys[0])
    while True:
        if caller and not update.refresh(table, caller):
            return False
        if not lock(table, locked, caller, keys):
            return False
        known = load(&table.known)
        if unlikely(table.lock_free or table.header.has_lock_free_readers) and is_current(table, known):
            for key in range(keys):
                freeze_counters(table, rules_of(table, known), locked.shards[key].index, locked.keys[key])
        # The clock is read only now. Until here, the key may have been swept, or charged with no lock.
        locked.now = reading if reading and not caller and not table.clock else read_clock(table, caller != NULL)
        order_loads()
        if not unlikely(not is_current(table, known)):
            break
        unlock(table, locked, keys)
        if not caller:
            return False
    locked.rules, locked.version = rules_of(table, known), known >> 1
    for key in range(keys):
        locked.shards[key] = shard_at(table, locked.shards[key].index)
        region = locked.shards[key].region
        if caller:
            update.catch_up(table, &locked.shards[key], locked.version)
        elif unlikely(not region or region.version != locked.version):
            unlock(table, locked, keys)
            return False
        if region and not unlikely(table.clock != NULL):
            locked.now = max(locked.now, region.latest)
    return True


cdef inline void freeze_counters(const Table* table, const Rule* rules, uint64_t index, uint64_t key) noexcept nogil:
    cdef Shard shard = shard_at(table, index)
    cdef uint64_t policy
    cdef Slot* slot
    for policy in range(table.policy_count):
        slot = find(&shard, key, &rules[policy])
        if slot:
            dispatch.freeze(algorithm_of(table, slot), slot)


cdef inline void __fastcall keep_time(const Table* table, const LockedKeys* locked, uint64_t keys) noexcept nogil:
    """Before a log is written. What has expired by now may be dropped from it with no later hit to show that."""
    cdef uint64_t key
    for key in range(keys if not table.clock else 0):
        if locked.shards[key].region:
            locked.shards[key].region.latest = locked.now


cdef inline bint __fastcall lock(Table* table, const LockedKeys* locked, Caller* caller, uint64_t keys) noexcept nogil:
    """Shards are locked in the order of their indices, after the update lock and before the arena's."""
    cdef uint64_t first = min(locked.shards[0].index, locked.shards[keys - 1].index)
    cdef uint64_t last = max(locked.shards[0].index, locked.shards[keys - 1].index)
    if not lock_one(table, first, caller):
        return False
    if last != first and not lock_one(table, last, caller):
        locks.release(lock_of(table, first))
        return False
    return True


cdef inline bint __fastcall lock_one(Table* table, uint64_t index, Caller* caller) noexcept nogil:
    return locks.lock_shard(table, index, caller) if caller else locks.acquire_if_free(table, lock_of(table, index))


cdef inline void __fastcall unlock(Table* table, const LockedKeys* locked, uint64_t keys) noexcept nogil:
    locks.release(lock_of(table, locked.shards[0].index))
    if locked.shards[keys - 1].index != locked.shards[0].index:
        locks.release(lock_of(table, locked.shards[keys - 1].index))


cdef inline void __fastcall leave(Table* table, const LockedKeys* locked, View* views, uint64_t keys) noexcept nogil:
    if views and table.lock_free and views[0].slot:
        counter.thaw(views[0].rule, views[0].slot, locked.shards[0].generation)
    unlock(table, locked, keys)
    sweep.if_due(table, locked.now)


cdef inline void __fastcall look(
    const LockedKeys* locked, View* views, uint64_t policies, uint64_t keys
) noexcept nogil:
    cdef uint64_t policy, key
    cdef const Rule* rule
    cdef Slot* slot
    for policy in range(policies):
        rule = &locked.rules[policy]
        key = key_of(rule, keys)
        slot = find(&locked.shards[key], locked.keys[key], rule)
        dispatch.look(&views[policy], rule, slot, <char*>locked.shards[key].region, locked.now)


cdef inline uint64_t __fastcall missing_slots(
    const View* views, const uint64_t* costs, uint64_t key, uint64_t policies, uint64_t keys
) noexcept nogil:
    """A key gets the slots of all its policies at its first charge under any."""
    cdef uint64_t policy, missing = 0
    cdef bint is_charged = False
    for policy in range(policies):
        if key_of(views[policy].rule, keys) == key:
            missing += not views[policy].slot and views[policy].rule.count != 0
            is_charged |= costs[policy] != 0
    return missing if is_charged else 0


cdef inline void __fastcall insert(
    const LockedKeys* locked, View* views, uint64_t key, uint64_t policies, uint64_t keys
) noexcept nogil:
    cdef uint64_t policy
    cdef const Shard* shard = &locked.shards[key]
    cdef Slot* slot
    for policy in range(policies):
        if key_of(views[policy].rule, keys) == key and not views[policy].slot and views[policy].rule.count:
            shard.region.slots += 1
            slot = views[policy].slot = probe(shard, locked.keys[key], 0)
            slot.word, slot.cell = views[policy].rule.word, Pair(0, 0)
            store(&slot.fingerprint, locked.keys[key] | views[policy].rule.id)


cdef inline Status reserve_slots(
    Table* table, LockedKeys* locked, View* views, const uint64_t* costs, bint take, Caller* caller
) noexcept nogil:
    """FULL means that a new key has no place. A global budget gets its slots first, so that it counts such a key."""
    cdef uint64_t key, keys = table.key_count
    cdef Status status = DONE
    cdef Shard* shard
    cdef Need more
    for key in reversed(range(keys)):
        shard, more = &locked.shards[key], Need(missing_slots(views, costs, key, table.policy_count, keys), 0)
        if not more.slots or not (take or shard.region):
            continue
        status = make_room(table, locked, views, key, more, caller)
        if status == FULL and key and shard.region and shard.region.slots + more.slots < shard.capacity:
            status = DONE  # No flood of keys may keep a global budget out, so it can overfill a shard a little.
        if status != DONE:
            break
        if take:
            insert(locked, views, key, table.policy_count, keys)
    if status == FULL and take:
        add_to(&table.header.overflowed, 1)
        caller.overflowed = True
    return status


cdef inline Status reserve_blocks(
    Table* table, LockedKeys* locked, View* views, const uint64_t* costs, const Receipt* receipts,
    const uint64_t* refunds, Caller* caller,
) noexcept nogil:
    """Get the blocks that these charges, and any refunds, take. One that finds no room errs against the key."""
    cdef uint64_t policy, key
    cdef Status status
    cdef View* view
    for policy in range(table.policy_count):
        view, key = &views[policy], key_of(&locked.rules[policy], table.key_count)
        if not needs_block(view, policy, costs, receipts, refunds):
            continue
        status = make_room(table, locked, views, key, Need(0, block_bytes(dispatch.grown_order(view))), caller)
        if status == FAILED:
            return FAILED
        if not needs_block(view, policy, costs, receipts, refunds):
            continue
        if rebuild.has_room(table, &locked.shards[key], Need(0, block_bytes(dispatch.grown_order(view)))):
            dispatch.grow(view, take_block(locked.shards[key].region, dispatch.grown_order(view)))
    for policy in range(table.policy_count):  # A rebuild for one policy may have trimmed another's block again.
        if needs_block(&views[policy], policy, costs, receipts, refunds):
            add_to(&table.header.overflowed, 1)
            caller.coarsened = True
    return DONE


cdef inline bint needs_block(
    const View* view, uint64_t policy, const uint64_t* costs, const Receipt* receipts, const uint64_t* refunds
) noexcept nogil:
    if refunds and refunds[policy]:
        return dispatch.refund_must_grow(view, &receipts[policy], refunds[policy])
    return view.slot and dispatch.must_grow(view, costs[policy])


cdef inline Status make_room(
    Table* table, LockedKeys* locked, View* views, uint64_t key, Need more, Caller* caller
) noexcept nogil:
    cdef uint64_t other, policy
    cdef Shard* shard = &locked.shards[key]
    if rebuild.has_room(table, shard, more):
        rebuild.get_ready(table, shard, more)
        return DONE
    cdef const Region* before = shard.region
    cdef Sieve sieve = Sieve(locked.rules, locked.now, 0, False, &locked.keys[0], table.key_count)
    cdef Status status = rebuild.make_room(table, shard, more, &sieve, locked.version, caller)
    if status == DONE or shard.region != before:
        for other in range(table.key_count):
            locked.shards[other] = shard_at(table, locked.shards[other].index)
        for policy in range(table.policy_count):
            look_again(table, locked, &views[policy])
    return status


cdef inline void look_again(const Table* table, const LockedKeys* locked, View* view) noexcept nogil:
    cdef uint64_t key = key_of(view.rule, table.key_count), until = view.until
    cdef Slot* slot = find(&locked.shards[key], locked.keys[key], view.rule)
    dispatch.look(view, view.rule, slot, <char*>locked.shards[key].region, locked.now)
    dispatch.aim(view, until)
