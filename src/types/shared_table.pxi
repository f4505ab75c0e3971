import os

cimport cython
from cpython.exc cimport PyErr_SetFromErrno
from libc.stdint cimport uint8_t, uint64_t, uintptr_t
from libc.string cimport memcmp, memcpy

from algorithms.rules cimport Rule
from base cimport system
from base.arithmetic cimport NEVER, SECOND, round_up
from base.atomics cimport Pair, compare_and_swap_pair, load, load_pair
from hashing cimport siphash
from hashing.fingerprint cimport Secrets
from table cimport file_format, files, locks, owners, shards, update, validate
from table.file_format cimport FORMAT, MAGIC, MAX_POLICIES, Preamble
from table.locks cimport Caller
from table.shards cimport Chunk, Shard


cdef int check_errno(int error) except -1:
    if error:
        raise OSError(error, os.strerror(error))
    return 0


def open_file(bytes path not None) -> int:
    cdef int descriptor = files.open(path)
    if descriptor < 0:
        PyErr_SetFromErrno(OSError)
    return descriptor


def boot_id() -> str:
    """A UUID that changes when the host's uptime starts again."""
    cdef char text[64]
    if not system.boot_id(text, sizeof(text)):
        raise OSError("the system does not give the id of this boot; on Linux, mount /proc")
    return text.decode().strip()


@cython.final
@cython.no_gc_clear
cdef class SharedTable(TableBase):
    """A table in a mapped file. `create` or `attach` it once; a file that will not do raises ValueError."""

    cdef Chunk chunk
    cdef uint64_t mapped
    cdef bytes identity
    cdef bytes path

    def __cinit__(
        self, tuple policies not None, ManualClockBase clock, bint admit_when_full, path, hooks, bytes identity not None
    ):
        self.configure(policies, clock, admit_when_full, path, hooks)
        self.identity, self.path, self.table.parallel = identity, os.fsencode(path), True

    def __dealloc__(self):
        if self.table.handle.path:
            owners.leave(&self.table.handle)
        if self.table.file:
            system.unmap(self.table.file, self.mapped)

    cdef uint64_t header_end(self) noexcept:
        return sizeof(Preamble) + file_format.header_bytes(self.table.policy_count, self.table.shards)

    cdef int map(self, int descriptor, uint64_t max_bytes) except -1:
        self.set_size(max_bytes, sizeof(Preamble))
        cdef uint64_t arena = file_format.arena_bytes(self.table.budget, self.table.shards, self.table.lock_free)
        self.mapped = self.header_end() + arena
        self.table.file = <Preamble*>files.map(descriptor, self.mapped)
        if not self.table.file:
            PyErr_SetFromErrno(OSError)
        self.set_header(self.table.file + 1)
        cdef uintptr_t start = <uintptr_t>self.table.file
        self.chunk = Chunk(NULL, start + self.header_end(), start + self.mapped)
        self.table.chunks = &self.chunk
        return 0

    cdef uint64_t seal(self):
        """Covers what never changes: whose file it is, its size limit and its secrets."""
        cdef Secrets* secrets = &self.table.header.secrets
        cdef bytes sealed = self.identity + b"%d" % self.table.file.max_bytes + (<char*>secrets)[:sizeof(Secrets)]
        return siphash.of_bytes(&secrets.long_keys, <const uint8_t*><char*>sealed, len(sealed))

    def create(self, int descriptor, uint64_t max_bytes):
        """Write an empty table into the file, which no one else can see yet."""
        self.map(descriptor, max_bytes)
        cdef uint64_t length = round_up(self.header_end(), system.page_size())
        check_errno(files.reserve(descriptor, 0, length, length))
        self.fill_header()
        cdef Preamble* preamble = self.table.file
        memcpy(preamble.magic, MAGIC, sizeof(preamble.magic))
        preamble.format, preamble.max_bytes, preamble.length = FORMAT, max_bytes, length
        preamble.seal = self.seal()

    def attach(self, int descriptor, uint64_t boot, uint64_t namespace_offset, uint64_t date):
        """Check the file, leaving it as it is if it is bad, then join it. Keeps the descriptor. Returns `max_bytes`."""
        self.open(descriptor)
        cdef Preamble preamble
        cdef bytes start = os.pread(descriptor, sizeof(Preamble), 0)
        if len(start) < <Py_ssize_t>sizeof(Preamble):
            raise ValueError("it is truncated, or is not a fastlimit table")
        memcpy(&preamble, <char*>start, sizeof(Preamble))
        if memcmp(preamble.magic, MAGIC, sizeof(preamble.magic)) != 0:
            raise ValueError("it is not a fastlimit table")
        if preamble.format != FORMAT:
            raise ValueError(f"its format is version {preamble.format}, and this release reads version {<int>FORMAT}")
        if files.size(descriptor) < preamble.length:
            raise ValueError("it is truncated")
        if preamble.max_bytes > 1ULL << 40:
            raise ValueError("it is damaged")
        self.map(descriptor, preamble.max_bytes)
        if preamble.length < self.header_end() or preamble.seal != self.seal():
            raise ValueError("it is damaged, or belongs to another limiter")
        cdef uint64_t epoch = date - system.uptime_ns()
        self.table.uptime_lead = namespace_offset
        if not self.is_sound():
            raise ValueError("it is damaged")
        self.table.epoch = self.adopt_epoch(boot, namespace_offset, epoch)
        self.version = self.read_version(self.version.policies)
        return preamble.max_bytes

    cdef int open(self, int descriptor) except -1:
        """Take over the descriptor."""
        status = os.fstat(descriptor)
        self.table.handle = files.File(self.path, status.st_dev, status.st_ino, descriptor, 0, NULL, NULL)
        owners.join(&self.table.handle)
        return check_errno(locks.enrol(&self.table))

    cdef bint is_sound(self) except -1:
        cdef Rule expected[MAX_POLICIES]
        cdef Rule stored[MAX_POLICIES]
        cdef Caller caller = self.caller(NEVER, True)
        cdef uint64_t index
        cdef Shard shard
        self.read_rules(self.version.policies, expected)
        update.read_rules(&self.table, stored, NULL)
        cdef bint sound = validate.rules_are_sound(&self.table, stored, expected)
        if not locks.acquire(&self.table, &self.table.header.arena_lock, &caller):
            self.finish(False, &caller)
        sound &= validate.regions_are_sound(&self.table)
        locks.release(&self.table.header.arena_lock)
        for index in range(self.table.shards + 1):
            if not sound:
                break
            if not locks.acquire(&self.table, &self.table.locks[index], &caller):
                self.finish(False, &caller)
            shard = shards.shard_at(&self.table, index)
            sound = not shard.region or validate.shard_is_sound(&self.table, &shard, expected)
            locks.release(&self.table.locks[index])
        self.finish(True, &caller)
        return sound

    cdef uint64_t adopt_epoch(self, uint64_t boot, uint64_t namespace_offset, uint64_t epoch) noexcept:
        """All processes add one offset to the host's uptime. The first after a boot sets it, from Unix time."""
        cdef Pair seen = load_pair(&self.table.file.clock)
        cdef uint64_t uptime = system.uptime_ns(), now = uptime + epoch
        cdef uint64_t last_used = load(&self.table.header.last_swept)
        if seen.high != boot:
            if now < last_used:  # the date has gone back; any use came within a second of that tidying
                now = last_used + SECOND
            compare_and_swap_pair(&self.table.file.clock, seen, Pair(now - uptime + namespace_offset, boot))
        return load_pair(&self.table.file.clock).low - namespace_offset
