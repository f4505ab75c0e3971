"""Deciding one hit: without a lock where one compare-and-swap can do it, otherwise under the shard's."""

from libc.stdint cimport uint64_t

cimport counter
cimport hitlog
cimport tidy
cimport uptime
cimport visit as visits
from arithmetic cimport SECOND, excess
from atomics cimport Pair, increment, load, load_pair, swap_pair, unlikely
from layout cimport (
    LIVE, SITE_FINGERPRINT, Region, Shard, Slot, Table, cells, pack, probe, read_clock, rules_of, shard_at, shard_index,
    tag_in, tag_of, unpack,
)
from locks cimport Caller
from rebuild cimport DONE, FULL, STALLED, Status
from rules cimport LOG, Rule, State
from visit cimport Visit


cdef enum Verdict:
    REFUSED
    ALLOWED
    UNDECIDED  # lock-free: try with the lock; locked: gave up waiting for it


cdef struct Request:
    uint64_t fingerprint
    const uint64_t* costs  # one per policy
    bint consume
    uint64_t max_delay  # a leaky bucket that would hold the caller longer refuses


cdef struct Outcome:  # of the one policy that a Decision describes
    uint64_t policy
    uint64_t limit
    uint64_t remaining
    uint64_t wait
    uint64_t reset_after
    uint64_t delay
    uint64_t version
    State* marks  # one per policy, filled in when a hit is charged


cdef inline uint64_t wait_for(
    const Rule* rule, State state, uint64_t now, uint64_t cost, uint64_t max_delay, State* after
) noexcept nogil:
    cdef uint64_t wait = counter.attempt(rule, state, now, cost, after)
    cdef uint64_t delay = counter.delay(rule, state, now)
    return max(wait, delay) if delay > max_delay else wait


cdef inline bint in_force(const Table* table, uint64_t version, uint64_t now) noexcept nogil:
    return now >= load(&table.header.since[version & 1]) and load(&table.header.version) == version


cdef inline Verdict lock_free(Table* table, Request request, uint64_t reading, Outcome* outcome) noexcept nogil:
    """For a known key of a table with one bucket or window. `reading` is a batch's recent time, or 0.

    An early time cannot admit too much here, as a state that was written later still shows that later time. It
    can refuse what fits, so a refusal that a later time might overturn is made again with a fenced reading.
    """
    cdef uint64_t fingerprint = SITE_FINGERPRINT if table.has_site else request.fingerprint
    cdef Shard shard = shard_at(table, table.shards if table.has_site else shard_index(table, fingerprint))
    cdef Slot* slot = probe(table, &shard, fingerprint, fingerprint)
    if unlikely(slot == NULL):
        return UNDECIDED
    cdef uint64_t version = load(&table.header.version)
    cdef uint64_t tag = tag_of(&shard, version) | LIVE, wait
    cdef const Rule* rule = rules_of(table, version)
    cdef Pair seen = load_pair(cells(slot))
    cdef uint64_t now = reading or read_clock(table, False)
    cdef bint fenced = False
    cdef State after
    while True:
        wait = wait_for(rule, unpack(seen), now, request.costs[0], request.max_delay, &after)
        if outcome:
            describe_counter(outcome, rule, after if request.consume and not wait else unpack(seen), now)
            outcome.policy, outcome.wait, outcome.version = 0, wait, version
            outcome.delay = 0 if wait else counter.delay(rule, unpack(seen), now)
            outcome.marks[0] = counter.mark(rule, after, now, request.costs[0])
        # Only now, after the clock and the rule were read, does this show that they belong with the state.
        if unlikely(tag_in(seen) != tag or not in_force(table, version, now)):
            return UNDECIDED
        if wait:
            if fenced or (wait > uptime.MAX_EARLY_NS and not reading):
                break
        elif not request.consume or not request.costs[0] or swap_pair(cells(slot), seen, pack(after, tag)):
            break
        else:
            increment(&table.header.collisions)
            seen = load_pair(cells(slot))
        now = read_clock(table, True)
        fenced = True
    tidy.if_due(table, now)
    return REFUSED if wait else ALLOWED


cdef inline Verdict locked(Table* table, const Request* request, Outcome* outcome, Caller* caller) noexcept nogil:
    """Check every policy, then charge every policy."""
    cdef Visit visit
    cdef uint64_t policy, wait, longest = 0, blocker = 0, delay = 0
    cdef Status room = DONE
    cdef State state, after
    if not visits.enter(table, &visit, request.fingerprint, caller):
        return UNDECIDED
    for policy in range(table.width):
        if visit.rules[policy].kind == LOG:
            wait = hitlog.wait(&visit.rules[policy], &visit.rings[policy], visit.now, request.costs[policy])
        else:
            state = visits.state_of(&visit, policy)
            wait = wait_for(&visit.rules[policy], state, visit.now, request.costs[policy], request.max_delay, &after)
            delay = max(delay, counter.delay(&visit.rules[policy], state, visit.now))
        if wait > longest:
            longest, blocker = wait, policy
    if not longest and unlikely(not visits.is_ready(table, &visit, request.costs)):
        room = visits.reserve(table, &visit, request.costs, request.consume, caller)
    cdef bint allowed = not longest and (room == DONE or (room == FULL and table.admit_when_full))
    if allowed and request.consume:
        for policy in range(table.width):
            state = visits.charge(&visit, policy, request.costs[policy])
            if outcome:
                outcome.marks[policy] = state
    if outcome:
        outcome.wait, outcome.delay, outcome.version = longest, delay if allowed else 0, visit.version
        if allowed:
            describe_scarcest(outcome, table, &visit)
        elif longest:
            describe(outcome, &visit, blocker)
        else:
            describe_full(outcome, &visit)
    visits.leave(table, &visit)
    return ALLOWED if allowed else UNDECIDED if room == STALLED else REFUSED


cdef inline void describe_counter(Outcome* outcome, const Rule* rule, State state, uint64_t now) noexcept nogil:
    outcome.limit = rule.limit
    outcome.remaining = excess(rule.limit, counter.used(rule, state, now))
    outcome.reset_after = counter.reset_after(rule, state, now)


cdef inline void describe(Outcome* outcome, Visit* visit, uint64_t policy) noexcept nogil:
    outcome.policy = policy
    if visit.rules[policy].kind == LOG:
        outcome.limit = visit.rules[policy].limit
        outcome.remaining = excess(outcome.limit, hitlog.used(&visit.rings[policy]))
        outcome.reset_after = excess(hitlog.idle_at(&visit.rings[policy]), visit.now)
    else:
        describe_counter(outcome, &visit.rules[policy], visits.state_of(visit, policy), visit.now)


cdef inline void describe_scarcest(Outcome* outcome, const Table* table, Visit* visit) noexcept nogil:
    cdef uint64_t policy
    cdef Outcome other = outcome[0]
    describe(outcome, visit, 0)
    for policy in range(1, table.width):
        describe(&other, visit, policy)
        if other.remaining < outcome.remaining:
            outcome[0] = other


cdef inline void describe_full(Outcome* outcome, Visit* visit) noexcept nogil:
    """No policy refused, so the wait is an estimate of when there will be room."""
    cdef uint64_t policy = 0
    cdef Region* region = visit.seats[visit.first].shard.region
    while visit.rules[policy].site_wide != visit.first:
        policy += 1
    describe(outcome, visit, policy)
    outcome.remaining = 0
    outcome.wait = outcome.reset_after = (excess(region.room_at, visit.now) if region else 0) or SECOND
