"""What a shard holds, and the size of the region that it should have. The shard's lock must be held."""

from libc.stdint cimport uint64_t

from algorithms cimport dispatch
from algorithms.dispatch cimport FIRST_HEAP_BYTES, View
from algorithms.rules cimport Rule
from base.arithmetic cimport NEVER, muldiv_down, round_up
from table cimport file_format
from table.file_format cimport CACHE_LINE, Region, Slot
from table.shards cimport Shard, Table, cells, freeze, rules_of, serves, slot_at


cdef enum:
    # The first of this many keys to go idle receipts about the time when that fraction of all keys has.
    SAMPLE_KEYS = 16
    MIN_KEYS = 4
    SMALL_KEYS = 256  # up to this many keys a shard doubles; then it grows by 40%
    SPARE_SLOTS = 512  # at most, beyond those that the keys need: they keep a small shard's probes short
    PADDED_KEYS = 512  # past this, memory matters more than cores that now and then share a cache line
    # A shard has a spare slot for each so many bytes of logs, so that newcomers do not keep copying a long log.
    HEAP_PER_KEY = 1024
    NEWCOMER_RESERVE = 8  # new keys leave this fraction of the heap to the logs of known ones
    MAX_KEYS = 1 << 30


cdef struct Load:
    uint64_t keys
    uint64_t heap  # bytes


cdef struct RebuildOptions:  # of a rebuild
    uint64_t now
    uint64_t cutoff  # keys idle by then are dropped
    bint roomy


cdef struct Survey:
    Load found
    Load kept
    uint64_t room_at


cdef struct Plan:
    uint64_t bytes  # 0 if nothing will do
    uint64_t capacity
    uint64_t max_keys
    bint padded
    bint ample


cdef inline uint64_t idle_at(const Table* table, const Shard* shard, Slot* slot) noexcept nogil:
    """From when the key is as good as new."""
    cdef uint64_t policy, latest = 0
    cdef const Rule* rule
    for policy in range(table.policy_count):
        rule = &table.rules[0][policy]
        if serves(table, shard, rule):
            latest = max(latest, dispatch.cell_idle_at(rule, &cells(shard, slot)[policy], <char*>shard.region))
    return latest


cdef inline bint freeze_if_idle(const Table* table, const Shard* shard, Slot* slot, uint64_t cutoff) noexcept nogil:
    """Whether the key was idle by `cutoff`. If so it is frozen, and stays idle while the lock is held."""
    if idle_at(table, shard, slot) > cutoff or shard.index == table.shards:  # A global budget keeps its slot.
        return False
    freeze(table, shard, slot)
    return idle_at(table, shard, slot) <= cutoff


cdef inline Survey take(const Table* table, const Shard* shard, uint64_t slots, RebuildOptions options) noexcept nogil:
    """Count the first `slots` slots, which are a random sample."""
    cdef Survey survey = Survey(Load(0, 0), Load(0, 0), NEVER)
    cdef const Rule* rules = rules_of(table, shard.region.version if shard.region else 0)
    cdef uint64_t index, policy
    cdef bint kept
    cdef Slot* slot
    cdef View view
    for index in range(min(slots, shard.capacity)):
        slot = slot_at(shard, index)
        if not slot.fingerprint:
            continue
        kept = not freeze_if_idle(table, shard, slot, options.cutoff)
        if kept and survey.kept.keys < SAMPLE_KEYS:
            survey.room_at = min(survey.room_at, idle_at(table, shard, slot))
        survey.found.keys += 1
        survey.kept.keys += kept
        for policy in range(table.policy_count):
            if table.has_heap and serves(table, shard, &rules[policy]):
                survey.found.heap += dispatch.heap_bytes(&rules[policy], &cells(shard, slot)[policy])
                if kept:
                    dispatch.look(&view, &rules[policy], &cells(shard, slot)[policy], <char*>shard.region, options.now)
                    survey.kept.heap += dispatch.heap_bytes_of_copy(&view, options.roomy)
    if not survey.kept.keys:
        survey.room_at = options.now
    return survey


cdef inline bint has_room(const Region* region, Load extra) noexcept nogil:
    cdef uint64_t reserve = (region.bytes - region.heap_start) // NEWCOMER_RESERVE if extra.keys else 0
    return region.keys + extra.keys <= region.max_keys and region.heap_top + extra.heap + reserve <= region.bytes


cdef inline Plan sized(
    const Table* table, uint64_t keys, uint64_t spare_slots, uint64_t heap, bint padded
) noexcept nogil:
    cdef uint64_t capacity = keys + keys // 4 + 1 + spare_slots  # at most 80% full
    cdef uint64_t size = file_format.heap_start(table.stride, capacity, padded) + heap
    return Plan(round_up(size, CACHE_LINE), capacity, keys, padded, True)


cdef inline Plan plan(const Table* table, Load kept, Load extra, uint64_t allowance) noexcept nogil:
    """A region for `kept` and `extra`, with as much of the usual room to grow as `allowance` permits."""
    cdef uint64_t keys = kept.keys + extra.keys, heap = kept.heap + extra.heap
    cdef uint64_t small = SMALL_KEYS, fewest = MIN_KEYS - 1
    cdef uint64_t more_keys = max(keys * 2 // 5, min(keys, small), heap // HEAP_PER_KEY, fewest)
    cdef uint64_t more_heap = max(heap // 4, more_keys * FIRST_HEAP_BYTES) if heap else 0
    cdef bint padded = table.lock_free and table.parallel and MIN_KEYS < keys <= PADDED_KEYS
    cdef uint64_t spare_slots = min((3 if padded else 6) * keys, <uint64_t>SPARE_SLOTS)
    if extra.keys:
        heap += (heap + NEWCOMER_RESERVE - 2) // (NEWCOMER_RESERVE - 1)
    cdef Plan least = sized(table, keys, 0, heap, False)
    cdef Plan ample = sized(table, keys + more_keys, spare_slots, heap + more_heap, padded)
    # A rebuild that frees next to nothing would be followed at once by another.
    if least.bytes + least.bytes // 32 > allowance or keys > MAX_KEYS:
        return Plan(0, 0, 0, False, False)
    cdef uint64_t slack = allowance - least.bytes
    if table.has_heap:
        slack //= 2  # the allowance is all that the other shards have left, too
    if ample.bytes - least.bytes <= slack:
        return ample
    more_heap = muldiv_down(more_heap, slack, ample.bytes - least.bytes)
    more_keys = min(more_keys, (slack - more_heap) // table.stride * 4 // 5)
    cdef Plan tight = sized(table, keys + more_keys, 0, heap + more_heap, False)
    if tight.bytes > allowance:  # by rounding
        tight = least
    tight.ample = False
    return tight
