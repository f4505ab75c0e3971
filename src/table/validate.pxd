"""Checking a table that came from a file, so that no damage can lead a later call outside its memory."""

from libc.stdint cimport uint64_t, uintptr_t
from libc.string cimport memcmp

from algorithms cimport dispatch
from algorithms.rules cimport Rule
from base.arithmetic cimport MAX_AMOUNT, SECOND
from base.atomics cimport Pair, load
from table cimport arena, file_format
from table.file_format cimport CACHE_LINE, Region, Slot
from table.shards cimport Shard, Table, cells, rules_of, serves, shard_at, slot_at


cdef inline bint rules_are_sound(const Table* table, const Rule* stored, const Rule* expected) noexcept nogil:
    """Whether they are the expected rules in all but their numbers."""
    cdef uint64_t policy
    cdef Rule rule
    for policy in range(table.policy_count):
        rule = expected[policy]
        if (rule.count == 0) != (stored[policy].count == 0) or (rule.count == 0) != (stored[policy].limit == 0):
            return False
        rule.count, rule.period, rule.limit = stored[policy].count, stored[policy].period, stored[policy].limit
        if not 0 < rule.period <= 366 * 86_400 * SECOND or max(rule.count, rule.limit) > MAX_AMOUNT:
            return False
        dispatch.prepare(&rule)
        if memcmp(&rule, &stored[policy], sizeof(Rule)) != 0:
            return False
    return True


cdef inline bint regions_are_sound(const Table* table) noexcept nogil:
    """Whether each lies in the file and clear of the others. Needs the arena lock."""
    cdef uintptr_t start, end = min(<uintptr_t>table.file + table.file.length, table.chunks.end)
    cdef uint64_t index, other
    cdef Shard shard, earlier
    for index in range(table.shards + 1):
        shard = shard_at(table, index)
        start = <uintptr_t>shard.region
        if not start:
            continue
        if start % CACHE_LINE or not table.chunks.start <= start <= end - sizeof(Region):
            return False
        if not sizeof(Region) <= shard.region.bytes <= min(end - start, arena.span_of(table, shard.region.bytes)):
            return False
        # The next region may be placed at its end, and a misaligned 128-bit swap is a fault.
        if shard.region.bytes % CACHE_LINE or arena.end_of(table, &shard) > table.chunks.end:
            return False
        for other in range(index):
            earlier = shard_at(table, other)
            if <uintptr_t>earlier.region < arena.end_of(table, &shard) and start < arena.end_of(table, &earlier):
                return False
    return True


cdef inline bint shard_is_sound(const Table* table, const Shard* shard, const Rule* expected) noexcept nogil:
    """Needs the shard's lock, and its region to be in the file."""
    cdef const Region* region = shard.region
    cdef uint64_t index, policy, keys = 0
    cdef Slot* slot
    if load(&table.header.version) - region.version > 1:
        return False
    if not rules_are_sound(table, rules_of(table, region.version), expected):
        return False
    if shard.padded and not table.lock_free:
        return False
    cdef uint64_t slots_end = file_format.heap_start(table.stride, shard.capacity, shard.padded)
    if not slots_end == region.heap_start <= region.heap_top <= region.bytes:
        return False
    if region.heap_top % sizeof(Pair):
        return False
    for index in range(shard.capacity):
        slot = slot_at(shard, index)
        keys += slot.fingerprint != 0
        for policy in range(table.policy_count if slot.fingerprint else 0):
            if serves(table, shard, &expected[policy]) and not dispatch.is_sound(
                &expected[policy], &cells(shard, slot)[policy], <char*>region, region.heap_start, region.heap_top
            ):
                return False
    return keys <= region.keys <= region.max_keys < shard.capacity
