"""A shared table's file, and this process's descriptor of it.

Each process has an open file description of its own, so that its lock on the file ends when it does. A descriptor is
used only while it still names the file, since daemons close them all.
"""

from libc.errno cimport ENOENT, errno
from libc.stdint cimport uint64_t

cimport system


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
    bint lock "fl_file_lock"(int descriptor, uint64_t start, uint64_t bytes, bint by_process)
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
    bint inherited  # the description is the parent's, because the file could not be reopened
    void* pin  # a mapping of the description. Most file systems then keep its lock when the descriptor is closed.
    File* next


cdef inline bint names(const File* file, int descriptor) noexcept nogil:
    cdef Stat status
    return fstat(descriptor, &status) == 0 and <uint64_t>status.st_dev == file.device and status.st_ino == file.inode


cdef inline int reopen(File* file) noexcept nogil:
    """Replace the descriptor with one of a new description. Returns 0 or an errno."""
    cdef bint was_open = names(file, file.descriptor)
    cdef int descriptor = open(file.path)
    if descriptor < 0:
        return errno
    if not names(file, descriptor):
        close(descriptor)
        return ENOENT
    if was_open:
        close(file.descriptor)
    cdef File* other = <File*>first_file
    while other:  # Any file that had this number has lost it, and must not close it.
        if other.descriptor == descriptor:
            other.descriptor = -1
        other = other.next
    file.descriptor, file.inherited = descriptor, False
    return 0


cdef inline void track(File* file) noexcept nogil:
    global first_file
    system.block_forks()
    file.next, first_file = <File*>first_file, file
    system.unblock_forks()


cdef inline void untrack(File* file) noexcept nogil:
    """Also closes it."""
    cdef File** link = <File**>&first_file
    system.block_forks()
    while link[0] != file:
        link = &link[0].next
    link[0] = file.next
    unpin(file)
    if names(file, file.descriptor):
        close(file.descriptor)
    system.unblock_forks()


cdef inline void unpin(File* file) noexcept nogil:
    if file.pin:
        system.unmap(file.pin, 1)
    file.pin = NULL


cdef inline void leave_parent() noexcept nogil:
    """Runs in a forked child, before it can drop the privileges that opening the files takes."""
    cdef File* file = <File*>first_file
    while file:
        unpin(file)
        file.inherited = reopen(file) != 0
        file = file.next
    system.unblock_forks()
