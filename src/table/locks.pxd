"""A lock is one word that names the process holding it, with a few low bits in which waiters leave marks.

Every write under a lock leaves the table valid, or is in the shard's journal. So a lock whose owner is gone, as a
killed worker is, or a thread in a forked child, is simply taken over. A live owner is never robbed.
"""

from cpython.pystate cimport PyThreadState
from libc.stdint cimport uint64_t

from algorithms cimport journal
from base cimport system
from base.atomics cimport compare_and_swap, load, relax, store, unlikely
from table cimport owners
from table.file_format cimport Region
from table.owners cimport MARK_BITS, OWNER_BITS
from table.shards cimport Table, lock_of, shard_at


cdef extern from "Python.h" nogil:
    PyThreadState* PyEval_SaveThread()
    void PyEval_RestoreThread(PyThreadState* state)


cdef struct Caller:
    uint64_t block_ns  # ns to wait for a lock
    bint has_gil
    PyThreadState* saved_thread  # set when it gave up the GIL to wait; see `restore_gil`
    # What the call met
    bint overflowed  # a table with no room for a new key
    bint coarsened  # one with no room for a block
    bint out_of_records
    uint64_t past_calendar  # a time past the last boundary that Python has named, or 0
    bint stalled  # a lock whose holder is stopped or hung
    int error  # an errno that concerns this process alone


cdef enum:
    # The marks. Releasing the lock clears them, so they describe one hold.
    STARVING = 2  # A waiter asks for the lock to be handed over.
    TICK_SHIFT = 2  # two bits: the tick in which the age last grew
    AGE_SHIFT = 4  # five bits: in how many ticks waiters have seen this hold

    TICK_NS = 100_000_000
    STALLED_AGE = 22  # 2 seconds, and the parts of the first and last tick
    SPINS = 100
    YIELD_NS = 20_000
    STARVING_NS = 10_000_000
    SHORTEST_NAP_NS = 50_000
    LONGEST_NAP_NS = 10_000_000


cdef inline Caller new_caller(uint64_t block_ns, bint has_gil) noexcept nogil:
    return Caller(block_ns, has_gil, NULL, False, False, False, 0, False, 0)


cdef inline uint64_t handed_over() noexcept nogil:
    """A word that names no owner, and that a caller leaves alone until it has waited for STARVING_NS."""
    return 1ULL << OWNER_BITS


cdef inline uint64_t __fastcall identity(Table* table) noexcept nogil:
    """0 if this process cannot show other processes that it lives."""
    if unlikely(load(&table.memory.enrolled) != system.forks + 1) and enrol(table) != 0:
        return 0
    return load(&table.memory.owner)


cdef inline int enrol(Table* table) noexcept nogil:
    """Returns 0 or an errno."""
    file = &table.memory.handle
    cdef int error = owners.enrol(file) if file.path else 0  # A process enrols before it maps the file.
    if error and not file.pin:
        return error
    store(&table.memory.owner, file.owner if file.path else (system.forks + 1) << MARK_BITS)
    store(&table.memory.enrolled, system.forks + 1)
    return 0


cdef inline bint try_acquire(Table* table, uint64_t* lock) noexcept nogil:
    """Take the lock if it is free or its owner is gone."""
    cdef uint64_t word = load(lock), me = identity(table)
    if not me or word >> MARK_BITS == me >> MARK_BITS:
        return False
    file = &table.memory.handle
    if word and table.file and (owners.restore(file) != 0 or not owners.is_gone(file, word)):
        return False
    return compare_and_swap(lock, word, me)


cdef inline bint __fastcall acquire_if_free(Table* table, uint64_t* lock) noexcept nogil:
    cdef uint64_t me = identity(table)
    return me and compare_and_swap(lock, 0, me)


cdef inline bint __fastcall acquire(Table* table, uint64_t* lock, Caller* caller) noexcept nogil:
    """If it fails, the caller ran out of time, or else `caller` says what it met."""
    return not unlikely(not acquire_if_free(table, lock)) or contend(table, lock, caller)


cdef inline bint lock_shard(Table* table, uint64_t index, Caller* caller) noexcept nogil:
    return acquire(table, lock_of(table, index), caller) and finish_change(table, index)


cdef inline bint try_lock_shard(Table* table, uint64_t index) noexcept nogil:
    return try_acquire(table, lock_of(table, index)) and finish_change(table, index)


cdef inline bint finish_change(const Table* table, uint64_t index) noexcept nogil:
    """A lock that was free needs none of this: only a killed holder leaves a change in the journal."""
    cdef Region* region = shard_at(table, index).region
    if region:
        journal.replay(<char*>region)
    return True


cdef inline void __fastcall release(uint64_t* lock) noexcept nogil:
    # A mark that is made between the load and the store is lost, and its waiter makes it again.
    store(lock, handed_over() if unlikely(load(lock) & STARVING) else 0)


cdef inline bint contend(Table* table, uint64_t* lock, Caller* caller) noexcept nogil:
    """Spin, yield, and then nap for ever longer: a crowd that kept looking would take the CPU from the holder."""
    if not identity(table):
        caller.error = enrol(table)
        if caller.error:
            return False
    if spin(table, lock, 0):
        return True
    if caller.block_ns and caller.has_gil and not caller.saved_thread:
        caller.saved_thread = PyEval_SaveThread()
    cdef uint64_t start = system.uptime_ns(), waited = 0
    while True:
        if load(lock) != handed_over() or waited >= min(caller.block_ns, <uint64_t>STARVING_NS):
            if try_acquire(table, lock):
                return True
        if waited >= STARVING_NS and ask_for_handover(lock) and spin(table, lock, handed_over()):
            return True
        if table.file and count_age(table, lock) >= STALLED_AGE:
            caller.stalled, caller.error = True, owners.restore(&table.memory.handle)
            return False
        if waited >= caller.block_ns:
            return False
        if waited < YIELD_NS:
            system.yield_cpu()
        else:
            system.nap(min(max(waited // 4, <uint64_t>SHORTEST_NAP_NS), <uint64_t>LONGEST_NAP_NS))
        waited = system.uptime_ns() - start


cdef inline bint spin(Table* table, uint64_t* lock, uint64_t awaited) noexcept nogil:
    cdef int _
    for _ in range(SPINS):
        relax()
        if load(lock) == awaited and compare_and_swap(lock, awaited, load(&table.memory.owner)):
            return True
    return False


cdef inline bint is_markable(uint64_t word) noexcept nogil:
    return word and word != handed_over()


cdef inline bint ask_for_handover(uint64_t* lock) noexcept nogil:
    cdef uint64_t word = load(lock)
    return is_markable(word) and compare_and_swap(lock, word, word | STARVING)


cdef inline uint64_t count_age(const Table* table, uint64_t* lock) noexcept nogil:
    """The age of the present hold, in ticks.

    It is kept in the lock, so all waiters in all processes share one count, and a lock that changes hands is never
    taken for hung. It grows only while some waiter runs, so a frozen container does not blame its holder on thawing.
    """
    cdef uint64_t word = load(lock)
    cdef uint64_t tick = (system.uptime_ns() - table.uptime_lead) // TICK_NS % 4
    cdef uint64_t age = word % (1 << MARK_BITS) >> AGE_SHIFT
    if not is_markable(word):
        return 0
    if age < STALLED_AGE and (not age or tick != (word >> TICK_SHIFT) % 4):
        compare_and_swap(lock, word, (word & ~(3ULL << TICK_SHIFT) | tick << TICK_SHIFT) + (1 << AGE_SHIFT))
    return age


cdef inline void restore_gil(Caller* caller) noexcept nogil:
    """Take the GIL back, once no lock is held: that can take any time, and at exit it ends a daemon thread."""
    if caller.saved_thread:
        PyEval_RestoreThread(caller.saved_thread)
        caller.saved_thread = NULL
