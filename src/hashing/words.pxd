"""Bytes as little-endian words."""

from libc.stdint cimport uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy


cdef inline uint64_t __fastcall read64(const uint8_t* at) noexcept nogil:
    cdef uint64_t word
    memcpy(&word, at, 8)
    return word


cdef inline uint64_t read32(const uint8_t* at) noexcept nogil:
    cdef uint32_t word
    memcpy(&word, at, 4)
    return word


cdef inline uint64_t __fastcall tail(const uint8_t* data, size_t size) noexcept nogil:
    """The last `size % 8` bytes, by overlapping reads that stay inside the data."""
    if size >= 8:
        return read64(data + size - 8) >> 8 >> (56 - size % 8 * 8)
    if size >= 4:
        return read32(data) | read32(data + size - 4) << (size - 4) * 8
    if size:
        return data[0] | <uint64_t>data[size // 2] << size // 2 * 8 | <uint64_t>data[size - 1] << (size - 1) * 8
    return 0
