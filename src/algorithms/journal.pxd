"""Changing a slot and one word of the heap together, where no order of plain stores would survive a kill.

The change is written to the start of the region first. Whoever next takes the shard's lock finishes it.
"""

from libc.stdint cimport uint64_t

from algorithms.rules cimport Slot
from base.atomics cimport Pair, store, store_pair, unlikely


cdef struct Journal:
    uint64_t slot_offset  # 0 if no change is under way
    uint64_t word
    Pair cell
    uint64_t heap_offset  # 0 if the heap does not change
    uint64_t heap_word


cdef inline void commit(
    char* region, Slot* slot, uint64_t word, Pair cell, uint64_t* heap_target, uint64_t heap_word
) noexcept nogil:
    cdef Journal* journal = <Journal*>region
    journal.word, journal.cell, journal.heap_word = word, cell, heap_word
    journal.heap_offset = <char*>heap_target - region if heap_target else 0
    store(&journal.slot_offset, <char*>slot - region)
    replay(region)


cdef inline void replay(char* region) noexcept nogil:
    cdef Journal* journal = <Journal*>region
    cdef Slot* slot = <Slot*>(region + journal.slot_offset)
    if unlikely(journal.slot_offset):
        if journal.heap_offset:
            store(<uint64_t*>(region + journal.heap_offset), journal.heap_word)
        store(&slot.word, journal.word)
        store_pair(&slot.cell, journal.cell)
        store(&journal.slot_offset, 0)
