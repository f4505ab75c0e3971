from libc.stdint cimport uint64_t


cdef extern from "platform/atomics.h" nogil:
    uint64_t load "fl_load"(const uint64_t* at)
    void store "fl_store"(uint64_t* at, uint64_t value)
    void store128 "fl_store128"(void* at, uint64_t low, uint64_t high)
    uint64_t add_to "fl_add"(uint64_t* at, uint64_t amount)
    bint compare_and_swap "fl_swap"(uint64_t* at, uint64_t seen, uint64_t value)
    bint compare_and_swap128 "fl_swap128"(void* at, uint64_t seen_low, uint64_t seen_high, uint64_t low, uint64_t high)
    void order_loads "fl_order"()
    void relax "fl_relax"()
    void prefetch "fl_prefetch"(const void* address)
    bint unlikely "fl_unlikely"(bint condition)


cdef struct Pair:  # 16-byte aligned wherever it is shared
    uint64_t low
    uint64_t high


cdef inline void __fastcall raise_to(uint64_t* at, uint64_t value) noexcept nogil:
    cdef uint64_t seen = load(at)
    while seen < value and not compare_and_swap(at, seen, value):
        seen = load(at)


cdef inline Pair __fastcall load_pair(const Pair* at) noexcept nogil:
    """A `low` that was read between two sightings of the same `high`."""
    cdef Pair seen
    while True:
        seen.high = load(&at.high)
        seen.low = load(&at.low)
        if not unlikely(load(&at.high) != seen.high):
            return seen


cdef inline bint __fastcall compare_and_swap_pair(Pair* at, Pair seen, Pair value) noexcept nogil:
    return compare_and_swap128(at, seen.low, seen.high, value.low, value.high)


cdef inline void __fastcall store_pair(Pair* at, Pair value) noexcept nogil:
    """Both halves in one instruction, so that not even a kill can part them. A reader with no lock may see only one."""
    store128(at, value.low, value.high)


cdef inline void publish_pair(Pair* at, Pair value) noexcept nogil:
    """The same, for readers with no lock too."""
    while not compare_and_swap_pair(at, load_pair(at), value):
        pass
