"""Giving memory back with no thread and no call from the user: a passing decision sweeps one shard."""

from libc.stdint cimport uint64_t

from base.arithmetic cimport SECOND
from base.atomics cimport compare_and_swap, load, store, unlikely
from table cimport locks, rebuild, sizing, update
from table.shards cimport Shard, Table, read_clock_in, shard_at
from table.sizing cimport Load, RebuildOptions, Survey


cdef enum:
    SAMPLE_SLOTS = 64
    HEAP_PER_SAMPLE = 512  # where a few keys hold long logs, look at them all


cdef inline bint __fastcall if_due(Table* table, uint64_t now) noexcept nogil:
    """Whether it found a shard to look at. It never waits for a lock."""
    return unlikely(now >= load(&table.header.sweep_at)) and next_shard(table, now)


cdef inline bint next_shard(Table* table, uint64_t now) noexcept nogil:
    cdef uint64_t index, due = load(&table.header.sweep_at)
    cdef bint found
    if now < due or not compare_and_swap(&table.header.sweep_at, due, now + SECOND):
        return False
    store(&table.header.last_swept, now)
    for index in range(table.shards + 1):
        if shard_at(table, index).region and locks.try_acquire(table, &table.locks[index]):
            found = sweep_shard(table, index, now)
            locks.release(&table.locks[index])
            if found:
                store(&table.header.sweep_at, now)  # the next decision looks for another
                return True
    return False


cdef inline bint sweep_shard(Table* table, uint64_t index, uint64_t due) noexcept nogil:
    cdef Shard shard = shard_at(table, index)
    cdef int error = 0  # A sweep that fails is no concern of the call that made it.
    if not shard.region or due < shard.region.sweep_at:
        return False
    cdef uint64_t now = read_clock_in(table, shard.region, 0), version = load(&table.header.version)
    update.catch_up(table, &shard, version)
    cdef uint64_t slots = SAMPLE_SLOTS + (shard.region.heap_top - shard.region.heap_start) // HEAP_PER_SAMPLE
    cdef Survey sample = sizing.take(table, &shard, slots, RebuildOptions(now, rebuild.idle_cutoff(table, now), False))
    cdef bint shrinks = 4 * sample.kept.keys <= 3 * sample.found.keys or 2 * sample.kept.heap < sample.found.heap
    shard.region.sweep_at = max(rebuild.next_look(shard.region, sample.room_at, now), now + SECOND)
    if shrinks and locks.try_acquire(table, &table.header.arena_lock):
        rebuild.rebuild(table, &shard, Load(0, 0), version, now, &error)
        locks.release(&table.header.arena_lock)
    return True
