from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.number cimport PyIndex_Check
from libc.stdint cimport uint64_t

from base.arithmetic cimport MAX_COST
from base.atomics cimport unlikely


cdef object ONE = 1


cdef inline int __fastcall read_costs(cost, uint64_t* costs, Py_ssize_t policy_count) except -1:
    """Fill in one cost per policy."""
    cdef Py_ssize_t policy
    cdef uint64_t each
    if cost is not ONE and isinstance(cost, tuple):
        return read_cost_tuple(<tuple>cost, costs, policy_count)
    each = 1 if cost is ONE else read_cost(cost)
    costs[0] = each
    for policy in range(1, policy_count):
        costs[policy] = each
    return 0


cdef inline int __fastcall read_hit_costs(cost, uint64_t* costs, Py_ssize_t policy_count, uint64_t places) except -1:
    """`places` has a bit for each Concurrency, where a hit takes one place unless a tuple says otherwise."""
    cdef Py_ssize_t policy
    read_costs(cost, costs, policy_count)
    if unlikely(places != 0) and not isinstance(cost, tuple):
        for policy in range(policy_count):
            if places >> policy & 1:
                costs[policy] = 1
    return 0


cdef int read_cost_tuple(tuple cost, uint64_t* costs, Py_ssize_t policy_count) except -1:
    cdef Py_ssize_t policy
    if len(cost) != policy_count:
        raise ValueError(f"expected one cost for each of the limiter's {policy_count} policies, got {len(cost)}")
    for policy in range(policy_count):
        costs[policy] = read_cost(cost[policy])
    return 0


cdef long long read_cost(cost) except -1:
    cdef int overflow
    if not (isinstance(cost, int) or PyIndex_Check(cost)):
        raise TypeError(f"a cost must be an integer, or a tuple of one per policy, not {type(cost).__name__}")
    cdef long long number = PyLong_AsLongLongAndOverflow(cost, &overflow)
    if overflow <= 0 and number < 0:
        raise ValueError("a cost must not be negative; settle() gives permits back")
    return MAX_COST if overflow else min(<uint64_t>number, MAX_COST)


cdef tuple cost_tuple(const uint64_t* costs, Py_ssize_t policy_count):
    return (costs[0],) if policy_count == 1 else tuple([costs[policy] for policy in range(policy_count)])
