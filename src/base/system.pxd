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
    void nap "fl_nap"(uint64_t ns)

    size_t page_size "fl_page_size"()
    void* map "fl_map"(size_t bytes)
    void unmap "fl_unmap"(void* start, size_t bytes)
    void discard "fl_discard"(void* start, size_t bytes)


cdef extern from "platform/processes.h" nogil:
    ctypedef struct Process "fl_process":
        bint runs
        uint64_t birth
        uint64_t image

    int process_id "fl_process_id"()
    Process find_process "fl_find_process"(int pid)
    bint boot_id "fl_boot_id"(char* text, size_t size)

    void block_forks "fl_block_forks"()
    void unblock_forks "fl_unblock_forks"()
    int at_fork "fl_at_fork"(void (*in_child)() noexcept nogil)
