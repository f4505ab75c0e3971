"""The 64 bits that stand for a key in a table. Never zero, which marks an empty slot."""

from libc.stdint cimport UINT64_MAX, uint8_t, uint64_t

cimport siphash
from siphash cimport Secret


cdef struct Secrets:
    Secret text
    Secret integers[2]  # by sign


cdef struct Integer:
    uint64_t magnitude
    bint negative


cdef inline uint64_t __fastcall of_integer(const Secrets* secrets, Integer key) noexcept nogil:
    """A secret permutation, far cheaper than SipHash: integers of one sign cannot collide at all."""
    cdef const Secret* secret = &secrets.integers[key.negative]
    cdef uint64_t bits = stir(stir(stir(stir(key.magnitude ^ secret.k0)) + secret.k1))
    return bits or 1


cdef inline uint64_t stir(uint64_t bits) noexcept nogil:
    bits *= 0x9E3779B97F4A7C15ULL  # 2**64 over the golden ratio
    return bits ^ bits >> 32


cdef inline uint64_t __fastcall of_bytes(const Secrets* secrets, const uint8_t* data, size_t size) noexcept nogil:
    cdef Integer integer
    if spells_integer(data, size, &integer):
        return of_integer(secrets, integer)
    return siphash.of_bytes(&secrets.text, data, size) or 1


cdef inline bint __fastcall spells_integer(const uint8_t* data, size_t size, Integer* integer) noexcept nogil:
    """Whether the bytes are `str(n)` for an `n` of at most 64 bits and a sign. That makes "42" and 42 one key."""
    cdef size_t at
    cdef uint64_t digit
    if size == 0 or data[0] > c"9":
        return False
    integer.negative = data[0] == c"-"
    integer.magnitude = 0
    if size == <size_t>integer.negative or (data[integer.negative] == c"0" and size > 1):
        return False
    for at in range(<size_t>integer.negative, size):
        digit = <uint64_t>data[at] - 48
        if digit > 9 or (at >= 19 and integer.magnitude > (UINT64_MAX - digit) // 10):
            return False
        integer.magnitude = integer.magnitude * 10 + digit
    return True
