"""The table's records of the policies that use it, and a limiter's own rules for them.

Numbers belong to the limiter, and counts to the record. A record keeps the numbers of its latest two updates only so
that they reach other limiters, and so that slots can be converted. Changing a record needs the update lock.
"""

from libc.stdint cimport uint64_t
from libc.string cimport memset

from algorithms cimport dispatch
from algorithms.rules cimport Rule, expiry_after
from base cimport system
from base.arithmetic cimport NEVER
from base.atomics cimport load, store
from hashing cimport fingerprint
from table.file_format cimport MAX_RECORDS, Numbers, Record
from table.shards cimport Table, rules_of


cdef inline Numbers* numbers_in(Record* record, uint64_t version) noexcept nogil:
    """The ones in force. The others are older, or were staged by an updater that has yet to publish them."""
    cdef Numbers* numbers = record.numbers
    if numbers[0].version > version or numbers[1].version > version:
        return &numbers[numbers[0].version > version]
    return &numbers[numbers[1].updates > numbers[0].updates]


cdef inline uint64_t ordinal_of(const Rule* rules, uint64_t policy) noexcept nogil:
    cdef uint64_t other, ordinal = 0
    for other in range(policy):
        ordinal += (
            rules[other].algorithm == rules[policy].algorithm
            and rules[other].segments == rules[policy].segments
            and rules[other].is_global == rules[policy].is_global
            and rules[other].scope == rules[policy].scope
            and rules[other].record_period == rules[policy].record_period
        )
    return ordinal


cdef inline bint is_like(const Record* record, const Rule* rule) noexcept nogil:
    cdef bint same_kind = record.algorithm == rule.algorithm and record.segments == rule.segments
    return record.serial and same_kind and record.is_global == rule.is_global and record.is_closed == is_closed(rule)


cdef inline bint is_closed(const Rule* rule) noexcept nogil:
    return not rule.count and not rule.is_own


cdef inline Numbers numbers_of(const Rule* rule, uint64_t ordinal) noexcept nogil:
    cdef uint64_t limit = rule.cut if rule.is_calendar else rule.limit
    return Numbers(0, 0, 0, rule.count, rule.record_period, limit, ordinal, 0, rule.is_calendar, rule.scope)


cdef inline uint64_t limit_in(const Numbers* numbers) noexcept nogil:
    return numbers.count if numbers.is_calendar else numbers.limit


cdef inline bint has_numbers(const Rule* rule, const Numbers* numbers) noexcept nogil:
    cdef bint same_period = numbers.period == rule.period and numbers.is_calendar == rule.is_calendar
    return same_period and numbers.count == rule.count and limit_in(numbers) == rule.limit


cdef inline void follow(Rule* rule, const Numbers* numbers) noexcept nogil:
    """Take on the record's numbers if it has been updated since the rule last looked."""
    if rule.updates != numbers.updates and not rule.is_own:
        rule.count, rule.period, rule.limit = numbers.count, numbers.period, limit_in(numbers)
        rule.is_calendar, rule.ends = numbers.is_calendar, 0
    rule.updates, rule.since, rule.record_period = numbers.updates, numbers.since, numbers.period
    rule.new_periods = numbers.new_periods
    rule.cut = expiry_after(numbers.period, rule.segments, numbers.since)
    if numbers.is_calendar:  # The updater named a boundary, which may have passed before the update began.
        rule.cut = numbers.limit if numbers.limit > numbers.since else NEVER
    dispatch.prepare(rule)


cdef inline bint resolve(Table* table, Rule* rules, uint64_t version) noexcept nogil:
    """Tie each rule to its record, making those that are missing. This fails if the table has no free record."""
    cdef uint64_t policy, index
    cdef Record* record
    cdef bint used[MAX_RECORDS]
    memset(used, 0, sizeof(used))
    for policy in range(table.policy_count):
        rules[policy].id = 0
        for index in range(table.shape.records):
            record = &table.records[index]
            if record.serial == rules[policy].serial and is_like(record, &rules[policy]) and not used[index]:
                rules[policy].id, used[index] = index + 1, True
                follow(&rules[policy], numbers_in(record, version))
                break
    for policy in range(table.policy_count):
        if not rules[policy].id and not join(table, &rules[policy], ordinal_of(rules, policy), version, used):
            return False
    return True


cdef inline bint join(Table* table, Rule* rule, uint64_t ordinal, uint64_t version, bint* used) noexcept nogil:
    """An update can leave two records alike. The later one is joined."""
    cdef uint64_t index, latest = 0
    cdef Record* record = NULL
    cdef Numbers* numbers
    for index in range(table.shape.records):
        numbers = numbers_in(&table.records[index], version)
        if is_like(&table.records[index], rule) and numbers.period == rule.record_period and not used[index]:
            if numbers.scope == rule.scope and numbers.ordinal == ordinal and numbers.version >= latest:
                record, latest = &table.records[index], numbers.version
    if not record:
        record = create(table, rule, ordinal, version)
    if not record:
        return False
    numbers = numbers_in(record, version)
    record.mixed |= not has_numbers(rule, numbers)
    rule.id, rule.serial, rule.updates = record - table.records + 1, record.serial, numbers.updates
    used[rule.id - 1] = True
    follow(rule, numbers)
    return True


cdef inline Record* create(Table* table, const Rule* rule, uint64_t ordinal, uint64_t version) noexcept nogil:
    cdef uint64_t index
    cdef Record* record
    for index in range(table.shape.records):
        record = &table.records[index]
        if not record.serial:
            memset(record, 0, sizeof(Record))
            record.algorithm, record.segments = rule.algorithm, rule.segments
            record.is_global, record.is_closed = rule.is_global, is_closed(rule)
            record.numbers[0] = numbers_of(rule, ordinal)
            record.numbers[0].version = version
            # It must differ from that of any record before it, in this file or in one that this file replaced.
            store(&record.serial, fingerprint.stir(system.uptime_ns() + table.secrets.stirring) << 8 | index + 1)
            return record
    return NULL


cdef inline void copy_rule(Rule* target, const Rule* source) noexcept nogil:
    """By atomic words, since a stalled reader of a set of rules may meet the writer of the set after next."""
    cdef size_t word
    for word in range(sizeof(Rule) // sizeof(uint64_t)):
        store(<uint64_t*>target + word, load(<const uint64_t*>source + word))


cdef inline uint64_t read_rules(const Table* table, Rule* rules) noexcept nogil:
    """Copy out the limiter's rules with no lock. Returns the version that they are for."""
    cdef uint64_t policy, known
    while True:
        known = load(&table.known)
        for policy in range(table.policy_count):
            copy_rule(&rules[policy], &rules_of(table, known)[policy])
        if load(&table.known) == known:
            return known >> 1
