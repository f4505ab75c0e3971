"""One process's handle on a table, and finding shards, slots and cells through it."""

from libc.stdint cimport uint64_t, uintptr_t

from algorithms.rules cimport LIVE, Rule, pack, tag_in, unpack
from base cimport uptime
from base.arithmetic cimport NEVER
from base.atomics cimport Pair, compare_and_swap, compare_and_swap_pair, load, load_pair, store_pair, unlikely
from table cimport file_format
from table.file_format cimport PADDED_BIT, Header, Preamble, Region, Slot
from table.files cimport File


cdef struct Chunk:  # a stretch of address space that regions are placed in
    Chunk* next
    uintptr_t start
    uintptr_t end


cdef struct Table:  # one process's handle
    Header* header
    Rule* rules[2]  # [policy_count] each
    # For each shard, and then for global budgets: (the region's offset, generation << 32 | padded << 31 | capacity)
    Pair* views
    uint64_t* locks  # [shards + 1]
    const uint64_t* clock  # a manual clock's time, or NULL
    uint64_t epoch  # Unix time minus uptime
    uint64_t uptime_lead  # of this time namespace over the host
    uint64_t shards  # a power of two
    uint64_t policy_count
    uint64_t stride  # bytes in a slot
    bint lock_free  # one bucket or window
    bint parallel  # single calls can run on several cores at once
    bint has_heap  # some policy keeps more than a cell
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
    """Later than any time, and different for each version, so that a stalled writer cannot start a later one."""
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


cdef inline Pair* __fastcall cells(const Shard* shard, Slot* slot) noexcept nogil:
    if not shard.padded:
        return <Pair*>(slot + 1)
    return <Pair*>(<char*>shard.region + file_format.padded_cell_offset(shard.capacity, slot - slot_at(shard, 0)))


cdef inline uint64_t tag_of(const Shard* shard, uint64_t version) noexcept nogil:
    return file_format.tag(shard.generation, version)


cdef inline Slot* __fastcall probe(const Shard* shard, uint64_t fingerprint, uint64_t wanted) noexcept nogil:
    """The first slot on the key's path that holds `wanted`: its own fingerprint, or 0 for a vacancy."""
    cdef uint64_t index = file_format.home(fingerprint, shard.capacity), found, _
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


cdef inline void freeze(const Table* table, const Shard* shard, Slot* slot) noexcept nogil:
    """Send lock-free callers to the shard's lock, which the caller holds.

    Clears only the live bit. The state is kept, so nothing is lost if this process is killed before `thaw`.
    """
    cdef Pair* cell = cells(shard, slot)
    cdef Pair seen
    while table.lock_free:
        seen = load_pair(cell)
        if tag_in(seen) < LIVE or compare_and_swap_pair(cell, seen, pack(unpack(seen), tag_in(seen) - LIVE)):
            return


cdef inline void thaw(const Table* table, const Shard* shard, Slot* slot) noexcept nogil:
    cdef Pair* cell = cells(shard, slot)
    cdef Pair frozen
    if table.lock_free and not slot.forgotten:  # A forgotten key must take the lock, to be counted again.
        frozen = load_pair(cell)
        compare_and_swap_pair(cell, frozen, pack(unpack(frozen), tag_in(frozen) | LIVE))
