# An admitted hit is settled at most once, and released at most once. To a backend, both are a correction of its costs:
# settling changes only those of the rates, and releasing only those of the places.

from libc.stdint cimport uint64_t

from base.arithmetic cimport NEVER
from base.atomics cimport compare_and_swap, load, store
from table.file_format cimport MAX_POLICIES


cdef Decision own_decision(BackendBase backend, decision, str verb):
    if not isinstance(decision, Decision):
        raise TypeError(f"{verb} takes the Decision from hit or acquire, not {type(decision).__name__}")
    cdef BackendBase maker = (<Decision>decision)._backend
    if maker is not backend and (maker is None or maker.origin is not backend.origin):
        raise ValueError("this decision was made by another limiter, or is a copy")
    return <Decision>decision


def begin_settling(BackendBase backend not None, decision, cost):
    """The corrected costs, or None if there is nothing left to settle."""
    cdef uint64_t costs[MAX_POLICIES]
    cdef Py_ssize_t policy
    cdef Decision hit = own_decision(backend, decision, "settle")
    read_costs(cost, costs, backend.policy_count)
    if load(&hit.unsettled) and hit.per_policy and not isinstance(cost, tuple) and costs[0]:
        raise ValueError("a hit made with one cost per policy settles with one cost per policy, or with 0")
    if not compare_and_swap(&hit.unsettled, 1, 0):
        return None
    for policy in range(backend.policy_count):
        if backend.places >> policy & 1:
            costs[policy] = hit.costs[policy]
    return cost_tuple(costs, backend.policy_count)


cdef bint take_places(Decision hit, uint64_t* costs) noexcept:
    cdef Py_ssize_t policy
    if not hit._backend.places or not compare_and_swap(&hit.unreleased, 1, 0):
        return False
    for policy in range(hit._backend.policy_count):
        costs[policy] = 0 if hit._backend.places >> policy & 1 else hit.costs[policy]
    return True


def begin_release(BackendBase backend not None, decision):
    """The corrected costs, or None if there is nothing left to release."""
    cdef uint64_t costs[MAX_POLICIES]
    cdef Decision hit = own_decision(backend, decision, "release")
    return cost_tuple(costs, backend.policy_count) if take_places(hit, costs) else None


def reopen(Decision hit not None, *, bint release):
    """Let a table's correction be made again after a failure, which changed nothing. A server's may have."""
    if hit._backend.direct is not None:
        store(&hit.unreleased if release else &hit.unsettled, 1)


cdef bint release(BackendBase backend, decision) except -1:
    """Returns whether there was anything to release."""
    cdef uint64_t costs[MAX_POLICIES]
    cdef Decision hit = own_decision(backend, decision, "release")
    if not take_places(hit, costs):
        return False
    if hit._backend.direct is None:
        hit._backend.settle(hit, cost_tuple(costs, backend.policy_count))
        return True
    try:
        return hit._backend.direct.correct(hit, costs, NEVER)
    except Exception:
        reopen(hit, release=True)
        raise
