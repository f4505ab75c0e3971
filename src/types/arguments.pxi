from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_GET_SIZE
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.number cimport PyIndex_Check, PyNumber_Index
from cpython.unicode cimport PyUnicode_DATA, PyUnicode_GET_LENGTH
from libc.stdint cimport uint8_t, uint64_t

from base.arithmetic cimport MAX_COST
from hashing cimport fingerprint
from hashing.fingerprint cimport Integer, Secrets


cdef extern from "Python.h":
    bint PyUnicode_IS_COMPACT_ASCII(object text)
    const char* PyUnicode_AsUTF8AndSize(object text, Py_ssize_t* size)
    void PyErr_Clear()


cpdef bytes key_bytes(key):
    """The one spelling of a key."""
    if isinstance(key, str):
        return str.encode(key, "utf-8", "surrogatepass")
    if isinstance(key, bytes):
        return PyBytes_AS_STRING(key)[:PyBytes_GET_SIZE(key)]
    if PyIndex_Check(key):
        return b"%d" % PyNumber_Index(key)
    raise TypeError(f"a key must be str, bytes or an integer, not {type(key).__name__}")


cdef inline uint64_t __fastcall fingerprint_of(const Secrets* secrets, key) except 0:
    """The fingerprint of `key_bytes(key)`, without making those bytes for the usual keys."""
    cdef const void* data = NULL
    cdef Py_ssize_t size = 0
    cdef long long number
    cdef uint64_t magnitude
    cdef int overflow
    if isinstance(key, str):
        if PyUnicode_IS_COMPACT_ASCII(key):
            data, size = PyUnicode_DATA(key), PyUnicode_GET_LENGTH(key)
        else:
            data = PyUnicode_AsUTF8AndSize(key, &size)
            if not data:  # a lone surrogate
                PyErr_Clear()
    elif isinstance(key, bytes):
        data, size = PyBytes_AS_STRING(key), PyBytes_GET_SIZE(key)
    elif isinstance(key, int) or PyIndex_Check(key):
        number = PyLong_AsLongLongAndOverflow(key, &overflow)
        if not overflow:
            magnitude = -<uint64_t>number if number < 0 else <uint64_t>number
            return fingerprint.of_integer(secrets, Integer(magnitude, number < 0))
    if not data:
        spelling = key_bytes(key)
        data, size = PyBytes_AS_STRING(spelling), PyBytes_GET_SIZE(spelling)
    return fingerprint.of_bytes(secrets, <const uint8_t*>data, size)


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
    return tuple([costs[policy] for policy in range(policy_count)])
