"""Everything that fixes a shared file's shape. A change here needs a new FORMAT and a migration.

A table holds offsets from its header, never pointers, so that it can live in a file. Rules, cells, log entries and
fingerprints are stored too, as algorithms/ and hashing/ make them. Any change to these fails tests/formats.
"""

from libc.stdint cimport uint64_t

from algorithms.rules cimport LIVE, Rule
from base.arithmetic cimport round_up, saturating_sub
from base.atomics cimport Pair
from hashing.fingerprint cimport Secrets


cdef extern from *:
    const char* MAGIC '"fastlimit table\\n"'


cdef enum:
    FORMAT = 1
    MAX_POLICIES = 64
    MAX_SHARDS = 256
    CACHE_LINE = 64
    PADDED_BIT = 31
    GLOBAL_FINGERPRINT = 1  # of the one slot in the last shard, which holds the per_key=False policies


cdef struct Preamble:  # what a file holds before its header
    char magic[16]
    uint64_t format
    uint64_t max_bytes
    Pair clock  # (Unix time minus the host's uptime, the boot that this holds for)
    uint64_t seal
    uint64_t length  # that the file has had; anything shorter was truncated


cdef struct Header:  # followed by two sets of rules, the shards' views and the shards' locks
    # Read by every decision
    Secrets secrets
    uint64_t version  # of the numbers; its low bit picks the rules and the `since` in force
    uint64_t sweep_at
    uint64_t since[2]  # when a version began
    uint64_t padding[2]
    # Written by rebuilds and updates
    uint64_t update_lock
    uint64_t arena_lock
    uint64_t generations
    uint64_t used  # bytes in all regions
    uint64_t largest  # bytes in the largest
    uint64_t overflowed
    uint64_t collisions  # failed compare-and-swaps
    uint64_t last_swept


cdef struct Region:  # a shard's memory: this, then its slots, then a heap for state that outgrows a cell
    # Odd words stay below 2**63, so that none looks like a live cell to a stalled reader.
    uint64_t room_at  # when enough keys will be idle to make a sweep worth its time
    uint64_t bytes
    uint64_t sweep_at
    uint64_t version  # that all its cells are in
    uint64_t full_within  # the allowance in which it last failed to make room, or 0
    uint64_t max_keys
    uint64_t keys  # slots taken
    uint64_t forgotten  # of those, keys that were reset, or refunded to nothing
    uint64_t heap_start
    uint64_t heap_top
    uint64_t latest  # the last time that a holder of its lock went by
    uint64_t padding


# A cell for each policy follows each slot. In a padded shard the cells come after all the slots instead, a cache
# line each, so that cores deciding for different keys never write to a line that the other reads.
cdef struct Slot:
    uint64_t fingerprint  # never changes once set
    uint64_t forgotten


cdef inline uint64_t count_shards(uint64_t max_bytes, uint64_t policy_count) noexcept nogil:
    """Enough shards that a rebuild is brief and needs little spare room, and few enough that each holds many keys."""
    cdef uint64_t shards = 1
    while shards < MAX_SHARDS and max_bytes // shards >= (policy_count << 15 if shards < 64 else 8 << 20):
        shards *= 2
    return shards


cdef inline uint64_t warm_bytes(uint64_t max_bytes) noexcept nogil:
    return max_bytes // 128


cdef inline uint64_t budget(uint64_t max_bytes, uint64_t header_end) noexcept nogil:
    return saturating_sub(max_bytes, warm_bytes(max_bytes) + header_end)


cdef inline uint64_t share(uint64_t budget, uint64_t shards, bint has_global) noexcept nogil:
    """An equal part of the budget for each shard, and one for a rebuild."""
    return budget // (shards + 1 + has_global) // CACHE_LINE * CACHE_LINE


cdef inline uint64_t arena_bytes(uint64_t budget, uint64_t shards, bint lock_free) noexcept nogil:
    """However regions lie in this much of a file, one of the gaps among them fits any region that the budget allows."""
    return budget * (1 if lock_free else shards // 2 + 3)


cdef inline uint64_t header_bytes(uint64_t policy_count, uint64_t shards) noexcept nogil:
    return round_up(locks_offset(policy_count, shards) + (shards + 1) * sizeof(uint64_t), CACHE_LINE)


cdef inline uint64_t views_offset(uint64_t policy_count) noexcept nogil:
    return round_up(sizeof(Header) + 2 * policy_count * sizeof(Rule), CACHE_LINE)


cdef inline uint64_t locks_offset(uint64_t policy_count, uint64_t shards) noexcept nogil:
    return round_up(views_offset(policy_count) + (shards + 1) * sizeof(Pair), CACHE_LINE)


cdef inline uint64_t padded_cell_offset(uint64_t capacity, uint64_t index) noexcept nogil:
    return round_up(sizeof(Region) + capacity * sizeof(Slot), CACHE_LINE) + index * CACHE_LINE


cdef inline uint64_t heap_start(uint64_t stride, uint64_t capacity, bint padded) noexcept nogil:
    return padded_cell_offset(capacity, capacity) if padded else sizeof(Region) + capacity * stride


cdef inline uint64_t home(uint64_t fingerprint, uint64_t capacity) noexcept nogil:
    """Where a probe starts. It keeps fingerprints in order, so a rebuild writes its new region front to back."""
    return (fingerprint >> 32) * capacity >> 32


cdef inline uint64_t tag(uint64_t generation, uint64_t version) noexcept nogil:
    """Ties a cell to one key and one set of numbers, so that a stalled compare-and-swap cannot land on another's.

    The multiplier is odd and near the golden section, so a few rebuilds and updates cannot cancel out.
    """
    return (generation * 2592223 + version) % LIVE
