"""Growing, shrinking and sweeping a shard: one copy into a new region, published by one store.

The old region is valid until that store and the new one after it. The shard's lock must be held.
"""

from libc.stdint cimport uint64_t, uintptr_t
from libc.string cimport memset

from algorithms cimport dispatch
from algorithms.dispatch cimport View
from algorithms.rules cimport LIVE, Rule, State, pack
from base.arithmetic cimport NEVER, SECOND, saturating_sub
from base.atomics cimport Pair
from table cimport arena, file_format, locks, sizing
from table.arena cimport Span
from table.file_format cimport Region, Slot
from table.locks cimport Caller
from table.shards cimport Shard, Table, cells, freeze, new_shard, probe, publish, rules_of, serves, slot_at, tag_of
from table.sizing cimport Load, Plan, RebuildOptions, Survey


cdef enum Status:
    DONE
    FULL
    FAILED  # the Caller says why
    OUTDATED  # the numbers have changed


cdef enum:
    # Looking at a shard takes under a thousandth of this much time for each of its bytes.
    RECHECK_NS_PER_BYTE = 2000


cdef inline uint64_t idle_cutoff(const Table* table, uint64_t now) noexcept nogil:
    """Keys idle since before this are dropped. The others may be back at once, to find their slots waiting."""
    return now if table.clock else saturating_sub(now, SECOND)


cdef inline Status make_room(
    Table* table, Shard* shard, Load extra, uint64_t version, uint64_t now, Caller* caller
) noexcept nogil:
    cdef Region* region = shard.region
    if region and now < region.room_at and arena.allowance(table, shard) <= region.full_within * 17 // 16:
        return FULL  # Nothing has changed since it last failed.
    if not locks.acquire(table, &table.header.arena_lock, caller):
        return FAILED
    cdef Status status = rebuild(table, shard, extra, version, now, &caller.error)
    locks.release(&table.header.arena_lock)
    return status


cdef inline Status rebuild(
    Table* table, Shard* shard, Load extra, uint64_t version, uint64_t now, int* error
) noexcept nogil:
    """Needs the arena lock too."""
    if table.has_heap:  # The allowance depends on totals, which a killed holder of this lock may have left stale.
        arena.recount(table)
    cdef uint64_t allowance = arena.allowance(table, shard)
    cdef RebuildOptions options = RebuildOptions(now, idle_cutoff(table, now), True)
    cdef Survey found = sizing.take(table, shard, NEVER, options)
    cdef Plan plan = sizing.plan(table, found.kept, extra, allowance)
    if not plan.ample:
        options = RebuildOptions(now, now, False)
        found = sizing.take(table, shard, NEVER, options)
        plan = sizing.plan(table, found.kept, extra, allowance)
    if not found.kept.keys + extra.keys:
        replace(table, shard, new_shard(table, shard.index, NULL, 0, 0, False))
        return DONE

    cdef Region* region = arena.allocate(table, plan.bytes, error) if plan.bytes else NULL
    if plan.bytes and not region and not error[0]:  # the OS has no more to give: try within the present size
        plan = sizing.plan(table, found.kept, extra, min(allowance, arena.size_of(shard)))
        region = arena.allocate(table, plan.bytes, error) if plan.bytes else NULL
    if error[0]:  # The shard is not full, so other processes must go on trying.
        return FAILED
    if not region:
        if shard.region:
            schedule(shard.region, found.room_at, now)
            shard.region.full_within = allowance or 1
        return FULL

    table.header.generations += 1
    cdef uint64_t generation = table.header.generations % LIVE
    cdef uint64_t slots_end = file_format.heap_start(table.stride, plan.capacity, plan.padded)
    cdef Shard fresh = new_shard(table, shard.index, region, plan.capacity, generation, plan.padded)
    memset(region, 0, slots_end)
    region.bytes, region.max_keys, region.version = plan.bytes, plan.max_keys, version
    region.heap_start = region.heap_top = slots_end
    region.latest = now
    schedule(region, found.room_at, now)
    copy_keys(table, shard, &fresh, options)
    replace(table, shard, fresh)
    return DONE


cdef inline void schedule(Region* region, uint64_t room_at, uint64_t now) noexcept nogil:
    region.room_at = next_look(region, room_at, now)
    region.sweep_at = max(region.room_at, now + SECOND)


cdef inline uint64_t next_look(const Region* region, uint64_t expected, uint64_t now) noexcept nogil:
    """A survey foresees only keys going idle, and only from a sample, so it is not trusted for long."""
    return min(expected, now + SECOND + region.bytes * RECHECK_NS_PER_BYTE)


cdef inline void copy_keys(Table* table, const Shard* old, Shard* new, RebuildOptions options) noexcept nogil:
    cdef uint64_t index, policy, tag = tag_of(new, new.region.version) | LIVE
    cdef Slot* source
    cdef Slot* target
    cdef const Rule* rule
    cdef Pair* cell
    cdef View view
    for index in range(old.capacity):
        source = slot_at(old, index)
        if not source.fingerprint or sizing.freeze_if_idle(table, old, source, options.cutoff):
            continue
        freeze(table, old, source)
        target = probe(new, source.fingerprint, 0)
        target.fingerprint = source.fingerprint
        new.region.keys += 1
        for policy in range(table.policy_count):
            rule = &rules_of(table, new.region.version)[policy]
            cell = &cells(new, target)[policy]
            if serves(table, old, rule):
                dispatch.look(&view, rule, &cells(old, source)[policy], <char*>old.region, options.now)
                dispatch.copy(&view, cell, <char*>new.region, &new.region.heap_top, tag, options.roomy)
            else:
                cell[0] = pack(State(0, 0), tag)


cdef inline void replace(Table* table, Shard* shard, Shard fresh) noexcept nogil:
    """Needs the arena lock too, and every old slot frozen."""
    cdef Span old = Span(<uintptr_t>shard.region, <uintptr_t>shard.region + arena.size_of(shard))
    publish(table, &fresh)
    shard[0] = fresh
    arena.recount(table)
    if old.start:
        arena.discard(table, old)


cdef inline Status empty(Table* table, Shard* shard, Caller* caller) noexcept nogil:
    cdef uint64_t index
    if not locks.acquire(table, &table.header.arena_lock, caller):
        return FAILED
    for index in range(shard.capacity):
        if slot_at(shard, index).fingerprint:
            freeze(table, shard, slot_at(shard, index))
    replace(table, shard, new_shard(table, shard.index, NULL, 0, 0, False))
    locks.release(&table.header.arena_lock)
    return DONE
