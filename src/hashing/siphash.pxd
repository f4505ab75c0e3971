"""SipHash-1-3 (Aumasson and Bernstein)."""

from libc.stdint cimport uint8_t, uint64_t

from hashing.words cimport read64, tail


cdef struct Secret:
    uint64_t k0
    uint64_t k1


cdef struct Sip:
    uint64_t v0
    uint64_t v1
    uint64_t v2
    uint64_t v3


cdef inline uint64_t rotate(uint64_t word, int bits) noexcept nogil:
    return word << bits | word >> (64 - bits)


cdef inline void mix(Sip* s) noexcept nogil:
    s.v0 += s.v1
    s.v2 += s.v3
    s.v1 = rotate(s.v1, 13) ^ s.v0
    s.v3 = rotate(s.v3, 16) ^ s.v2
    s.v0 = rotate(s.v0, 32) + s.v3
    s.v2 += s.v1
    s.v1 = rotate(s.v1, 17) ^ s.v2
    s.v3 = rotate(s.v3, 21) ^ s.v0
    s.v2 = rotate(s.v2, 32)


cdef inline Sip start(const Secret* secret) noexcept nogil:
    return Sip(
        secret.k0 ^ 0x736F6D6570736575ULL,
        secret.k1 ^ 0x646F72616E646F6DULL,
        secret.k0 ^ 0x6C7967656E657261ULL,
        secret.k1 ^ 0x7465646279746573ULL,
    )


cdef inline void absorb(Sip* s, uint64_t word) noexcept nogil:
    s.v3 ^= word
    mix(s)
    s.v0 ^= word


cdef inline uint64_t __fastcall finish(Sip* s, uint64_t last_word) noexcept nogil:
    absorb(s, last_word)
    s.v2 ^= 0xFF
    mix(s)
    mix(s)
    mix(s)
    return s.v0 ^ s.v1 ^ s.v2 ^ s.v3


cdef inline uint64_t of_bytes(const Secret* secret, const uint8_t* data, size_t size) noexcept nogil:
    cdef Sip s = start(secret)
    cdef size_t word
    for word in range(size // 8):
        absorb(&s, read64(data + word * 8))
    return finish(&s, tail(data, size) | <uint64_t>size << 56)
