# A call that wants a Decision passes through `route`, which checks the user's arguments and hands them to a backend.

cimport cython
from libc.stdint cimport uint64_t

from base.arithmetic cimport NEVER
from base.atomics cimport compare_and_swap, load, store, unlikely
from table.file_format cimport MAX_POLICIES


@cython.no_gc_clear
cdef class BackendBase:
    """The compiled part of fastlimit.backend.Backend, which declares the verbs that are called here.

    A backend that only passes calls on to a table gives that as `direct`, and decisions then skip its Python code.
    """

    cdef readonly Py_ssize_t policy_count
    cdef readonly ManualClockBase clock
    cdef TableBase direct

    def __init__(self, Py_ssize_t policy_count, ManualClockBase clock, TableBase direct=None):
        if self.policy_count or not 0 < policy_count <= MAX_POLICIES:
            raise ValueError(f"a backend is initialised once, with 1 to {MAX_POLICIES} policies")
        self.policy_count, self.clock, self.direct = policy_count, clock, direct


cdef inline Decision route(BackendBase backend, key, cost, bint consume, uint64_t max_delay, uint64_t block_ns):
    """With a `block_ns` of 0, this returns None where it would block."""
    cdef Decision decision
    if unlikely(not isinstance(key, (str, int, bytes))):
        key = key_bytes(key)  # The decision keeps its key, which must not change before it is settled.
    if backend.direct is not None:
        decision = backend.direct.make_decision(key, cost, consume, max_delay, block_ns)
    elif block_ns:
        decision = backend.decide(key_bytes(key), check_costs(backend, cost), consume, max_delay, block_ns)
    else:
        decision = backend.try_decide(key_bytes(key), check_costs(backend, cost), consume, max_delay)
    return None if decision is None else issue(backend, decision, key, cost, consume)


def decide(BackendBase backend not None, key, cost, bint consume, uint64_t max_delay_ns, uint64_t block_ns):
    return route(backend, key, cost, consume, max_delay_ns, block_ns or 1)


def try_hit(BackendBase backend not None, key, cost):
    """The Decision, or None if making it would block."""
    return route(backend, key, cost, True, NEVER, 0)


cpdef tuple check_costs(BackendBase backend, cost):
    """One cost for each policy."""
    cdef uint64_t costs[MAX_POLICIES]
    read_costs(cost, costs, backend.policy_count)
    return cost_tuple(costs, backend.policy_count)


cpdef inline Decision issue(BackendBase backend, Decision decision, key, cost, bint consume):
    """Make a backend's answer ready for the user to settle."""
    decision.backend, decision._key, decision.per_policy = backend, key, isinstance(cost, tuple)
    decision.unsettled = consume and decision.outcome.wait == 0
    return decision


def claim(BackendBase backend not None, decision, cost):
    """The costs to settle a decision at. Only the first claim on an admitted hit gets them; the others get None."""
    if not isinstance(decision, Decision):
        raise TypeError(f"settle takes the Decision from hit or acquire, not {type(decision).__name__}")
    cdef Decision hit = <Decision>decision
    if hit.backend is not backend:
        raise ValueError("this decision was made by another limiter, or is a copy")
    costs = check_costs(backend, cost)
    if load(&hit.unsettled) and hit.per_policy and not isinstance(cost, tuple) and costs[0]:
        raise ValueError("a hit made with one cost per policy settles with one cost per policy, or with 0")
    return costs if compare_and_swap(&hit.unsettled, 1, 0) else None


def unclaim(Decision decision not None):
    """Let a table's decision be settled again after a failure, which changed nothing. A server's may have."""
    if decision.costs:
        store(&decision.unsettled, 1)
