cimport cython
from libc.stdint cimport uint64_t, uintptr_t
from libc.stdlib cimport calloc, free

from base.arithmetic cimport round_up
from base.system cimport FREE_THREADED
from hashing.fingerprint cimport Secrets
from table cimport arena, file_format
from table.file_format cimport CACHE_LINE


cdef Secrets process_secrets  # All private tables share them, which keeps each small.
make_secrets(&process_secrets)


@cython.final
@cython.no_gc_clear
cdef class MemoryTable(TableBase):
    """A table in this process's own memory."""

    cdef void* allocation

    def __cinit__(
        self, tuple policies not None, ManualClockBase clock, bint admit_when_full, label, hooks, uint64_t max_bytes
    ):
        self.configure(policies, clock, admit_when_full, label, hooks)
        self.table.parallel, self.table.epoch, self.table.secrets = FREE_THREADED, EPOCH, &process_secrets
        # A policy whose count is 0 has a record apart from the one that `using` counts under.
        self.set_shape(max_bytes, len(policies) + sum([not policy.limit for policy in policies]))
        self.allocation = calloc(file_format.header_bytes(&self.table.shape) + CACHE_LINE, 1)
        if not self.allocation:
            raise MemoryError
        self.set_header(<void*>round_up(<uintptr_t>self.allocation, CACHE_LINE))
        self.start(policies)

    def __dealloc__(self):
        if self.table.memory:
            arena.close(&self.table)
        free(self.allocation)
