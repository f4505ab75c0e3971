"""Updating. New numbers are published in the header at one instant; each shard is then converted as of that
instant by whoever next holds its lock. Until then its cells carry the old tag, so no one decides on them.
"""

from libc.stdint cimport uint64_t
from libc.string cimport memcmp

from algorithms cimport dispatch
from algorithms.rules cimport Rule
from base.atomics cimport increment, load, store
from table cimport locks
from table.file_format cimport Slot
from table.locks cimport Caller
from table.shards cimport (
    Shard, Table, cells, freeze, not_started, rules_of, serves, shard_at, slot_at, tag_of, thaw, version_start,
)


cdef inline void copy_rule(Rule* target, const Rule* source) noexcept nogil:
    """By atomic words: a stalled reader may meet the writer of the version after next."""
    cdef size_t word
    for word in range(sizeof(Rule) // sizeof(uint64_t)):
        store(<uint64_t*>target + word, load(<const uint64_t*>source + word))


cdef inline uint64_t read_rules(const Table* table, Rule* rules, uint64_t* since) noexcept nogil:
    """Copy out the rules in force, and if asked when they began, with no lock. Returns their version."""
    cdef uint64_t policy, version
    while True:
        version = load(&table.header.version)
        if since:
            since[0] = version_start(table, version)
        for policy in range(table.policy_count):
            copy_rule(&rules[policy], &rules_of(table, version)[policy])
        if load(&table.header.version) == version:
            return version


cdef inline bint announce(Table* table, const Rule* rules, Caller* caller) noexcept nogil:
    if not locks.acquire(table, &table.header.update_lock, caller):
        return False
    cdef uint64_t policy, version = table.header.version
    cdef bint ready = True
    if memcmp(rules, rules_of(table, version), table.policy_count * sizeof(Rule)) != 0:
        version_start(table, version)
        ready = convert_all(table, caller)  # the last version's rules are about to be overwritten
        if ready:
            for policy in range(table.policy_count):
                copy_rule(&rules_of(table, version + 1)[policy], &rules[policy])
            store(&table.header.since[(version + 1) & 1], not_started(version + 1))
            version_start(table, increment(&table.header.version))
    locks.release(&table.header.update_lock)
    return ready


cdef inline bint convert_all(Table* table, Caller* caller) noexcept nogil:
    cdef uint64_t index
    cdef Shard shard
    for index in range(table.shards + 1):
        if not locks.acquire(table, &table.locks[index], caller):
            return False
        shard = shard_at(table, index)
        catch_up(table, &shard, load(&table.header.version))
        locks.release(&table.locks[index])
    return True


cdef inline void catch_up(Table* table, const Shard* shard, uint64_t version) noexcept nogil:
    """Needs the shard's lock."""
    if shard.region and shard.region.version != version:
        convert(table, shard, version)


cdef inline void convert(Table* table, const Shard* shard, uint64_t version) noexcept nogil:
    """In lookup, so that a full table can be updated too. Tags tell which cells an earlier attempt has done."""
    cdef const Rule* old = rules_of(table, version - 1)
    cdef const Rule* new = rules_of(table, version)
    cdef uint64_t index, policy, now = version_start(table, version), tag = tag_of(shard, version)
    cdef Slot* slot
    for index in range(shard.capacity):
        slot = slot_at(shard, index)
        if not slot.fingerprint:
            continue
        freeze(table, shard, slot)
        for policy in range(table.policy_count):
            if serves(table, shard, &new[policy]):
                dispatch.convert(&old[policy], &new[policy], &cells(shard, slot)[policy], <char*>shard.region, now, tag)
        thaw(table, shard, slot)
    shard.region.room_at = shard.region.sweep_at = now  # keys may go idle sooner now
    store(&shard.region.version, version)
