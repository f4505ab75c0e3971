cimport cython
from cpython.buffer cimport PyBUF_RECORDS_RO, PyBuffer_Release, PyObject_CheckBuffer, PyObject_GetBuffer
from cpython.bytearray cimport PyByteArray_AS_STRING
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.sequence cimport PySequence_Check
from libc.stdint cimport uint8_t, uint64_t
from libc.string cimport strchr

from base cimport integers
from base.arithmetic cimport MAX_COST
from base.integers cimport Integers
from decide.batches cimport Work
from hashing.fingerprint cimport Integer, Secrets

from itertools import islice


cdef object MAX_SEQUENCE = 10**8  # Its snapshot can take 40 bytes for each item.
cdef object MAX_ARRAY = 2**32


cdef uint64_t* new_words(Py_ssize_t count) except NULL:
    cdef uint64_t* words = <uint64_t*>PyMem_Malloc(count * sizeof(uint64_t))
    if not words:
        raise MemoryError(f"no memory for a batch of {count}")
    return words


cdef int check_length(str name, length, most) except -1:
    if length > most:
        raise ValueError(f"a batch takes at most {most:,} {name} of this type; give them in slices")
    return 0


@cython.final
@cython.no_gc
cdef class Column:
    """A batch's keys or costs: an integer buffer in lookup, or else a snapshot of the sequence."""

    cdef Py_buffer buffer
    cdef Integers integers
    cdef tuple items
    cdef Py_ssize_t size

    def __cinit__(self, values, str name not None):
        cdef bint is_buffer = PyObject_CheckBuffer(values)
        if isinstance(values, (str, bytes, bytearray)) or not (is_buffer or PySequence_Check(values)):
            raise TypeError(f"{name} must be a sequence or an integer array, not {type(values).__name__}")
        if is_buffer:
            PyObject_GetBuffer(values, &self.buffer, PyBUF_RECORDS_RO)
            if self.buffer.ndim != 1:
                raise TypeError(f"{name} must have one dimension, not {self.buffer.ndim}")
            if self.view_integers():
                check_length(name, self.size, MAX_ARRAY)
                return
        try:
            length = len(values)
        except OverflowError:
            length = MAX_SEQUENCE + 1
        check_length(name, length, MAX_SEQUENCE)
        # Another kind of sequence may yield more than its length, even without end.
        self.items = tuple(values if type(values) in (list, tuple) else islice(values, length))
        self.size = len(self.items)

    def __dealloc__(self):
        PyBuffer_Release(&self.buffer)

    cdef bint view_integers(self) noexcept:
        cdef const char* code = self.buffer.format
        if not code:
            code = "B"
        cdef bint big_endian = code[0] in b">!"
        code += code[0] in b"@=<>!"
        if not code[0] or code[1] or not strchr("bhilqnBHILQN", code[0]) or self.buffer.itemsize not in (1, 2, 4, 8):
            return False
        cdef Py_ssize_t width = self.buffer.itemsize
        cdef Py_ssize_t stride = self.buffer.strides[0] if self.buffer.strides else width
        self.integers = Integers(<uint8_t*>self.buffer.buf, stride, width, code[0] >= c"a", big_endian)
        self.size = self.buffer.shape[0]
        return True

    cdef item(self, Py_ssize_t index):
        if self.items is not None:
            return self.items[index]
        cdef Integer integer = integers.item(&self.integers, index)
        return -<object>integer.magnitude if integer.negative else <object>integer.magnitude


@cython.final
@cython.no_gc
cdef class Batch:
    """The arguments of allow_many, checked in full before any is decided, and a place for the answers."""

    cdef Column keys
    cdef Py_ssize_t policy_count
    cdef Work work
    cdef public Py_ssize_t done  # how many keys have been decided
    cdef bytearray flags
    cdef readonly object answers

    def __cinit__(self, keys, costs, Py_ssize_t policy_count):
        if policy_count < 1:
            raise ValueError("a batch needs a policy")
        self.keys, self.policy_count = Column(keys, "keys"), policy_count
        self.work.integers = self.keys.integers
        if not isinstance(costs, int) and PySequence_Check(costs) and getattr(costs, "ndim", 1):
            self.read_cost_column(Column(costs, "costs"))
        else:
            self.work.costs = new_words(policy_count)
            read_costs(costs, <uint64_t*>self.work.costs, policy_count)
        self.flags = bytearray(self.keys.size)
        self.answers = memoryview(self.flags).cast("?")
        self.work.answers = <uint8_t*>PyByteArray_AS_STRING(self.flags)

    def __dealloc__(self):
        PyMem_Free(<void*>self.work.costs)
        PyMem_Free(<void*>self.work.fingerprints)

    cdef int read_cost_column(self, Column column) except -1:
        cdef Py_ssize_t index, policy
        cdef Integer cost
        if column.size != self.keys.size:
            raise ValueError(f"expected one cost for each of the {self.keys.size} keys, got {column.size}")
        cdef uint64_t* row = new_words(column.size * self.policy_count)
        self.work.costs, self.work.row_step = row, self.policy_count
        for index in range(column.size):
            cost = integers.item(&column.integers, index) if column.items is None else Integer(0, True)
            if cost.negative:  # an object to convert, or an error to word
                read_costs(column.item(index), row, self.policy_count)
            else:
                for policy in range(self.policy_count):
                    row[policy] = min(cost.magnitude, MAX_COST)
            row += self.policy_count
        return 0

    cdef int take_fingerprints(self, const Secrets* secrets) except -1:
        cdef Py_ssize_t index
        cdef uint64_t* fingerprints
        if self.keys.items is not None and not self.work.fingerprints:
            self.work.fingerprints = fingerprints = new_words(self.keys.size)
            for index in range(self.keys.size):
                fingerprints[index] = fingerprint_of(secrets, self.keys.items[index])
        return 0

    def requests(self, Py_ssize_t start, Py_ssize_t count) -> list:
        """Up to `count` (key, costs) pairs, for backends written in Python. The first slice checks every key."""
        cdef Py_ssize_t index
        for key in self.keys.items if start == 0 and self.keys.items else ():
            if not isinstance(key, (str, bytes)):
                key_bytes(key)
        cdef Py_ssize_t step = self.work.row_step
        return [
            (key_bytes(self.keys.item(index)), cost_tuple(self.work.costs + index * step, self.policy_count))
            for index in range(self.keys.size)[start:][:count]
        ]
