"""What a table looks like in memory. It holds offsets from its header, never pointers, so it can live in a file."""

from libc.stdint cimport uint64_t, uintptr_t

from algorithms.rules cimport Rule, State
from base cimport uptime
from base.arithmetic cimport MAX_AMOUNT, NEVER, round_up
from base.atomics cimport Pair, compare_and_swap, compare_and_swap_pair, load, load_pair, store_pair, unlikely
from hashing.fingerprint cimport Secrets
from table.files cimport File


cdef enum:
    MAX_POLICIES = 64
    MAX_SHARDS = 256
    CACHE_LINE = 64
    # A counter's cell is (time, live bit | 22-bit tag | 41-bit amount).
    AMOUNT_BITS = 41
    LIVE = 1 << 22
    PADDED_BIT = 31
    GLOBAL_FINGERPRINT = 1  # of the one slot in the site's shard


cdef struct Preamble:  # what a file holds before its header
    char magic[16]
    uint64_t format
    uint64_t max_bytes
    Pair clock  # (Unix time minus the host's uptime, the boot that this holds for)
    uint64_t seal
    uint64_t length  # that the file has had; anything shorter was truncated


cdef struct Header:  # followed by two sets of rules, the shards' views and the shards' locks
    # Read by every decision
    Secrets secrets
    uint64_t version  # of the numbers; its low bit picks the rules and the `since` in force
    uint64_t sweep_at
    uint64_t since[2]  # when a version began
    uint64_t padding[2]
    # Written by rebuilds and updates
    uint64_t update_lock
    uint64_t arena_lock
    uint64_t generations
    uint64_t used  # bytes in all regions
    uint64_t largest  # bytes in the largest
    uint64_t overflowed
    uint64_t collisions  # failed compare-and-swaps
    uint64_t last_swept


cdef struct Region:  # a shard's memory: this, then its slots, then a heap for their logs' rings
    # Odd words stay below 2**63, so that none looks like a live cell to a stalled reader.
    uint64_t room_at  # when enough keys will be idle to make a sweep worth its time
    uint64_t bytes
    uint64_t sweep_at
    uint64_t version  # that all its cells are in
    uint64_t full_within  # the allowance in which it last failed to make room, or 0
    uint64_t max_keys
    uint64_t keys  # slots taken
    uint64_t forgotten  # of those, keys that were reset, or refunded to nothing
    uint64_t heap_start
    uint64_t heap_top
    uint64_t latest  # the last time that a holder of its lock went by
    uint64_t padding


# A cell for each policy follows each slot. In a padded shard the cells come after all the slots instead, a cache
# line each, so that cores deciding for different keys never write to a line that the other reads.
cdef struct Slot:
    uint64_t fingerprint  # never changes once set
    uint64_t forgotten


cdef struct Chunk:  # a stretch of address space that regions are placed in
    Chunk* next
    uintptr_t start
    uintptr_t end


cdef struct Table:  # one process's handle
    Header* header
    Rule* rules[2]  # [policy_count] each
    # One for each shard and then one for the site: (offset of the region, generation << 32 | padded << 31 | capacity)
    Pair* views
    uint64_t* locks  # [shards + 1]
    const uint64_t* clock  # a manual clock's time, or NULL
    uint64_t epoch  # Unix time minus uptime
    uint64_t uptime_lead  # of this time namespace over the host
    uint64_t shards  # a power of two
    uint64_t policy_count  # policies
    uint64_t stride  # bytes in a slot
    bint lock_free  # one bucket or window
    bint parallel  # single calls can run on several cores at once
    bint has_logs
    bint has_keys  # any policy that is per key
    bint has_global  # any that is not
    bint admit_when_full
    uint64_t budget  # bytes for regions
    uint64_t warm  # bytes at the arena's start that are never given back, so small rebuilds make no system call
    Chunk* chunks
    uint64_t owner  # what this process writes into a lock
    uint64_t enrolled  # `system.forks + 1` when `owner` was chosen
    Preamble* file  # NULL for private memory, which needs nothing below
    File handle


cdef struct Shard:  # a view, unpacked
    uint64_t index
    Region* region  # NULL if it has no keys
    uint64_t capacity
    uint64_t generation
    uint64_t stride  # between slots
    bint padded


cdef inline uint64_t header_bytes(uint64_t policy_count, uint64_t shards) noexcept nogil:
    return round_up(locks_offset(policy_count, shards) + (shards + 1) * sizeof(uint64_t), CACHE_LINE)


cdef inline uint64_t views_offset(uint64_t policy_count) noexcept nogil:
    return round_up(sizeof(Header) + 2 * policy_count * sizeof(Rule), CACHE_LINE)


cdef inline uint64_t locks_offset(uint64_t policy_count, uint64_t shards) noexcept nogil:
    return round_up(views_offset(policy_count) + (shards + 1) * sizeof(Pair), CACHE_LINE)


cdef inline char* address(const Table* table, uint64_t offset) noexcept nogil:
    # Private chunks lie anywhere, so offsets wrap.
    return <char*>(<uintptr_t>table.header + offset)


cdef inline uint64_t __fastcall read_clock(const Table* table, bint fenced) noexcept nogil:
    if unlikely(table.clock != NULL):
        return load(table.clock)
    return uptime.read(fenced) + table.epoch


cdef inline uint64_t __fastcall read_clock_in(const Table* table, Region* region, uint64_t reading) noexcept nogil:
    """The time for the holder of a shard's lock: no earlier than anything that was done to the shard.

    `reading` is a batch's recent time, or 0. Lock-free callers leave no time in the region, so there it takes a fence.
    """
    if unlikely(table.clock != NULL or table.lock_free or region == NULL):
        return read_clock(table, True)
    region.latest = max(reading or read_clock(table, False), region.latest)
    return region.latest


cdef inline Rule* rules_of(const Table* table, uint64_t version) noexcept nogil:
    return table.rules[version & 1]


cdef inline uint64_t version_start(const Table* table, uint64_t version) noexcept nogil:
    """When `version` began. It is read only after publication, so no decision on the old numbers is later."""
    cdef uint64_t* since = &table.header.since[version & 1]
    if unlikely(load(since) == not_started(version)):
        compare_and_swap(since, not_started(version), read_clock(table, True))
    return load(since)


cdef inline uint64_t not_started(uint64_t version) noexcept nogil:
    """Later than any time, and its own to each version, so that a stalled version_start cannot land on a later one."""
    return NEVER - version


cdef inline Shard __fastcall new_shard(
    const Table* table, uint64_t index, Region* region, uint64_t capacity, uint64_t generation, bint padded
) noexcept nogil:
    return Shard(index, region, capacity, generation, sizeof(Slot) if padded else table.stride, padded)


cdef inline Shard __fastcall shard_at(const Table* table, uint64_t index) noexcept nogil:
    cdef Pair view = load_pair(&table.views[index])
    cdef uint64_t capacity = view.high % (1U << PADDED_BIT)
    cdef char* region = address(table, view.low) if capacity else <char*>NULL
    return new_shard(table, index, <Region*>region, capacity, view.high >> 32, view.high >> PADDED_BIT & 1)


cdef inline void publish(Table* table, const Shard* shard) noexcept nogil:
    cdef uint64_t offset = <uintptr_t>shard.region - <uintptr_t>table.header if shard.region else 0
    cdef uint64_t shape = shard.generation << 32 | <uint64_t>shard.padded << PADDED_BIT | shard.capacity
    store_pair(&table.views[shard.index], Pair(offset, shape))


cdef inline uint64_t shard_index(const Table* table, uint64_t fingerprint) noexcept nogil:
    return fingerprint & (table.shards - 1)


cdef inline bint serves(const Table* table, const Shard* shard, const Rule* rule) noexcept nogil:
    """Whether the rule's state is in this shard. Elsewhere its cells stay blank."""
    return rule.is_global == (shard.index == table.shards)


cdef inline Slot* slot_at(const Shard* shard, uint64_t index) noexcept nogil:
    return <Slot*>(<char*>shard.region + sizeof(Region) + index * shard.stride)


cdef inline uint64_t padded_cells_start(uint64_t capacity) noexcept nogil:
    return round_up(sizeof(Region) + capacity * sizeof(Slot), CACHE_LINE)


cdef inline uint64_t heap_start(const Table* table, uint64_t capacity, bint padded) noexcept nogil:
    return padded_cells_start(capacity) + capacity * CACHE_LINE if padded else sizeof(Region) + capacity * table.stride


cdef inline Pair* __fastcall cells(const Shard* shard, Slot* slot) noexcept nogil:
    if not shard.padded:
        return <Pair*>(slot + 1)
    return <Pair*>(<char*>shard.region + padded_cells_start(shard.capacity) + (slot - slot_at(shard, 0)) * CACHE_LINE)


cdef inline uint64_t home(const Shard* shard, uint64_t fingerprint) noexcept nogil:
    # It keeps fingerprints in order, so a rebuild writes its new region front to back.
    return (fingerprint >> 32) * shard.capacity >> 32


cdef inline Slot* __fastcall probe(const Shard* shard, uint64_t fingerprint, uint64_t wanted) noexcept nogil:
    """The first slot on the key's path that holds `wanted`: its own fingerprint, or 0 for a vacancy."""
    cdef uint64_t index = home(shard, fingerprint), found, _
    cdef Slot* slot
    for _ in range(shard.capacity):  # bounded, since a stalled reader's region may hold anything by now
        slot = slot_at(shard, index)
        found = load(&slot.fingerprint)
        if found == wanted:
            return slot
        if found == 0:
            break
        index = index + 1 if index + 1 < shard.capacity else 0
    return NULL


cdef inline uint64_t tag_of(const Shard* shard, uint64_t version) noexcept nogil:
    """Ties a cell to one key and one set of numbers, so that a stalled swap cannot land on another's.

    The multiplier is odd and near the golden section, so no few rebuilds and updates cancel out.
    """
    return (shard.generation * 2592223 + version) % LIVE


cdef inline Pair pack(State state, uint64_t tag) noexcept nogil:
    return Pair(state.time, tag << AMOUNT_BITS | state.amount)


cdef inline State unpack(Pair cell) noexcept nogil:
    return State(cell.low, cell.high & MAX_AMOUNT)


cdef inline uint64_t tag_in(Pair cell) noexcept nogil:
    return cell.high >> AMOUNT_BITS


cdef inline void freeze(const Table* table, const Shard* shard, Slot* slot) noexcept nogil:
    """Send lock-free callers to the shard's lock, which the caller holds. The value stays, so it may die here."""
    cdef Pair* cell = cells(shard, slot)
    cdef Pair seen
    while table.lock_free:
        seen = load_pair(cell)
        if tag_in(seen) < LIVE or compare_and_swap_pair(cell, seen, pack(unpack(seen), tag_in(seen) - LIVE)):
            return


cdef inline void thaw(const Table* table, const Shard* shard, Slot* slot) noexcept nogil:
    cdef Pair* cell = cells(shard, slot)
    cdef Pair frozen
    if table.lock_free and not slot.forgotten:  # such a key comes back through the lock, to be counted
        frozen = load_pair(cell)
        compare_and_swap_pair(cell, frozen, pack(unpack(frozen), tag_in(frozen) | LIVE))
