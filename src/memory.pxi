cimport cython
from libc.stdint cimport uint64_t, uintptr_t
from libc.stdlib cimport calloc, free

cimport arena
cimport layout
from arithmetic cimport round_up
from layout cimport CACHE_LINE
from system cimport FREE_THREADED


@cython.final
@cython.no_gc_clear
cdef class MemoryLedger(TableLedger):
    """A table in this process's own memory."""

    cdef void* allocation

    def __cinit__(self, tuple policies not None, Dial dial, uint64_t max_bytes, bint admit_when_full, label):
        self.configure(policies, dial, admit_when_full, label)
        self.table.parallel = FREE_THREADED
        self.set_size(max_bytes, 0)
        self.allocation = calloc(layout.header_bytes(self.table.width, self.table.shards) + CACHE_LINE, 1)
        if not self.allocation:
            raise MemoryError
        self.table.epoch = EPOCH
        self.set_header(<void*>round_up(<uintptr_t>self.allocation, CACHE_LINE))
        self.fill_header()

    def __dealloc__(self):
        arena.close(&self.table)
        free(self.allocation)
