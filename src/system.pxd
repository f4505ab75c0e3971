from libc.stdint cimport uint64_t


cdef extern from *:
    const bint FREE_THREADED "CYTHON_COMPILING_IN_CPYTHON_FREETHREADING"


cdef extern from "platform/system.h" nogil:
    uint64_t forks "fl_forks"
    int count_forks "fl_count_forks"()

    uint64_t uptime_ns "fl_uptime_ns"()
    uint64_t ticks "fl_ticks"()
    uint64_t ticks_fenced "fl_ticks_fenced"()
    void yield_cpu "fl_yield"()
    void nap "fl_nap"()

    size_t page_size "fl_page_size"()
    void* map "fl_map"(size_t bytes)
    void unmap "fl_unmap"(void* start, size_t bytes)
    void discard "fl_discard"(void* start, size_t bytes)
