"""A lock is one word that names the process holding it.

Every write under a lock leaves the table valid. So a lock whose owner is gone, as a killed worker is, or
a thread in a forked child, is simply taken over: there is nothing to repair. A live owner is never robbed.
"""

from cpython.pystate cimport PyThreadState
from libc.stdint cimport uint64_t, uintptr_t

cimport files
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
    PyThreadState* parked  # set when it gave up the GIL to wait; see `rejoin`


cdef enum:
    SPINS = 100
    YIELD_NS = 20_000
    LONGEST_NAP_NS = 100_000_000  # beyond this it was the waiter that was stopped, which says nothing of the holder


cdef inline uint64_t identity(Table* table) noexcept nogil:
    """0 if this process cannot enrol in the table's file."""
    if unlikely(load(&table.enrolled) != system.forks + 1):
        return enrol(table)
    return load(&table.owner)


cdef inline uint64_t enrol(Table* table) noexcept nogil:
    """Threads may race here: each one's number then stays good for the life of the process."""
    cdef uint64_t owner = system.forks + 1
    cdef void* presence
    if table.file:
        presence = files.enrol(files.descriptor(&table.handle), &owner)
        if not presence:
            return 0
        store(<uint64_t*>&table.presence, <uintptr_t>presence)
    store(&table.owner, owner)
    store(&table.enrolled, system.forks + 1)
    return owner


cdef inline bint try_acquire(Table* table, uint64_t* lock) noexcept nogil:
    cdef uint64_t owner = load(lock), me = identity(table)
    if not me or owner == me:
        return False
    if owner and table.file and not files.owner_is_gone(files.descriptor(&table.handle), owner):
        return False
    return swap(lock, owner, me)


cdef inline bint __fastcall acquire_if_free(Table* table, uint64_t* lock) noexcept nogil:
    cdef uint64_t me = identity(table)
    return me and swap(lock, 0, me)


cdef inline bint __fastcall acquire(Table* table, uint64_t* lock, Caller* caller) noexcept nogil:
    if unlikely(not acquire_if_free(table, lock)):
        return identity(table) and contend(table, lock, caller)
    return True


cdef inline void release(uint64_t* lock) noexcept nogil:
    store(lock, 0)


cdef inline bint contend(Table* table, uint64_t* lock, Caller* caller) noexcept nogil:
    cdef int _
    for _ in range(SPINS):
        relax()
        if load(lock) == 0 and acquire_if_free(table, lock):
            return True
    if caller.has_gil and not caller.parked:
        caller.parked = PyEval_SaveThread()
    cdef uint64_t before, now = system.uptime_ns(), waited = 0
    cdef bint taken = try_acquire(table, lock)
    while not taken and waited < caller.patience:
        if waited < YIELD_NS:
            system.yield_cpu()
        else:
            system.nap()
        before, now = now, system.uptime_ns()
        waited += min(now - before, <uint64_t>LONGEST_NAP_NS)
        taken = try_acquire(table, lock)
    return taken


cdef inline void rejoin(Caller* caller) noexcept nogil:
    """Take the GIL back, once no lock is held: that can take any time, and at exit it ends a daemon thread."""
    if caller.parked:
        PyEval_RestoreThread(caller.parked)
        caller.parked = NULL
