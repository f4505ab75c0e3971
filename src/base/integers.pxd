"""Reading a one-dimensional buffer of integers of any width, byte order, alignment and stride."""

from libc.stdint cimport uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy

from hashing.fingerprint cimport Integer


cdef struct Integers:
    const uint8_t* start
    Py_ssize_t stride
    Py_ssize_t width  # 1, 2, 4 or 8 bytes
    bint is_signed
    bint big_endian


cdef inline Integer __fastcall item(const Integers* integers, Py_ssize_t index) noexcept nogil:
    cdef const uint8_t* at = integers.start + index * integers.stride
    cdef uint64_t bits = at[0], sign = 1ULL << (integers.width * 8 - 1)
    cdef uint32_t four
    cdef uint16_t two
    cdef Py_ssize_t byte
    if integers.big_endian:
        for byte in range(1, integers.width):
            bits = bits << 8 | at[byte]
    elif integers.width == 8:
        memcpy(&bits, at, 8)
    elif integers.width == 4:
        memcpy(&four, at, 4)
        bits = four
    elif integers.width == 2:
        memcpy(&two, at, 2)
        bits = two
    if integers.is_signed and bits & sign:
        return Integer((sign << 1) - bits, True)
    return Integer(bits, False)
