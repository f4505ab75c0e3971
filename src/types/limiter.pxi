# The verbs of a Limiter that must not cost a Python frame.

cimport cython
from libc.stdint cimport uint64_t

from base.arithmetic cimport NEVER
from base.atomics cimport add_to, compare_and_swap, load, unlikely
from base.system cimport FREE_THREADED
from decide cimport fast_path
from decide.outcomes cimport ALLOWED, UNDECIDED, Request, Verdict
from table.file_format cimport MAX_POLICIES
from table.shards cimport Table


cdef extern from "Python.h":
    """
    #if PY_VERSION_HEX >= 0x030E0000
    #define fl_defer_refcount(object) ((void)PyUnstable_Object_EnableDeferredRefcount(object))
    #else
    #define fl_defer_refcount(object) ((void)(object))
    #endif
    """
    void defer_refcount "fl_defer_refcount"(object instance)


cdef enum:
    BUSY_CALLS = 1000


cdef inline int __fastcall allow(LimiterBase limiter, key, cost) except -1:
    cdef uint64_t costs[MAX_POLICIES]
    cdef Table* table = limiter.table
    # Without a GIL, threads would fight over the limiter's reference count. An object whose count is deferred keeps
    # its memory and its file until a collection, so only a busy limiter has that done.
    if FREE_THREADED and unlikely(load(&limiter.calls) < BUSY_CALLS) and add_to(&limiter.calls, 1) == BUSY_CALLS:
        defer_refcount(limiter)
    if unlikely(table == NULL):
        return limiter.backend().allow(key_bytes(key), check_costs(limiter._backend, cost))
    cdef Request request = Request(fingerprint_of(table.secrets, key), &costs[0], True, NEVER, 0)
    read_costs(cost, costs, table.policy_count)
    cdef Verdict verdict = fast_path.decide(table, request, NULL)
    if unlikely(verdict == UNDECIDED):
        verdict = limiter._backend.direct.decide_locked(request, NULL, NEVER)
    return verdict == ALLOWED


cdef class WaitQueueBase:
    """What an uncontended `acquire` needs to know of a limiter's waiters."""

    cdef public bint crowded  # whether any key has a waiter or a pause

    def holds(self, bytes key):
        """Whether a newcomer on the key has anyone or anything to wait behind."""
        raise NotImplementedError


@cython.no_gc_clear
cdef class LimiterBase:
    """The compiled part of Limiter."""

    cdef Table* table  # the backend's direct one, or NULL
    cdef uint64_t bound
    cdef uint64_t calls  # of `allow`, up to BUSY_CALLS
    cdef readonly BackendBase _backend
    cdef readonly WaitQueueBase _queue  # None until someone needs it, which keeps a limiter small
    cdef object new_queue, wait

    def _bind(self, BackendBase backend not None, new_queue, wait):
        """`new_queue(backend)` makes the queue, and `wait(queue, key, cost, timeout)` waits in it."""
        if not compare_and_swap(&self.bound, 0, 1):
            raise RuntimeError("a limiter is initialised only once")
        self._backend, self.new_queue, self.wait = backend, new_queue, wait
        if backend.direct is not None:
            self.table = &backend.direct.table

    @cython.final
    cdef inline BackendBase backend(self):
        if unlikely(self._backend is None):
            raise ValueError("a subclass of Limiter must call its __init__")
        return self._backend

    def allow(self, key="", cost=1):
        """Consume `cost` if it fits now, and say whether it did. The fastest verb."""
        return <bint>allow(self, key, cost)

    def hit(self, key="", cost=1):
        """Consume `cost` if it fits now, and return the Decision."""
        return route(self.backend(), key, cost, True, NEVER, NEVER)

    def peek(self, key="", cost=1):
        """The Decision that `hit` would make, with `remaining` and `reset_after` as they stand. Consumes nothing."""
        return route(self.backend(), key, cost, False, NEVER, NEVER)

    def allow_many(self, keys, costs=1):
        """`allow` on each key in order, as a memoryview of bools. A bad element raises before any is consumed.

        `keys` is a sequence or an integer array; `costs` is one integer, or one cost per key.
        """
        cdef Batch batch = Batch.__new__(Batch, keys, costs, self.backend().policy_count)
        if self.table:
            self._backend.direct.allow_many(batch, NEVER)
        else:
            self._backend.allow_many(batch)
        return batch.answers

    def acquire(self, key="", cost=1, timeout=None):
        """Wait until `cost` fits, in turn with the key's other waiters, and return the allowed Decision.

        Raises RateLimitExceeded, consuming nothing, as soon as it is known that `timeout` seconds will not do.
        """
        decision = self.try_acquire(key, cost, timeout)
        return self.wait(self._need_queue(), key, cost, timeout) if decision is None else decision

    def _try_acquire(self, key, cost, timeout):
        return self.try_acquire(key, cost, timeout)

    @cython.final
    cdef inline Decision try_acquire(self, key, cost, timeout):
        """The uncontended `acquire`, which never waits for anything. None means that the caller must join the queue."""
        if timeout is not None and not (type(timeout) in (int, float) and timeout >= 0):
            return None
        if self._queue is not None and self._queue.crowded and self._queue.holds(key_bytes(key)):
            return None
        decision = route(self.backend(), key, cost, True, 0, 0)
        return None if decision is None or decision.outcome.wait else decision

    def _need_queue(self):
        if self._queue is None:
            queue = self.new_queue(self.backend())
            with cython.critical_section(self):
                if self._queue is None:
                    self._queue = queue
        return self._queue
