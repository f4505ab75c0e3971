from libc.stdint cimport uint64_t


cdef extern from "platform/files.h" nogil:
    void* map "fl_file_map"(int file, size_t bytes)
    void close "fl_file_close"(int file)
    uint64_t size "fl_file_size"(int file)
    bint reserve "fl_file_reserve"(int file, uint64_t offset, uint64_t bytes)
    void discard "fl_file_discard"(void* start, size_t bytes)
    void* enrol "fl_file_enrol"(int file, uint64_t* owner)
    bint owner_is_gone "fl_file_owner_is_gone"(int file, uint64_t owner)
