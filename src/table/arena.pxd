"""Where regions go, and how large they may be.

The shards' views are the only record of what is in use: there is no free list to corrupt or leak. Chunks stay
mapped for the table's life, so a stalled reader of an old region finds stale cells or zeros, never a fault.
All but `allowance` need the arena lock.
"""

from libc.stdint cimport uint64_t, uintptr_t
from libc.stdlib cimport free, malloc

from base cimport system
from base.arithmetic cimport round_up, saturating_sub
from base.atomics cimport load, store
from table cimport file_format, files, owners
from table.file_format cimport CACHE_LINE, MAX_SHARDS, Region
from table.shards cimport Chunk, Shard, Table, shard_at


cdef enum:
    MIN_MAPPED = 1 << 16  # smaller chunks come from malloc, so that a small table needs no page of its own


cdef struct Span:
    uintptr_t start
    uintptr_t end


cdef inline uint64_t size_of(const Shard* shard) noexcept nogil:
    return shard.region.bytes if shard.region else 0


cdef inline uint64_t share(const Table* table) noexcept nogil:
    return file_format.share(table.budget, table.shards, table.has_global)


cdef inline bint keeps_pages(const Table* table) noexcept nogil:
    """A stalled reader that touched a hole in a file would need disk space, and die of SIGBUS if there were none."""
    return table.file and table.lock_free


cdef inline uint64_t span_of(const Table* table, uint64_t size) noexcept nogil:
    # Where pages are kept, every region stands for a whole share, so that scattered gaps cannot outgrow the budget.
    return share(table) if size and keeps_pages(table) else size


cdef inline uintptr_t end_of(const Table* table, const Shard* shard) noexcept nogil:
    return <uintptr_t>shard.region + span_of(table, size_of(shard))


cdef inline uint64_t allowance(const Table* table, const Shard* shard) noexcept nogil:
    """The largest region that the shard may take, leaving room to rebuild any shard afterwards."""
    if not table.has_heap:
        return share(table)
    # One key's log may dwarf all the rest, so these shards draw on the budget as they need.
    cdef uint64_t used = load(&table.header.used)
    cdef uint64_t spare = saturating_sub(table.budget, saturating_sub(used, size_of(shard)))
    cdef uint64_t most = min(saturating_sub(table.budget, used), saturating_sub(spare, load(&table.header.largest)))
    most = min(most, spare // 2)
    return most - most % CACHE_LINE


cdef inline void recount(Table* table) noexcept nogil:
    cdef uint64_t index, used = 0, largest = 0
    cdef Shard shard
    for index in range(table.shards + 1):
        shard = shard_at(table, index)
        used += size_of(&shard)
        largest = max(largest, size_of(&shard))
    store(&table.header.used, used)
    store(&table.header.largest, largest)


cdef inline uint64_t list_gaps(const Table* table, const Chunk* chunk, Span* gaps) noexcept nogil:
    """The chunk's free spans, lowest first."""
    cdef uint64_t index, at, count = 1
    cdef Shard shard
    cdef uintptr_t start
    gaps[0] = Span(chunk.start, chunk.end)
    for index in range(table.shards + 1):
        shard = shard_at(table, index)
        start = <uintptr_t>shard.region
        if chunk.start <= start < chunk.end:
            at = count
            while gaps[at - 1].start > start:
                gaps[at] = gaps[at - 1]
                at -= 1
            gaps[at] = Span(end_of(table, &shard), gaps[at - 1].end)
            gaps[at - 1].end = start
            count += 1
    return count


cdef inline Region* allocate(Table* table, uint64_t size, int* error) noexcept nogil:
    """The first gap that fits, which counts as free until a view is published.

    NULL if the OS has no more. If it failed for a reason that other processes may not share, that is put in `error`.
    """
    cdef Span gaps[MAX_SHARDS + 2]
    cdef Chunk** link = &table.chunks
    cdef uint64_t index, last = 0
    while link[0]:
        last = link[0].end - link[0].start
        if last >= size:
            for index in range(list_gaps(table, link[0], gaps)):
                if gaps[index].end - gaps[index].start >= span_of(table, size):
                    return <Region*>gaps[index].start if back(table, gaps[index].start, size, error) else NULL
        link = &link[0].next
    cdef Chunk* chunk = NULL if table.file else new_chunk(max(size, min(4 * last, table.budget // 4)))
    store(<uint64_t*>link, <uintptr_t>chunk)
    return <Region*>chunk.start if chunk else NULL


cdef inline bint back(Table* table, uintptr_t start, uint64_t size, int* error) noexcept nogil:
    """See that the span's pages can be touched."""
    if not table.file:
        return True
    cdef uint64_t offset = start - <uintptr_t>table.file
    cdef uint64_t end = round_up(offset + size, system.page_size())
    if end <= min(table.warm, table.file.length) and not keeps_pages(table):  # it has no holes so far
        return True
    cdef int failure = owners.restore(&table.handle)
    failure = failure or files.reserve(table.handle.descriptor, offset, offset + size, end)
    if failure:
        error[0] = 0 if files.is_out_of_space(failure) else failure
        return False
    store(&table.file.length, max(table.file.length, end))
    return True


cdef inline void discard(Table* table, Span old) noexcept nogil:
    """Give back the pages of an unpublished region, but for those that it shares with one in use."""
    cdef Span gaps[MAX_SHARDS + 2]
    cdef Chunk* chunk = table.chunks
    cdef uint64_t index, page = system.page_size()
    cdef uintptr_t start, end
    cdef uint64_t warm = table.warm
    while not chunk.start <= old.start < chunk.end:
        warm = saturating_sub(warm, chunk.end - chunk.start)
        chunk = chunk.next
    if old.end - chunk.start <= warm:
        return
    if keeps_pages(table) or not (table.file or is_mapped(chunk.end - chunk.start)):
        return
    for index in range(list_gaps(table, chunk, gaps)):
        start = max(round_up(max(gaps[index].start, chunk.start + warm), page), old.start - old.start % page)
        end = min(gaps[index].end - gaps[index].end % page, round_up(old.end, page))
        if start < end and table.file:
            files.discard(<void*>start, end - start)
        elif start < end:
            system.discard(<void*>start, end - start)


cdef inline bint is_mapped(uint64_t size) noexcept nogil:
    return size >= MIN_MAPPED


cdef inline Chunk* new_chunk(uint64_t size) noexcept nogil:
    cdef Chunk* chunk = <Chunk*>malloc(sizeof(Chunk) + (0 if is_mapped(size) else size + CACHE_LINE))
    if not chunk:
        return NULL
    chunk.start = <uintptr_t>system.map(size) if is_mapped(size) else round_up(<uintptr_t>(chunk + 1), CACHE_LINE)
    if not chunk.start:
        free(chunk)
        return NULL
    chunk.end = chunk.start + size
    chunk.next = NULL
    return chunk


cdef inline void close(Table* table) noexcept nogil:
    cdef Chunk* chunk
    while table.chunks:
        chunk = table.chunks
        table.chunks = chunk.next
        if is_mapped(chunk.end - chunk.start):
            system.unmap(<void*>chunk.start, chunk.end - chunk.start)
        free(chunk)
