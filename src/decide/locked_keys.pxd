"""One key's state under its shard's lock, beside that of any per_key=False policies, whose key is constant."""

from libc.stdint cimport uint64_t

from algorithms cimport dispatch
from algorithms.dispatch cimport FIRST_HEAP_BYTES, View
from algorithms.rules cimport Rule, State, pack
from base.atomics cimport Pair, increment, load, store, unlikely
from table cimport locks, rebuild, sizing, sweep, update
from table.file_format cimport GLOBAL_FINGERPRINT, MAX_POLICIES, Region, Slot
from table.locks cimport Caller
from table.rebuild cimport DONE, FULL, Status
from table.shards cimport (
    Shard, Table, cells, freeze, probe, read_clock_in, rules_of, serves, shard_at, shard_index, tag_of, thaw,
    version_start,
)
from table.sizing cimport Load


cdef struct KeySlot:
    Shard shard
    uint64_t fingerprint
    Slot* slot  # frozen; NULL for a new key


cdef struct LockedKeys:
    KeySlot keys[2]  # by `Rule.is_global`
    uint64_t first  # the keys in use
    uint64_t last
    uint64_t version
    const Rule* rules
    uint64_t since
    uint64_t now
    View views[MAX_POLICIES]


cdef inline bint __fastcall enter(
    Table* table, LockedKeys* locked, uint64_t fingerprint, uint64_t reading, Caller* caller
) noexcept nogil:
    """`reading` is a batch's recent time, or 0."""
    cdef uint64_t side
    locked.first, locked.last = not table.has_keys, table.has_global
    locked.keys[0].shard.index, locked.keys[0].fingerprint = shard_index(table, fingerprint), fingerprint
    locked.keys[1].shard.index, locked.keys[1].fingerprint = table.shards, GLOBAL_FINGERPRINT
    for side in range(locked.first, locked.last + 1):  # Locks are taken in this order, and the arena's last.
        if not locks.acquire(table, &table.locks[locked.keys[side].shard.index], caller):
            if side > locked.first:
                locks.release(&table.locks[locked.keys[0].shard.index])
            return False
        locked.keys[side].shard = shard_at(table, locked.keys[side].shard.index)
    while True:
        locked.version = load(&table.header.version)
        locked.now = locked.since = version_start(table, locked.version)
        for side in range(locked.first, locked.last + 1):
            update.catch_up(table, &locked.keys[side].shard, locked.version)
            find(table, &locked.keys[side])
            # Only now: a key that is missing may have been swept at any time until the lock was taken.
            reading = read_clock_in(table, locked.keys[side].shard.region, reading)
            locked.now = max(locked.now, reading)
        if not unlikely(load(&table.header.version) != locked.version):
            break
    locked.rules = rules_of(table, locked.version)
    look(table, locked)
    return True


cdef inline void __fastcall leave(Table* table, LockedKeys* locked) noexcept nogil:
    cdef uint64_t side
    for side in range(locked.first, locked.last + 1):
        if locked.keys[side].slot:
            thaw(table, &locked.keys[side].shard, locked.keys[side].slot)
        locks.release(&table.locks[locked.keys[side].shard.index])
    sweep.if_due(table, locked.now)


cdef inline void __fastcall find(const Table* table, KeySlot* key) noexcept nogil:
    key.slot = probe(&key.shard, key.fingerprint, key.fingerprint)
    if key.slot:
        freeze(table, &key.shard, key.slot)


cdef inline KeySlot* key_of(LockedKeys* locked, uint64_t policy) noexcept nogil:
    return &locked.keys[locked.rules[policy].is_global]


cdef inline uint64_t tag_for(LockedKeys* locked, uint64_t policy) noexcept nogil:
    return tag_of(&key_of(locked, policy).shard, locked.version)


cdef inline void __fastcall look(const Table* table, LockedKeys* locked) noexcept nogil:
    cdef uint64_t policy
    cdef KeySlot* key
    cdef Pair* cell
    for policy in range(table.policy_count):
        key = key_of(locked, policy)
        cell = &cells(&key.shard, key.slot)[policy] if key.slot else NULL
        dispatch.look(&locked.views[policy], &locked.rules[policy], cell, <char*>key.shard.region, locked.now)


cdef inline State __fastcall charge(LockedKeys* locked, uint64_t policy, uint64_t cost) noexcept nogil:
    """Record a cost, whether or not it fits, and return its receipt. A key without a slot goes uncounted."""
    cdef KeySlot* key = key_of(locked, policy)
    if not cost or not key.slot:
        return State(0, 0)
    if unlikely(key.slot.forgotten):
        key.slot.forgotten = False
        key.shard.region.forgotten -= 1
    growth(locked, policy, cost)
    return dispatch.charge(&locked.views[policy], cost, tag_for(locked, policy))


cdef inline uint64_t __fastcall growth(LockedKeys* locked, uint64_t policy, uint64_t cost) noexcept nogil:
    return dispatch.growth(&locked.views[policy], cost, locked.since)


cdef inline bint __fastcall is_ready(const Table* table, LockedKeys* locked, const uint64_t* costs) noexcept nogil:
    """Whether the costs can be charged with no new memory: nearly always, for a known key."""
    cdef uint64_t policy
    for policy in range(table.policy_count):
        if not key_of(locked, policy).slot or growth(locked, policy, costs[policy]):
            return False
    return True


cdef inline Status reserve(
    Table* table, LockedKeys* locked, const uint64_t* costs, bint take, Caller* caller
) noexcept nogil:
    """Find the slots and heap that charging the costs will need. FULL means that a new key has no lookup."""
    cdef uint64_t side
    cdef Status status = DONE
    for side in reversed(range(locked.first, locked.last + 1)):
        if status == DONE:
            status = reserve_key(table, locked, &locked.keys[side], costs, take, caller)
    return status


cdef inline Status reserve_key(
    Table* table, LockedKeys* locked, KeySlot* key, const uint64_t* costs, bint take, Caller* caller
) noexcept nogil:
    cdef Load extra = needs(table, locked, key, costs)
    cdef Status status = DONE
    if not extra.keys and not (extra.heap and take):
        return DONE
    if unlikely(not (key.shard.region and sizing.has_room(key.shard.region, extra))):
        status = make_room(table, locked, key, extra, caller)
    if status == DONE and take:
        if key.slot:
            grow(table, locked, key, costs)
        else:
            insert(table, locked, key)
        look(table, locked)
    if status == FULL and take:
        increment(&table.header.overflowed)
        caller.overflowed = True
    return DONE if status == FULL and key.slot else status  # A known key can be charged without growing.


cdef inline Load needs(const Table* table, LockedKeys* locked, KeySlot* key, const uint64_t* costs) noexcept nogil:
    cdef Load extra = Load(0, 0)
    cdef uint64_t policy
    for policy in range(table.policy_count):
        # A global budget takes its slot at the first charge of any kind, before a flood of keys can.
        if costs[policy] and (key.shard.index == table.shards or not locked.rules[policy].is_global):
            extra.keys = not key.slot
        if serves(table, &key.shard, &locked.rules[policy]) and not dispatch.is_counter(&locked.rules[policy]):
            extra.heap += growth(locked, policy, costs[policy]) if key.slot else <uint64_t>FIRST_HEAP_BYTES
    return extra if extra.keys or key.slot else Load(0, 0)


cdef inline Status make_room(Table* table, LockedKeys* locked, KeySlot* key, Load extra, Caller* caller) noexcept nogil:
    cdef Status status = rebuild.make_room(table, &key.shard, extra, locked.version, locked.now, caller)
    while status == FULL and table.has_heap and sweep.if_due(table, locked.now):  # others may hold idle memory
        status = rebuild.make_room(table, &key.shard, extra, locked.version, locked.now, caller)
    find(table, key)
    look(table, locked)
    return status


cdef inline void insert(const Table* table, LockedKeys* locked, KeySlot* key) noexcept nogil:
    cdef Slot* slot = probe(&key.shard, key.fingerprint, 0)
    cdef Region* region = key.shard.region
    cdef uint64_t policy
    region.keys += 1
    for policy in range(table.policy_count):
        cells(&key.shard, slot)[policy] = pack(State(0, 0), tag_of(&key.shard, locked.version))
        if serves(table, &key.shard, &locked.rules[policy]):
            dispatch.create(&locked.rules[policy], &cells(&key.shard, slot)[policy], <char*>region, &region.heap_top)
    store(&slot.fingerprint, key.fingerprint)
    key.slot = slot


cdef inline void grow(const Table* table, LockedKeys* locked, KeySlot* key, const uint64_t* costs) noexcept nogil:
    cdef uint64_t policy
    for policy in range(table.policy_count):
        if serves(table, &key.shard, &locked.rules[policy]) and growth(locked, policy, costs[policy]):
            dispatch.grow(&locked.views[policy], <char*>key.shard.region, &key.shard.region.heap_top)
