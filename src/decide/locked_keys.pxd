"""One key's state under its shard's lock, beside the site's if the limiter has per_key=False policies."""

from libc.stdint cimport uint64_t

from algorithms cimport counter, log as logs
from algorithms.log cimport Entry, Log, Ring
from algorithms.rules cimport LOG, Rule, State
from base.atomics cimport Pair, increment, load, load_pair, store, store_pair, unlikely
from table cimport locks, rebuild, sizing, sweep, update
from table.locks cimport Caller
from table.rebuild cimport DONE, FULL, Status
from table.shards cimport (
    GLOBAL_FINGERPRINT, MAX_POLICIES, Shard, Slot, Table, cells, freeze, pack, probe, read_clock_in, rules_of, serves,
    shard_at, shard_index, tag_of, thaw, unpack, version_start,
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
    Entry blank  # the ring of a new key
    Ring rings[MAX_POLICIES]  # of the policies that are logs


cdef inline bint __fastcall enter(
    Table* table, LockedKeys* locked, uint64_t fingerprint, uint64_t reading, Caller* caller
) noexcept nogil:
    """`reading` is a batch's recent time, or 0."""
    cdef uint64_t side
    locked.first, locked.last = not table.has_keys, table.has_global
    locked.keys[0].shard.index, locked.keys[0].fingerprint = shard_index(table, fingerprint), fingerprint
    locked.keys[1].shard.index, locked.keys[1].fingerprint = table.shards, GLOBAL_FINGERPRINT
    locked.blank = Entry(0, 0)
    for side in range(locked.first, locked.last + 1):  # always the key's, then the site's, then the arena's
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
    view_rings(table, locked)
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


cdef inline Pair* cell_of(LockedKeys* locked, uint64_t policy) noexcept nogil:
    cdef KeySlot* key = key_of(locked, policy)
    return &cells(&key.shard, key.slot)[policy]


cdef inline Log* log_of(LockedKeys* locked, uint64_t policy) noexcept nogil:
    return <Log*>cell_of(locked, policy)


cdef inline void __fastcall view_rings(const Table* table, LockedKeys* locked) noexcept nogil:
    cdef uint64_t policy
    cdef KeySlot* key
    for policy in range(table.policy_count):
        key = key_of(locked, policy)
        if locked.rules[policy].algorithm == LOG and key.slot:
            locked.rings[policy] = logs.view_at(log_of(locked, policy), <char*>key.shard.region, locked.now)
        else:
            locked.rings[policy] = Ring(&locked.blank, 0, 0, 0)


cdef inline State state_of(LockedKeys* locked, uint64_t policy) noexcept nogil:
    return unpack(load_pair(cell_of(locked, policy))) if key_of(locked, policy).slot else State(0, 0)


cdef inline void set_state(LockedKeys* locked, uint64_t policy, State state) noexcept nogil:
    store_pair(cell_of(locked, policy), pack(state, tag_of(&key_of(locked, policy).shard, locked.version)))


cdef inline State __fastcall charge(LockedKeys* locked, uint64_t policy, uint64_t cost) noexcept nogil:
    """Record a cost, whether or not it fits, and return its receipt. A key without a slot goes uncounted."""
    cdef const Rule* rule = &locked.rules[policy]
    cdef KeySlot* key = key_of(locked, policy)
    cdef State after
    if not cost or not key.slot:
        return State(0, 0)
    if unlikely(key.slot.forgotten):
        key.slot.forgotten = False
        key.shard.region.forgotten -= 1
    if rule.algorithm == LOG:
        after = State(next_expiry(locked, policy), 0)
        logs.charge(log_of(locked, policy), &locked.rings[policy], after.time, cost)
        return after
    after = counter.charged(rule, state_of(locked, policy), locked.now, cost)
    set_state(locked, policy, after)
    return counter.receipt(rule, after, locked.now, cost)


cdef inline uint64_t next_expiry(LockedKeys* locked, uint64_t policy) noexcept nogil:
    return logs.next_expiry(&locked.rules[policy], &locked.rings[policy], locked.now, locked.since)


cdef inline bint must_grow(LockedKeys* locked, uint64_t policy, uint64_t cost) noexcept nogil:
    cdef const Ring* ring = &locked.rings[policy]
    return locked.rules[policy].algorithm == LOG and cost and logs.must_grow(ring, next_expiry(locked, policy))


cdef inline bint __fastcall is_ready(const Table* table, LockedKeys* locked, const uint64_t* costs) noexcept nogil:
    """Whether the costs can be charged with no new memory: nearly always, for a known key."""
    cdef uint64_t policy
    for policy in range(table.policy_count):
        if not key_of(locked, policy).slot or must_grow(locked, policy, costs[policy]):
            return False
    return True


cdef inline Status reserve(
    Table* table, LockedKeys* locked, const uint64_t* costs, bint take, Caller* caller
) noexcept nogil:
    """Find the slots and rings that charging the costs will need. FULL means that a new key has no lookup."""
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
            grow_rings(table, locked, key, costs)
        else:
            insert(table, locked, key)
        view_rings(table, locked)
    if status == FULL and take:
        increment(&table.header.overflowed)
        caller.overflowed = True
    return DONE if status == FULL and key.slot else status  # a known key's log merges instead


cdef inline Load needs(const Table* table, LockedKeys* locked, KeySlot* key, const uint64_t* costs) noexcept nogil:
    cdef Load extra = Load(0, 0)
    cdef uint64_t policy
    for policy in range(table.policy_count):
        # The site takes its place with the first charge of any kind, before a flood of keys can.
        if costs[policy] and (key.shard.index == table.shards or not locked.rules[policy].is_global):
            extra.keys = not key.slot
        if not sizing.is_log(table, &key.shard, policy):
            continue
        if not key.slot:
            extra.heap += sizing.MIN_RING_BYTES
        elif must_grow(locked, policy, costs[policy]):
            extra.heap += logs.ring_bytes(logs.order(log_of(locked, policy)) + 1)
    return extra if extra.keys or key.slot else Load(0, 0)


cdef inline Status make_room(Table* table, LockedKeys* locked, KeySlot* key, Load extra, Caller* caller) noexcept nogil:
    cdef Status status = rebuild.make_room(table, &key.shard, extra, locked.version, locked.now, caller)
    while status == FULL and table.has_logs and sweep.if_due(table, locked.now):  # others may hold idle memory
        status = rebuild.make_room(table, &key.shard, extra, locked.version, locked.now, caller)
    find(table, key)
    view_rings(table, locked)
    return status


cdef inline void insert(const Table* table, LockedKeys* locked, KeySlot* key) noexcept nogil:
    cdef Slot* slot = probe(&key.shard, key.fingerprint, 0)
    cdef Pair blank = pack(State(0, 0), tag_of(&key.shard, locked.version))
    cdef uint64_t policy, offset
    key.shard.region.keys += 1
    for policy in range(table.policy_count):
        if sizing.is_log(table, &key.shard, policy):
            offset = rebuild.take_heap(key.shard.region, logs.MIN_ORDER)
            logs.create(<Log*>&cells(&key.shard, slot)[policy], <char*>key.shard.region, offset)
        else:
            cells(&key.shard, slot)[policy] = blank
    store(&slot.fingerprint, key.fingerprint)
    key.slot = slot


cdef inline void grow_rings(const Table* table, LockedKeys* locked, KeySlot* key, const uint64_t* costs) noexcept nogil:
    cdef uint64_t policy, order, offset
    for policy in range(table.policy_count):
        if serves(table, &key.shard, &locked.rules[policy]) and must_grow(locked, policy, costs[policy]):
            order = logs.order(log_of(locked, policy)) + 1
            offset = rebuild.take_heap(key.shard.region, order)
            logs.move(log_of(locked, policy), &locked.rings[policy], <char*>key.shard.region, offset, order)
