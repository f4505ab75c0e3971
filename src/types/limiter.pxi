cimport cython
from cpython.object cimport PyObject, PyTypeObject
from libc.stdint cimport uint64_t
from libc.string cimport memset

from algorithms.rules cimport State
from base.arithmetic cimport NEVER
from base.atomics cimport compare_and_swap, increment, load, store, unlikely
from base.system cimport FREE_THREADED
from decide cimport fast_path
from decide.outcomes cimport ALLOWED, UNDECIDED, Request, Verdict
from table.shards cimport MAX_POLICIES, Table

from fastlimit.errors import LockTimeout


cdef extern from "Python.h":
    """
    #if PY_VERSION_HEX >= 0x030E0000
    #define fl_defer_refcount(object) ((void)PyUnstable_Object_EnableDeferredRefcount(object))
    #else
    #define fl_defer_refcount(object) ((void)(object))
    #endif
    """
    void defer_refcount "fl_defer_refcount"(object instance)

    const int METH_FASTCALL, METH_KEYWORDS

    ctypedef struct PyMethodDef:
        const char* ml_name
        void* ml_meth
        int ml_flags
        const char* ml_doc

    ctypedef struct PyMethodDescrObject:
        PyMethodDef* d_method

    object PyDescr_NewMethod(PyTypeObject* owner, PyMethodDef* method)


cdef enum:
    BUSY_CALLS = 1000

ctypedef object (*FastCall)(object self, PyObject** arguments, Py_ssize_t count, PyObject* keywords)

cdef PyMethodDef allow_method
cdef FastCall parse_and_allow


cdef object allow_by_position(object self, PyObject** arguments, Py_ssize_t count, PyObject* keywords):
    """`allow(key)` is the commonest call, so it skips Cython's general parsing of arguments."""
    if unlikely(count != 1 or keywords != NULL):
        return parse_and_allow(self, arguments, count, keywords)
    return <bint>allow(<LimiterBase>self, <object>arguments[0], ONE)


cdef inline int __fastcall allow(LimiterBase limiter, key, cost) except -1:
    cdef uint64_t costs[MAX_POLICIES]
    cdef Table* table = limiter.table
    # Without a GIL, threads would fight over its reference count. But an object whose count is deferred keeps its
    # memory and its file until a collection, so only a limiter in real use has that done.
    if FREE_THREADED and unlikely(load(&limiter.calls) < BUSY_CALLS) and increment(&limiter.calls) == BUSY_CALLS:
        defer_refcount(limiter)
    if unlikely(table == NULL):
        return limiter._backend.allow(key_bytes(key), limiter._costs(cost))
    cdef Request request = Request(fingerprint_of(&table.header.secrets, key), &costs[0], True, NEVER, 0)
    read_costs(cost, costs, limiter.policy_count)
    cdef Verdict verdict = fast_path.decide(table, request, NULL)
    if unlikely(verdict == UNDECIDED):
        return TableBackend.decide(<TableBackend>limiter._backend, request, NULL, NEVER)
    return verdict == ALLOWED


@cython.no_gc_clear
cdef class LimiterBase:
    """The base of Limiter: the verbs that must not cost a Python frame, and the checking of their arguments."""

    cdef Table* table  # the backend's; NULL if that is written in Python
    cdef Py_ssize_t policy_count
    cdef uint64_t bound
    cdef uint64_t calls  # of `allow`, up to BUSY_CALLS
    cdef readonly object _backend
    cdef public object _queue  # the WaitQueue, once anyone has needed it
    cdef public bint _crowded  # whether anything is in it

    @classmethod
    def _claim_methods(cls):
        """The interpreter's fastest call needs a method to belong to the instance's exact type."""
        global allow_method, parse_and_allow
        cdef PyMethodDef* method
        for name in ("allow", "hit", "peek", "allow_many", "acquire", "_decide", "_grant"):
            descriptor = LimiterBase.__dict__[name]
            method = (<PyMethodDescrObject*>descriptor).d_method
            if name == "allow" and method.ml_flags == METH_FASTCALL | METH_KEYWORDS:
                allow_method, parse_and_allow = method[0], <FastCall>method.ml_meth
                method = &allow_method
                method.ml_meth = <void*>allow_by_position
            setattr(cls, name, PyDescr_NewMethod(<PyTypeObject*>cls, method))

    def _bind(self, backend):
        policy_count = len(backend.policies)
        if not compare_and_swap(&self.bound, 0, 1):
            raise RuntimeError("a limiter is initialised only once")
        self._backend, self.policy_count = backend, policy_count
        if isinstance(backend, TableBackend):
            self.table = &(<TableBackend>backend).table

    def allow(self, key="", cost=1):
        """Consume `cost` if it fits now, and say whether it did. The fastest verb."""
        return <bint>allow(self, key, cost)

    def hit(self, key="", cost=1):
        """Consume `cost` if it fits now, and return the Decision."""
        return self.decide(key, cost, True, NEVER, NEVER)

    def peek(self, key="", cost=1):
        """The Decision that `hit` would make, with `remaining` and `reset_after` as they stand. Consumes nothing."""
        return self.decide(key, cost, False, NEVER, NEVER)

    def allow_many(self, keys, costs=1):
        """`allow` on each key in order, as a memoryview of bools. A bad element raises before any is consumed.

        `keys` is a sequence or an integer array; `costs` is one integer, or one cost per key.
        """
        cdef Batch batch = Batch.__new__(Batch, keys, costs, self.policy_count)
        self._backend.allow_many(batch)
        return batch.answers

    def acquire(self, key="", cost=1, timeout=None):
        """Wait until `cost` fits, in turn with the key's other waiters, and return the allowed Decision.

        Raises RateLimitExceeded, consuming nothing, as soon as it is known that `timeout` seconds will not do.
        """
        decision = self.grant(key, cost, timeout)
        return self._wait(key, cost, timeout) if decision is None else decision

    def _grant(self, key, cost, timeout):
        return self.grant(key, cost, timeout)

    @cython.final
    cdef inline Decision grant(self, key, cost, timeout):
        """The uncontended `acquire`, which never waits for anything. None leaves the call to the waiting room."""
        if not self.table or (timeout is not None and not (type(timeout) in (int, float) and timeout >= 0)):
            return None
        if self._crowded and self._queue.holds(key_bytes(key)):
            return None
        try:
            decision = self.decide(key, cost, True, 0, 0)
        except LockTimeout:
            return None
        return None if decision.outcome.wait else decision

    def _decide(self, key, cost, bint consume, uint64_t max_delay_ns, uint64_t block_ns):
        return self.decide(key, cost, consume, max_delay_ns, block_ns)

    @cython.final
    cdef Decision decide(self, key, cost, bint consume, uint64_t max_delay, uint64_t block_ns):
        cdef Table* table = self.table
        if unlikely(not isinstance(key, (str, int, bytes))):
            key = key_bytes(key)  # The decision keeps its key, which must not change before it is settled.
        if unlikely(table == NULL):
            answer = self._backend.decide(key_bytes(key), self._costs(cost), consume, max_delay)
            return self._issue(answer, key, cost, consume)
        cdef Decision decision = Decision.__new__(Decision)
        decision.make_room(self.policy_count)
        cdef uint64_t fingerprint = fingerprint_of(&table.header.secrets, key)
        cdef Request request = Request(fingerprint, decision.costs, consume, max_delay, 0)
        read_costs(cost, decision.costs, self.policy_count)
        cdef TableBackend backend = <TableBackend>self._backend
        cdef PolicyVersion policy_version = backend.known_policy_version()
        if fast_path.decide(table, request, &decision.outcome) == UNDECIDED:
            backend.decide(request, &decision.outcome, block_ns)
        if unlikely(policy_version.version != decision.outcome.version):
            policy_version = backend.policy_version_from(policy_version, decision.outcome.version)
            if policy_version.version != decision.outcome.version:  # its numbers came and went unseen: no refund
                memset(decision.outcome.receipts, 0, self.policy_count * sizeof(State))
        decision.policy, decision._ticket = policy_version.policies[decision.outcome.policy], policy_version
        return self.issue(decision, key, cost, consume)

    def _costs(self, cost):
        """A cost, checked, as one per policy."""
        cdef uint64_t costs[MAX_POLICIES]
        read_costs(cost, costs, self.policy_count)
        return cost_tuple(costs, self.policy_count)

    def _issue(self, Decision decision not None, key, cost, bint consume):
        """Make the backend's answer this limiter's own, ready to be settled."""
        return self.issue(decision, key, cost, consume)

    @cython.final
    cdef inline Decision issue(self, Decision decision, key, cost, bint consume):
        decision.backend, decision._key, decision.per_policy = self._backend, key, isinstance(cost, tuple)
        decision.unsettled = consume and decision.outcome.wait == 0
        return decision

    def _unclaim(self, Decision decision not None):
        """After a settlement that failed. A table has then changed nothing; a server may have."""
        if self.table and decision.backend is self._backend and decision.costs:
            store(&decision.unsettled, 1)

    def _claim(self, decision, cost):
        """The costs to settle the decision at, once; None if there is nothing to settle."""
        if not isinstance(decision, Decision):
            raise TypeError(f"settle takes the Decision from hit or acquire, not {type(decision).__name__}")
        cdef Decision hit = <Decision>decision
        if hit.backend is not self._backend:
            raise ValueError("this decision was made by another limiter, or is a copy")
        costs = self._costs(cost)
        if load(&hit.unsettled) and hit.per_policy and not isinstance(cost, tuple) and costs[0]:
            raise ValueError("a hit made with one cost per policy settles with one cost per policy, or with 0")
        return costs if compare_and_swap(&hit.unsettled, 1, 0) else None
