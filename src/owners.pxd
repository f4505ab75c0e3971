"""The number that a process writes into a shared table's locks, and telling whether that process is gone.

There are two signs of life, and an owner is gone only if both are seen to be missing:

- It locks the file's bytes at the offset of its number. That shows in every PID namespace, and ends with an exit or an
  exec. On overlayfs and macOS it also ends if the process closes the descriptor.
- Its number names its process. That needs no descriptor, but shows only within its PID namespace.
"""

from libc.errno cimport ENOLCK
from libc.stdint cimport uint64_t

cimport files
cimport system
from files cimport File
from fingerprint cimport stir
from system cimport Process


cdef enum:
    # A number is (process id, digest of its birth, digest of its image), above the bits that waiters use.
    MARK_BITS = 9
    IMAGE_BITS = 15
    BIRTH_BITS = 16
    BIRTH_SHIFT = MARK_BITS + IMAGE_BITS
    PID_SHIFT = BIRTH_SHIFT + BIRTH_BITS
    OWNER_BITS = PID_SHIFT + 22


cdef inline uint64_t digest(uint64_t detail, int bits) noexcept nogil:
    """All ones if the detail is not known."""
    cdef uint64_t unknown = (1ULL << bits) - 1
    return stir(stir(detail)) % unknown if detail else unknown


cdef inline bint may_match(uint64_t field, uint64_t detail, int bits) noexcept nogil:
    field %= 1ULL << bits
    return not detail or field == digest(0, bits) or field == digest(detail, bits)


cdef inline uint64_t own_number() noexcept nogil:
    cdef uint64_t pid = system.process_id()
    cdef Process own = system.find_process(pid)
    return pid << PID_SHIFT | digest(own.birth, BIRTH_BITS) << BIRTH_SHIFT | digest(own.image, IMAGE_BITS) << MARK_BITS


cdef inline int show(File* file, uint64_t owner) noexcept nogil:
    """Take this process's lock on the file, and check that it shows. Returns 0 or an errno."""
    system.block_forks()
    cdef int error = 0 if files.names(file, file.descriptor) else files.reopen(file)
    if not error:
        if not files.lock(file.descriptor, owner, 1 << MARK_BITS, file.inherited):
            error = ENOLCK
        elif files.is_locked(file.descriptor, owner) != 1:
            error = ENOLCK
        elif not file.pin and not file.inherited:
            file.pin = files.map(file.descriptor, 1)
    system.unblock_forks()
    return error


cdef inline int restore(File* file, uint64_t owner) noexcept nogil:
    """Make the descriptor usable, and show the lock again, if the program has closed it. Returns 0 or an errno."""
    return 0 if files.names(file, file.descriptor) else show(file, owner)


cdef inline bint is_gone(const File* file, uint64_t word) noexcept nogil:
    """Whether the owner that a lock's word names is known to be gone."""
    if word >> OWNER_BITS:
        return True
    if files.is_locked(file.descriptor, word) != 0:
        return False
    cdef Process found = system.find_process(word >> PID_SHIFT)
    return not (
        found.runs
        and may_match(word >> BIRTH_SHIFT, found.birth, BIRTH_BITS)
        and may_match(word >> MARK_BITS, found.image, IMAGE_BITS)
    )
