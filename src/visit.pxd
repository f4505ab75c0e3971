"""One key's state under its shard's lock, beside the site's if the limiter has per_key=False policies."""

from libc.stdint cimport uint64_t

cimport census
cimport counter
cimport hitlog
cimport locks
cimport rebuild
cimport renumber
cimport tidy
from atomics cimport Pair, increment, load, load_pair, store, store_pair, unlikely
from census cimport Load
from hitlog cimport Entry, Log, Ring
from layout cimport (
    MAX_POLICIES, SITE_FINGERPRINT, Shard, Slot, Table, cells, freeze, pack, probe, read_clock_in, rules_of, serves,
    shard_at, shard_index, stamp, tag_of, thaw, unpack,
)
from locks cimport Caller
from rebuild cimport DONE, FULL, Status
from rules cimport LOG, Rule, State


cdef struct Seat:
    Shard shard
    uint64_t fingerprint
    Slot* slot  # frozen; NULL for a new key


cdef struct Visit:
    Seat seats[2]  # by `Rule.site_wide`
    uint64_t first  # the seats in use
    uint64_t last
    uint64_t version
    const Rule* rules
    uint64_t since
    uint64_t now
    Entry blank  # the ring of a new key
    Ring rings[MAX_POLICIES]  # of the policies that are logs


cdef inline bint __fastcall enter(
    Table* table, Visit* visit, uint64_t fingerprint, uint64_t reading, Caller* caller
) noexcept nogil:
    """`reading` is a batch's recent time, or 0."""
    cdef uint64_t side
    visit.first, visit.last = not table.has_keys, table.has_site
    visit.seats[0].shard.index, visit.seats[0].fingerprint = shard_index(table, fingerprint), fingerprint
    visit.seats[1].shard.index, visit.seats[1].fingerprint = table.shards, SITE_FINGERPRINT
    visit.blank = Entry(0, 0)
    for side in range(visit.first, visit.last + 1):  # always the key's, then the site's, then the arena's
        if not locks.acquire(table, &table.locks[visit.seats[side].shard.index], caller):
            if side > visit.first:
                locks.release(&table.locks[visit.seats[0].shard.index])
            return False
        visit.seats[side].shard = shard_at(table, visit.seats[side].shard.index)
    while True:
        visit.version = load(&table.header.version)
        visit.now = visit.since = stamp(table, visit.version)
        for side in range(visit.first, visit.last + 1):
            renumber.catch_up(table, &visit.seats[side].shard, visit.version)
            find(table, &visit.seats[side])
            # Only now: a key that is missing may have been swept at any time until the lock was taken.
            reading = read_clock_in(table, visit.seats[side].shard.region, reading)
            visit.now = max(visit.now, reading)
        if not unlikely(load(&table.header.version) != visit.version):
            break
    visit.rules = rules_of(table, visit.version)
    view_rings(table, visit)
    return True


cdef inline void __fastcall leave(Table* table, Visit* visit) noexcept nogil:
    cdef uint64_t side
    for side in range(visit.first, visit.last + 1):
        if visit.seats[side].slot:
            thaw(table, &visit.seats[side].shard, visit.seats[side].slot)
        locks.release(&table.locks[visit.seats[side].shard.index])
    tidy.if_due(table, visit.now)


cdef inline void __fastcall find(const Table* table, Seat* seat) noexcept nogil:
    seat.slot = probe(&seat.shard, seat.fingerprint, seat.fingerprint)
    if seat.slot:
        freeze(table, &seat.shard, seat.slot)


cdef inline Seat* seat_of(Visit* visit, uint64_t policy) noexcept nogil:
    return &visit.seats[visit.rules[policy].site_wide]


cdef inline Pair* cell_of(Visit* visit, uint64_t policy) noexcept nogil:
    cdef Seat* seat = seat_of(visit, policy)
    return &cells(&seat.shard, seat.slot)[policy]


cdef inline Log* log_of(Visit* visit, uint64_t policy) noexcept nogil:
    return <Log*>cell_of(visit, policy)


cdef inline void __fastcall view_rings(const Table* table, Visit* visit) noexcept nogil:
    cdef uint64_t policy
    cdef Seat* seat
    for policy in range(table.width):
        seat = seat_of(visit, policy)
        if visit.rules[policy].kind == LOG and seat.slot:
            visit.rings[policy] = hitlog.view_at(log_of(visit, policy), <char*>seat.shard.region, visit.now)
        else:
            visit.rings[policy] = Ring(&visit.blank, 0, 0, 0)


cdef inline State state_of(Visit* visit, uint64_t policy) noexcept nogil:
    return unpack(load_pair(cell_of(visit, policy))) if seat_of(visit, policy).slot else State(0, 0)


cdef inline void set_state(Visit* visit, uint64_t policy, State state) noexcept nogil:
    store_pair(cell_of(visit, policy), pack(state, tag_of(&seat_of(visit, policy).shard, visit.version)))


cdef inline State __fastcall charge(Visit* visit, uint64_t policy, uint64_t cost) noexcept nogil:
    """Record a cost, whether or not it fits, and return its mark. A key without a slot goes uncounted."""
    cdef const Rule* rule = &visit.rules[policy]
    cdef Seat* seat = seat_of(visit, policy)
    cdef State after
    if not cost or not seat.slot:
        return State(0, 0)
    if unlikely(seat.slot.forgotten):
        seat.slot.forgotten = False
        seat.shard.region.forgotten -= 1
    if rule.kind == LOG:
        after = State(next_expiry(visit, policy), 0)
        hitlog.charge(log_of(visit, policy), &visit.rings[policy], after.time, cost)
        return after
    after = counter.charged(rule, state_of(visit, policy), visit.now, cost)
    set_state(visit, policy, after)
    return counter.mark(rule, after, visit.now, cost)


cdef inline uint64_t next_expiry(Visit* visit, uint64_t policy) noexcept nogil:
    return hitlog.next_expiry(&visit.rules[policy], &visit.rings[policy], visit.now, visit.since)


cdef inline bint must_grow(Visit* visit, uint64_t policy, uint64_t cost) noexcept nogil:
    cdef const Ring* ring = &visit.rings[policy]
    return visit.rules[policy].kind == LOG and cost and hitlog.must_grow(ring, next_expiry(visit, policy))


cdef inline bint __fastcall is_ready(const Table* table, Visit* visit, const uint64_t* costs) noexcept nogil:
    """Whether the costs can be charged with no new memory: nearly always, for a known key."""
    cdef uint64_t policy
    for policy in range(table.width):
        if not seat_of(visit, policy).slot or must_grow(visit, policy, costs[policy]):
            return False
    return True


cdef inline Status reserve(
    Table* table, Visit* visit, const uint64_t* costs, bint take, Caller* caller
) noexcept nogil:
    """Find the slots and rings that charging the costs will need. FULL means that a new key has no place."""
    cdef uint64_t side
    cdef Status status = DONE
    for side in reversed(range(visit.first, visit.last + 1)):
        if status == DONE:
            status = reserve_seat(table, visit, &visit.seats[side], costs, take, caller)
    return status


cdef inline Status reserve_seat(
    Table* table, Visit* visit, Seat* seat, const uint64_t* costs, bint take, Caller* caller
) noexcept nogil:
    cdef Load extra = needs(table, visit, seat, costs)
    cdef Status status = DONE
    if not extra.keys and not (extra.heap and take):
        return DONE
    if unlikely(not (seat.shard.region and census.has_room(seat.shard.region, extra))):
        status = make_room(table, visit, seat, extra, caller)
    if status == DONE and take:
        if seat.slot:
            grow_rings(table, visit, seat, costs)
        else:
            insert(table, visit, seat)
        view_rings(table, visit)
    if status == FULL and take:
        increment(&table.header.overflowed)
        caller.overflowed = True
    return DONE if status == FULL and seat.slot else status  # a known key's log merges instead


cdef inline Load needs(const Table* table, Visit* visit, Seat* seat, const uint64_t* costs) noexcept nogil:
    cdef Load extra = Load(0, 0)
    cdef uint64_t policy
    for policy in range(table.width):
        # The site takes its place with the first charge of any kind, before a flood of keys can.
        if costs[policy] and (seat.shard.index == table.shards or not visit.rules[policy].site_wide):
            extra.keys = not seat.slot
        if not census.is_log(table, &seat.shard, policy):
            continue
        if not seat.slot:
            extra.heap += census.MIN_RING_BYTES
        elif must_grow(visit, policy, costs[policy]):
            extra.heap += hitlog.ring_bytes(hitlog.order(log_of(visit, policy)) + 1)
    return extra if extra.keys or seat.slot else Load(0, 0)


cdef inline Status make_room(Table* table, Visit* visit, Seat* seat, Load extra, Caller* caller) noexcept nogil:
    cdef Status status = rebuild.make_room(table, &seat.shard, extra, visit.version, visit.now, caller)
    while status == FULL and table.has_logs and tidy.if_due(table, visit.now):  # others may hold idle memory
        status = rebuild.make_room(table, &seat.shard, extra, visit.version, visit.now, caller)
    find(table, seat)
    view_rings(table, visit)
    return status


cdef inline void insert(const Table* table, Visit* visit, Seat* seat) noexcept nogil:
    cdef Slot* slot = probe(&seat.shard, seat.fingerprint, 0)
    cdef Pair blank = pack(State(0, 0), tag_of(&seat.shard, visit.version))
    cdef uint64_t policy, offset
    seat.shard.region.keys += 1
    for policy in range(table.width):
        if census.is_log(table, &seat.shard, policy):
            offset = rebuild.take_heap(seat.shard.region, hitlog.MIN_ORDER)
            hitlog.create(<Log*>&cells(&seat.shard, slot)[policy], <char*>seat.shard.region, offset)
        else:
            cells(&seat.shard, slot)[policy] = blank
    store(&slot.fingerprint, seat.fingerprint)
    seat.slot = slot


cdef inline void grow_rings(const Table* table, Visit* visit, Seat* seat, const uint64_t* costs) noexcept nogil:
    cdef uint64_t policy, order, offset
    for policy in range(table.width):
        if serves(table, &seat.shard, &visit.rules[policy]) and must_grow(visit, policy, costs[policy]):
            order = hitlog.order(log_of(visit, policy)) + 1
            offset = rebuild.take_heap(seat.shard.region, order)
            hitlog.move(log_of(visit, policy), &visit.rings[policy], <char*>seat.shard.region, offset, order)
