"""The sliding log, and the sliding window, which is a log whose hits share their segment's expiry.

Entries lie in a ring, in order of expiry, each with the running total of all costs up to it. So any sum is one
subtraction and any search is logarithmic. Writes are ordered so that a log is valid after each of them.
"""

from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memcpy

from algorithms.rules cimport Rule, expiry
from base.arithmetic cimport MAX_AMOUNT, MAX_COST, NEVER, saturating_sub
from base.atomics cimport store, store32


cdef struct Entry:
    uint64_t expiry
    uint64_t total  # wraps; only differences mean anything


cdef struct Log:  # the size of a Pair
    uint64_t ring  # its offset in the region << 8 | log2 of its capacity
    uint32_t passed  # the last entry known to have expired, kept for its total; indices wrap
    uint32_t newest


cdef struct Ring:  # a Log as it stands at some instant, with its entries at hand
    Entry* entries
    uint32_t mask
    uint32_t passed
    uint32_t newest


cdef enum:
    MIN_ORDER = 2  # log2 of a new ring's capacity
    LEAP_ORDER = 5
    MAX_ORDER = 30  # of one that may still grow, so that indices fit 32 bits


cdef inline uint64_t order(const Log* log) noexcept nogil:
    return log.ring & 0xFF


cdef inline uint64_t ring_bytes(uint64_t order) noexcept nogil:
    return sizeof(Entry) << order


cdef inline void create(Log* log, char* region, uint64_t offset) noexcept nogil:
    (<Entry*>(region + offset))[0] = Entry(0, 0)
    log[0] = Log(offset << 8 | MIN_ORDER, 0, 0)


cdef inline Ring view(const Log* log, char* region) noexcept nogil:
    return Ring(<Entry*>(region + (log.ring >> 8)), (1U << order(log)) - 1, log.passed, log.newest)


cdef inline Ring __fastcall view_at(const Log* log, char* region, uint64_t now) noexcept nogil:
    cdef Ring ring = view(log, region)
    if length(&ring) and entry(&ring, ring.passed + 1).expiry <= now:
        ring.passed = first_past(&ring, False, now) - 1
    return ring


cdef inline Entry* entry(const Ring* ring, uint32_t index) noexcept nogil:
    return &ring.entries[index & ring.mask]


cdef inline uint32_t length(const Ring* ring) noexcept nogil:
    return ring.newest - ring.passed


cdef inline uint64_t cost_between(const Ring* ring, uint32_t after, uint32_t through) noexcept nogil:
    return entry(ring, through).total - entry(ring, after).total


cdef inline uint32_t first_past(const Ring* ring, bint by_cost, uint64_t bound) noexcept nogil:
    """The first entry whose expiry, or cost so far, is above `bound`; else one past the newest.

    It gallops from the oldest entry, which is nearly always the answer.
    """
    cdef uint64_t below = 0, above = length(ring) + 1ULL, step = 1, probe
    cdef uint32_t index
    while above - below > 1:
        probe = below + min(step, (above - below) // 2)
        index = ring.passed + <uint32_t>probe
        if (cost_between(ring, ring.passed, index) if by_cost else entry(ring, index).expiry) > bound:
            above = probe
        else:
            below = probe
            step *= 2
    return ring.passed + <uint32_t>above


cdef inline uint64_t used(const Ring* ring) noexcept nogil:
    return cost_between(ring, ring.passed, ring.newest)


cdef inline uint64_t idle_at(const Ring* ring) noexcept nogil:
    return entry(ring, ring.newest).expiry if length(ring) else 0


cdef inline uint64_t __fastcall wait(const Rule* rule, const Ring* ring, uint64_t now, uint64_t cost) noexcept nogil:
    """How long until `cost` fits."""
    cdef uint64_t lacking = saturating_sub(used(ring) + cost, rule.limit)
    if cost == 0 or lacking == 0:
        return 0
    if cost > rule.limit:
        return NEVER
    return entry(ring, first_past(ring, True, lacking - 1)).expiry - now


cdef inline uint64_t __fastcall next_expiry(
    const Rule* rule, const Ring* ring, uint64_t now, uint64_t since
) noexcept nogil:
    """Of a hit made now. `since` is when the rule began: an entry from before may not receipt one of its segments."""
    cdef uint64_t newest = idle_at(ring)
    if since + rule.period <= newest and now + rule.period < newest + rule.step.time:
        return newest  # still in its segment, which saves three divisions
    return max(expiry(rule, now), newest)


cdef inline bint must_grow(const Ring* ring, uint64_t until) noexcept nogil:
    return length(ring) == ring.mask < 1U << MAX_ORDER and idle_at(ring) < until


cdef inline void __fastcall charge(Log* log, Ring* ring, uint64_t until, uint64_t cost) noexcept nogil:
    """A full ring merges the cost into its newest entry, at the later expiry."""
    cdef uint64_t total = entry(ring, ring.newest).total
    cdef uint64_t held = 0
    cost = min(cost, MAX_COST - used(ring))
    store32(&log.passed, ring.passed)
    if until == idle_at(ring) or length(ring) == ring.mask:
        held = cost_between(ring, ring.newest - 1, ring.newest)
    else:
        ring.newest += 1
    store(&entry(ring, ring.newest).expiry, until)
    store(&entry(ring, ring.newest).total, total + min(cost, saturating_sub(MAX_AMOUNT, held)))
    store32(&log.newest, ring.newest)


cdef inline void refund(Log* log, Ring* ring, uint64_t until, uint64_t cost) noexcept nogil:
    """Take `cost` off the entry that expires at `until`, by shifting the totals on its shorter side."""
    cdef uint32_t found = first_past(ring, False, until - 1), step
    cdef uint32_t older = found - ring.passed, newer = ring.newest - found + 1
    cdef Entry* shifted
    if newer == 0 or entry(ring, found).expiry != until:
        return
    cost = min(cost, cost_between(ring, found - 1, found))
    store32(&log.passed, ring.passed)
    for step in range(min(older, newer)):
        shifted = entry(ring, found - 1 - step if older < newer else found + step)
        store(&shifted.total, shifted.total + cost if older < newer else shifted.total - cost)
    while length(ring) and cost_between(ring, ring.newest - 1, ring.newest) == 0:
        ring.newest -= 1
    store32(&log.newest, ring.newest)


cdef inline void convert(const Rule* new, Log* log, char* region, uint64_t now) noexcept nogil:
    """Merge whatever would outlast a hit made now into one entry that does not. Safe to repeat."""
    cdef Ring ring = view(log, region)
    cdef uint64_t until = expiry(new, now)
    while length(&ring) > 1 and entry(&ring, ring.newest - 1).expiry >= until:
        store(&entry(&ring, ring.newest - 1).total, entry(&ring, ring.newest).total)
        ring.newest -= 1
        store32(&log.newest, ring.newest)
    if idle_at(&ring) > until:
        store(&entry(&ring, ring.newest).expiry, until)


cdef inline void forget(Log* log) noexcept nogil:
    store32(&log.passed, log.newest)


cdef inline uint64_t order_for_copy(const Rule* rule, const Log* log, const Ring* ring, bint roomy) noexcept nogil:
    """Twice what the ring holds, but no more than it has.

    With memory to spare, a long ring that is filling up leaps ahead instead: each copy is made on fresh pages,
    which cost more than all else that a log does.
    """
    cdef uint64_t most = order(log), entries = 2 * (length(ring) + 1ULL), wanted = MIN_ORDER
    if roomy and LEAP_ORDER <= most < MAX_ORDER:
        entries *= 2
        while length(ring) > ring.mask // 2 and most < order(log) + 2 and 1ULL << most <= (rule.segments or rule.limit):
            most += 1
    while wanted < most and 1ULL << wanted < entries:
        wanted += 1
    return wanted


cdef inline void move(Log* log, const Ring* ring, char* region, uint64_t offset, uint64_t order) noexcept nogil:
    """Make `log` a copy of `ring`. Entries keep their indices, so one store switches rings."""
    cdef Ring target = Ring(<Entry*>(region + offset), (1U << order) - 1, ring.passed, ring.newest)
    cdef uint32_t index = ring.passed, left = length(ring) + 1, run
    cdef uint32_t mask = min(ring.mask, target.mask)
    while left:
        run = min(left, mask - (index & mask) + 1)
        memcpy(entry(&target, index), entry(ring, index), run * sizeof(Entry))
        index += run
        left -= run
    store32(&log.passed, ring.passed)
    store32(&log.newest, ring.newest)
    store(&log.ring, offset << 8 | order)


cdef inline bint is_sound(const Log* log, char* region, uint64_t start, uint64_t end) noexcept nogil:
    cdef uint64_t offset = log.ring >> 8
    if not MIN_ORDER <= order(log) <= MAX_ORDER + 1 or offset % sizeof(Entry):
        return False
    cdef Ring ring = view(log, region)
    return start <= offset and offset + ring_bytes(order(log)) <= end and length(&ring) <= ring.mask
