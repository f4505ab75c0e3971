"""A shared table's file, and this process's descriptor of it.

A descriptor is used only while it still names the file, since daemons close them all.
"""

from libc cimport errno
from libc.stdint cimport uint64_t


cdef extern from "<sys/stat.h>" nogil:
    struct Stat "stat":
        uint64_t st_dev
        uint64_t st_ino

    int fstat(int descriptor, Stat* status)


cdef extern from "platform/files.h" nogil:
    int open "fl_file_open"(const char* path)
    void close "fl_file_close"(int descriptor)
    void* map "fl_file_map"(int descriptor, size_t bytes)
    uint64_t size "fl_file_size"(int descriptor)
    int reserve "fl_file_reserve"(int descriptor, uint64_t start, uint64_t end, uint64_t length)
    bint is_out_of_space "fl_file_is_out_of_space"(int error)
    void discard "fl_file_discard"(void* start, size_t bytes)
    bint lock "fl_file_lock"(int descriptor, uint64_t start, uint64_t bytes)
    void* pin_lock "fl_file_pin_lock"(int descriptor, uint64_t start, uint64_t bytes)
    int is_locked "fl_file_is_locked"(int descriptor, uint64_t byte)


cdef extern from *:
    """
    static void *fl_first_file;
    """
    void* first_file "fl_first_file"  # of all that are tracked; a .pxd cannot own a variable


cdef struct File:  # changed only while forks are blocked
    const char* path
    uint64_t device
    uint64_t inode
    int descriptor
    uint64_t owner  # this process's number; 0 until it has one
    void* pin  # the mapping that keeps this process's lock on the file, if one does
    File* next


cdef inline bint names(const File* file, int descriptor) noexcept nogil:
    cdef Stat status
    return fstat(descriptor, &status) == 0 and <uint64_t>status.st_dev == file.device and status.st_ino == file.inode


cdef inline int open_again(const File* file) noexcept nogil:
    """A descriptor of a new open file description, or -1 with errno set."""
    cdef int descriptor = open(file.path)
    cdef File* other = <File*>first_file
    if descriptor < 0:
        return -1
    while other:  # Any file that had this number has lost it, and must not close it.
        if other.descriptor == descriptor:
            other.descriptor = -1
        other = other.next
    if names(file, descriptor):
        return descriptor
    close(descriptor)
    errno.errno = errno.ENOENT
    return -1
