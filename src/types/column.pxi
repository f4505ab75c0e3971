cimport cython
from cpython.buffer cimport PyBUF_RECORDS_RO, PyBuffer_Release, PyObject_CheckBuffer, PyObject_GetBuffer
from cpython.sequence cimport PySequence_Check
from libc.stdint cimport uint8_t
from libc.string cimport strchr

from base cimport integers
from base.integers cimport Integers
from hashing.fingerprint cimport Integer

from itertools import islice


cdef object MAX_SEQUENCE = 10**8  # Its snapshot can take 40 bytes for each item.
cdef object MAX_ARRAY = 2**32


cdef int check_length(str name, length, most) except -1:
    if length > most:
        raise ValueError(f"a batch takes at most {most:,} {name} of this type; give them in slices")
    return 0


cdef from_array(values, str name):
    """A NumPy, pandas or Arrow column as a buffer of numbers, or as a list."""
    import numpy

    array = numpy.asarray(values)
    if array.ndim != 1:
        raise TypeError(f"{name} must have one dimension, not {array.ndim}")
    if array.dtype.kind in "OSUT":
        check_length(name, len(array), MAX_SEQUENCE)
        return array.tolist()
    return array


cdef as_nanoseconds(times):
    """Dates as integers. Those of pandas may have a zone, and those of Arrow have no dtype."""
    if not hasattr(times, "__array__"):
        return times
    import numpy

    if getattr(getattr(times, "dtype", None), "tz", None):
        times = numpy.asarray(times, "datetime64[ns]")
    array = numpy.asarray(times)
    if array.dtype.kind != "M":
        return array
    if array.size and not numpy.datetime64("1970") <= array.min() <= array.max() < numpy.datetime64("2262-04-11"):
        raise ValueError("at must hold times from 1970 to 2262, and no NaT")
    return array.astype("datetime64[ns]", copy=False).view("int64")


@cython.final
@cython.no_gc
cdef class Column:
    """A batch's keys, costs or times: an integer buffer in place, or else a snapshot of the sequence."""

    cdef Py_buffer buffer
    cdef Integers integers
    cdef tuple items
    cdef Py_ssize_t size

    def __cinit__(self, values, str name not None):
        if type(values) is not list and hasattr(values, "__array__"):
            values = from_array(values, name)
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
