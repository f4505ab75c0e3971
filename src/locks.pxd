"""A lock is one word that names the process holding it.

Every write under a lock leaves the table valid. So a lock whose owner is gone, as a thread is in a forked child,
is simply taken over: there is nothing to repair.
"""

from cpython.pystate cimport PyThreadState
from libc.stdint cimport uint64_t

cimport system
from atomics cimport load, relax, store, swap, unlikely
from layout cimport Table


cdef extern from "Python.h" nogil:
    PyThreadState* PyEval_SaveThread()
    void PyEval_RestoreThread(PyThreadState* state)


cdef struct Caller:
    uint64_t patience  # ns to wait for a lock
    bint has_gil
    bint overflowed  # set when a decision found the table full


cdef enum:
    SPINS = 100
    YIELD_NS = 20_000


cdef inline uint64_t identity(Table* table) noexcept nogil:
    return system.forks + 1


cdef inline bint is_gone(Table* table, uint64_t owner) noexcept nogil:
    return owner != identity(table)


cdef inline bint try_acquire(Table* table, uint64_t* lock) noexcept nogil:
    cdef uint64_t owner = load(lock)
    return (owner == 0 or is_gone(table, owner)) and swap(lock, owner, identity(table))


cdef inline bint acquire(Table* table, uint64_t* lock, Caller* caller) noexcept nogil:
    if unlikely(not swap(lock, 0, identity(table))):
        return contend(table, lock, caller)
    return True


cdef inline void release(uint64_t* lock) noexcept nogil:
    store(lock, 0)


cdef inline bint contend(Table* table, uint64_t* lock, Caller* caller) noexcept nogil:
    cdef int _
    for _ in range(SPINS):
        relax()
        if load(lock) == 0 and swap(lock, 0, identity(table)):
            return True
    cdef PyThreadState* thread = PyEval_SaveThread() if caller.has_gil else NULL
    cdef uint64_t start = system.uptime_ns(), waited = 0
    cdef bint taken = try_acquire(table, lock)
    while not taken and waited < caller.patience:
        if waited < YIELD_NS:
            system.yield_cpu()
        else:
            system.nap()
        waited = system.uptime_ns() - start
        taken = try_acquire(table, lock)
    if thread:
        PyEval_RestoreThread(thread)
    return taken
