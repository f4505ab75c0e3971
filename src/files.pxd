"""A shared table's file. Its descriptor is used only while it still names that file: daemons close them all."""

from libc.stdint cimport uint64_t


cdef extern from "<sys/stat.h>" nogil:
    struct Stat "stat":
        uint64_t st_dev
        uint64_t st_ino

    int fstat(int descriptor, Stat* status)


cdef extern from "platform/files.h" nogil:
    void* map "fl_file_map"(int descriptor, size_t bytes)
    void close "fl_file_close"(int descriptor)
    uint64_t size "fl_file_size"(int descriptor)
    bint reserve "fl_file_reserve"(int descriptor, uint64_t offset, uint64_t bytes)
    void discard "fl_file_discard"(void* start, size_t bytes)
    void* enrol "fl_file_enrol"(int descriptor, uint64_t* owner)
    bint owner_is_gone "fl_file_owner_is_gone"(int descriptor, uint64_t owner)


cdef struct File:
    int descriptor
    uint64_t device
    uint64_t inode


cdef inline int descriptor(const File* file) noexcept nogil:
    """Or -1, on which every call fails."""
    cdef Stat status
    if fstat(file.descriptor, &status) != 0:
        return -1
    return file.descriptor if <uint64_t>status.st_dev == file.device and status.st_ino == file.inode else -1
