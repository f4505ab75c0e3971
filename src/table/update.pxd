"""Updating. New numbers are published in the header at one instant. Each shard is then converted as of that instant
by whoever next holds its lock, and until then no one decides on it.

The header's version grows only when every shard has caught up with the one before. So while a caller holds a shard's
lock and has seen the version, neither its rules nor the numbers in force can be rewritten.
"""

from libc.stdint cimport uint8_t, uint64_t
from libc.string cimport memset

from algorithms cimport dispatch
from algorithms.rules cimport Rule, Slot
from base.arithmetic cimport NEVER
from base.atomics cimport add_to, load, order_loads, store
from table cimport locks, rebuild, records
from table.file_format cimport MAX_NEW_PERIODS, MAX_POLICIES, MAX_RECORDS, Numbers, Record
from table.locks cimport Caller
from table.shards cimport Shard, Table, is_current, lock_of, read_clock, rules_of, shard_at, slot_at
from table.sizing cimport Need, Sieve


cdef inline bint refresh(Table* table, Caller* caller) noexcept nogil:
    """Bring the limiter's rules up to the header's version."""
    if is_current(table, load(&table.known)):
        return True
    if not locks.acquire(table, &table.header.update_lock, caller):
        return False
    cdef bint done = adopt(table, caller)
    locks.release(&table.header.update_lock)
    return done


cdef inline bint adopt(Table* table, Caller* caller) noexcept nogil:
    """The same, with the update lock held."""
    cdef Rule rules[MAX_POLICIES]
    cdef uint64_t policy, spare = ~table.known & 1
    if is_current(table, table.known):
        return True
    start_numbers(table)
    records.read_rules(table, rules)
    if not records.resolve(table, rules, table.header.version):
        if not reclaim_records(table, rules, caller):
            return False
        if not records.resolve(table, rules, table.header.version):
            caller.out_of_records = True
            return False
    for policy in range(table.policy_count):
        records.copy_rule(&table.rules[spare][policy], &rules[policy])
    store(&table.known, table.header.version << 1 | spare)
    return True


cdef inline void start_numbers(Table* table) noexcept nogil:
    """The time is read only after the numbers are published, so no decision on the old ones is later."""
    cdef uint64_t index, now = read_clock(table, True)
    cdef Numbers* numbers
    for index in range(table.shape.records):
        numbers = records.numbers_in(&table.records[index], table.header.version)
        if numbers.since == NEVER:
            store(&numbers.since, now)


cdef inline bint announce(Table* table, const Rule* new, Caller* caller) noexcept nogil:
    if not locks.acquire(table, &table.header.update_lock, caller):
        return False
    cdef uint64_t policy
    cdef bint done = adopt(table, caller), changed = False
    cdef const Rule* rules = rules_of(table, table.known)
    for policy in range(table.policy_count if done else 0):
        changed |= differs(table, &rules[policy], new, policy)
    if changed:
        done = prepare_version(table, caller)
    if changed and done:
        for policy in range(table.policy_count):
            if differs(table, &rules[policy], new, policy):
                stage(table, &rules[policy], new, policy)
        add_to(&table.header.version, 1)
        done = adopt(table, caller)
    locks.release(&table.header.update_lock)
    return done


cdef inline bint differs(const Table* table, const Rule* rule, const Rule* new, uint64_t policy) noexcept nogil:
    """Whether any limiter that uses the record may have other numbers than `new[policy]`."""
    cdef Record* record = &table.records[rule.id - 1]
    cdef const Numbers* numbers = records.numbers_in(record, table.header.version)
    cdef bint has_moved = numbers.ordinal != records.ordinal_of(new, policy)
    return record.mixed or has_moved or not records.has_numbers(&new[policy], numbers)


cdef inline void stage(Table* table, const Rule* rule, const Rule* new, uint64_t policy) noexcept nogil:
    cdef Record* record = &table.records[rule.id - 1]
    cdef uint64_t updates = rule.updates + 1, version = table.header.version + 1
    cdef Numbers* numbers = &record.numbers[updates % 2]
    store(&numbers.version, version)  # This comes first, so that they are not in force until they are whole.
    order_loads()
    cdef Numbers staged = records.numbers_of(&new[policy], records.ordinal_of(new, policy))
    staged.version, staged.updates, staged.since = version, updates, NEVER
    cdef const Numbers* old = &record.numbers[rule.updates % 2]
    cdef bint is_new_period = staged.period != old.period or staged.is_calendar != old.is_calendar
    staged.new_periods = old.new_periods + (is_new_period and old.new_periods < MAX_NEW_PERIODS)
    numbers[0] = staged
    record.mixed = False


cdef inline bint prepare_version(Table* table, Caller* caller) noexcept nogil:
    """Finish the last update, and erase what a killed updater staged. Needs the update lock."""
    cdef uint64_t index
    cdef Numbers* numbers
    for index in range(2 * table.shape.records):
        numbers = &table.records[index // 2].numbers[index % 2]
        if numbers.version > table.header.version:
            table.records[index // 2].mixed = True
            store(&numbers.updates, 0)
            store(&numbers.version, 0)
    return convert_all(table, table.header.version, caller)


cdef inline bint convert_all(Table* table, uint64_t version, Caller* caller) noexcept nogil:
    cdef uint64_t index
    cdef Shard shard
    for index in range(table.shape.shards):
        if not locks.lock_shard(table, index, caller):
            return False
        if load(&table.header.version) == version:  # A later updater has done this one's work.
            shard = shard_at(table, index)
            catch_up(table, &shard, version)
        locks.release(lock_of(table, index))
    return True


cdef inline void catch_up(Table* table, const Shard* shard, uint64_t version) noexcept nogil:
    """Convert the slots in place, so that a full table can be updated too. Needs the shard's lock."""
    cdef uint64_t index, since = 0
    cdef Rule new
    cdef Slot* slot
    cdef Record* record
    cdef const Numbers* numbers
    if not shard.region or shard.region.version == version:
        return
    memset(&new, 0, sizeof(Rule))
    for index in range(shard.capacity):
        slot = slot_at(shard, index)
        if not <uint8_t>slot.fingerprint:  # It is vacant, or a hold.
            continue
        record = &table.records[<uint8_t>slot.fingerprint - 1]
        numbers = records.numbers_in(record, version)
        if numbers.version != version or not numbers.updates:
            continue
        if new.id != <uint8_t>slot.fingerprint:
            new.id, new.updates = <uint8_t>slot.fingerprint, 0
            new.algorithm, new.segments = record.algorithm, record.segments
            records.follow(&new, numbers)
            since = max(since, new.since)
        dispatch.convert(&new, record.numbers[~numbers.updates & 1].period, slot, <char*>shard.region)
    if since:  # Keys may go idle sooner now.
        shard.region.recheck_at = shard.region.sweep_at = since
        shard.region.latest = max(shard.region.latest, since)
    store(&shard.region.version, version)


cdef inline bint turn_calendars(Table* table, uint64_t version, const uint64_t* ends, Caller* caller) noexcept nogil:
    """Give that version's rules their windows' ends. These only move on, so no decision gets one that has passed."""
    cdef uint64_t policy
    if not locks.acquire(table, &table.header.update_lock, caller):
        return False
    cdef Rule* rules = table.rules[table.known & 1]
    for policy in range(table.policy_count if table.known >> 1 == version else 0):
        store(&rules[policy].ends, max(rules[policy].ends, ends[policy]))
    locks.release(&table.header.update_lock)
    return True


cdef inline bint reclaim_records(Table* table, const Rule* rules, Caller* caller) noexcept nogil:
    """Free the records of other policies that no key owes anything under. Needs the update lock.

    The new version makes every limiter wait for that lock, so none adds a slot meanwhile. One whose record has gone
    then makes it again.
    """
    cdef bint needed[MAX_RECORDS + 1]
    cdef uint64_t index, slot
    cdef Shard shard
    cdef Sieve sieve
    cdef bint done = prepare_version(table, caller)
    memset(needed, 0, sizeof(needed))
    for index in range(table.policy_count):
        needed[rules[index].id] = True
    if not done:
        return False
    cdef uint64_t version = add_to(&table.header.version, 1)
    for index in range(table.shape.shards):
        if not locks.lock_shard(table, index, caller):
            return False
        shard = shard_at(table, index)
        catch_up(table, &shard, version)
        if shard.region and locks.acquire(table, &table.header.arena_lock, caller):
            sieve = Sieve(rules, read_clock(table, True), 0, True, NULL, 0)
            sieve.cutoff = sieve.now
            rebuild.rebuild(table, &shard, Need(0, 0), &sieve, version, caller)
            locks.release(&table.header.arena_lock)
        for slot in range(shard.capacity):
            needed[<uint8_t>slot_at(&shard, slot).fingerprint] = True
        locks.release(lock_of(table, index))
    for index in range(table.shape.records):
        if not needed[index + 1]:
            store(&table.records[index].serial, 0)
    return True
