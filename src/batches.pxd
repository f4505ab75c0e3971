"""Deciding many keys in a row, with the GIL released."""

from libc.stdint cimport uint8_t, uint64_t

cimport fingerprint
cimport general
cimport integers
cimport shortcuts
from arithmetic cimport NEVER
from atomics cimport prefetch, unlikely
from integers cimport Integers
from layout cimport Shard, Table, home, read_clock, shard_at, shard_index, slot_at
from locks cimport Caller
from outcomes cimport UNDECIDED, Request, Verdict


cdef enum:
    GROUP = 32  # keys whose slots are fetched together, and that share a clock reading


cdef struct Work:
    const uint64_t* fingerprints  # or NULL, if the keys are `integers`
    Integers integers
    const uint64_t* costs  # a row of one per policy
    Py_ssize_t row_step  # 0 if all keys share a row
    uint8_t* answers


cdef inline Py_ssize_t run(
    Table* table, const Work* work, Py_ssize_t start, Py_ssize_t stop, Caller* caller
) noexcept nogil:
    """Returns how far it got, which is short of `stop` only if it gave up on a lock."""
    cdef uint64_t fingerprints[GROUP]
    cdef uint64_t reading
    cdef Py_ssize_t offset, size
    cdef Request request
    cdef Verdict verdict
    while start < stop:
        size = min(stop - start, GROUP)
        for offset in range(size):
            fingerprints[offset] = fetch(table, work, start + offset)
        reading = read_clock(table, False)
        for offset in range(size):
            request = Request(fingerprints[offset], work.costs + (start + offset) * work.row_step, True, NEVER, reading)
            verdict = shortcuts.decide(table, request, NULL)
            if unlikely(verdict == UNDECIDED):
                verdict = general.decide(table, request, NULL, caller)
                if verdict == UNDECIDED:
                    return start + offset
            work.answers[start + offset] = verdict
        start += size
    return stop


cdef inline uint64_t fetch(const Table* table, const Work* work, Py_ssize_t index) noexcept nogil:
    cdef uint64_t key
    if work.fingerprints:
        key = work.fingerprints[index]
    else:
        key = fingerprint.of_integer(&table.header.secrets, integers.item(&work.integers, index))
    cdef Shard shard = shard_at(table, shard_index(table, key))
    prefetch(slot_at(table, &shard, home(&shard, key)))
    prefetch(slot_at(table, &shard, home(&shard, key) + 2))
    return key
