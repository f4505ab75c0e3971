"""Deciding any hit, under its shards' locks."""

from libc.stdint cimport uint64_t

from algorithms cimport dispatch
from algorithms.dispatch cimport View
from algorithms.rules cimport Rule, block_bytes
from base cimport uptime
from base.arithmetic cimport NEVER, SECOND, saturating_sub
from base.atomics cimport unlikely
from decide cimport locked_keys
from decide.locked_keys cimport LockedKeys
from decide.outcomes cimport ALLOWED, PAUSED, POLICY, REFUSED, STORE_FULL, UNDECIDED, Outcome, Request, Verdict
from table cimport holds, rebuild
from table.file_format cimport MAX_POLICIES, Region
from table.locks cimport Caller
from table.rebuild cimport DONE, FAILED, FULL, Status
from table.shards cimport Shard, Table, take_block


cdef inline Verdict decide(Table* table, Request request, Outcome* outcome, Caller* caller) noexcept nogil:
    cdef LockedKeys locked
    cdef View views[MAX_POLICIES]
    if not locked_keys.enter(table, &locked, request.fingerprints, request.reading, caller, table.key_count):
        return UNDECIDED
    return judge(table, &locked, &request, outcome, views, caller, table.policy_count, table.key_count)


cdef inline Verdict __fastcall judge(
    Table* table, LockedKeys* locked, const Request* request, Outcome* outcome, View* views, Caller* caller,
    uint64_t policies, uint64_t keys,
) noexcept nogil:
    """Check every policy, charge every policy, and unlock. With no `caller`, anything slow leaves it UNDECIDED."""
    cdef uint64_t policy, rank, wait, longest = 0, blocker = 0, delay = 0
    cdef Status room = DONE
    cdef bint may_be_held = holds.may_exist(table, locked.now), is_paused = False
    if locked_keys.is_past_calendar(locked, policies, caller):
        locked_keys.leave(table, locked, NULL, keys)
        return UNDECIDED
    locked_keys.look(locked, views, policies, keys)
    for policy in range(policies):
        wait = dispatch.wait(&views[policy], request.costs[policy], request.max_delay, request.rank)
        if may_be_held:
            is_paused |= locked_keys.paused_for(table, locked, views[policy].rule, keys) != 0
            rank = request.rank if request.costs[policy] else 0
            wait = max(wait, held_for(table, locked, views[policy].rule, rank, keys))
        if wait > longest:
            longest, blocker = wait, policy
        if outcome:
            delay = max(delay, dispatch.delay(views[policy].rule, views[policy].state, locked.now))

    if longest:
        if not caller and unlikely(needs_care(&views[blocker], views, request, longest, policies)):
            room = FAILED
        elif caller and request.consume:
            room = adopt_buckets(table, locked, views, request, caller)
    elif caller:
        room = reserve(table, locked, views, request, caller)
    elif unlikely(not is_ready(table, locked, views, request, policies, keys)):
        room = FAILED

    cdef bint allowed = not longest and (room == DONE or (room == FULL and table.admit_when_full))
    if allowed and request.consume:
        for policy in range(policies):
            if request.costs[policy] and (room == DONE or has_place(&views[policy])):
                locked_keys.keep_time(table, &views[policy])
                dispatch.charge(&views[policy], request.costs[policy], &outcome.receipts[policy] if outcome else NULL)
    if outcome and room != FAILED:
        outcome.wait, outcome.delay, outcome.version = longest, delay if allowed else 0, locked.version
        if allowed or longest:
            describe_one(outcome, views, blocker, allowed, policies)
        else:
            describe_full(outcome, views)
        if unlikely(room == FULL):
            outcome.reason = STORE_FULL
        if unlikely(is_paused):
            describe_pause(outcome, locked_keys.paused_for(table, locked, views[blocker].rule, keys))
            outcome.reason = PAUSED
    locked_keys.leave(table, locked, views, keys)
    return ALLOWED if allowed else UNDECIDED if room == FAILED else REFUSED


cdef inline uint64_t held_for(
    const Table* table, const LockedKeys* locked, const Rule* rule, uint64_t rank, uint64_t keys
) noexcept nogil:
    cdef uint64_t claimed = locked_keys.claimed_for(locked, rule, rank, keys) if rank else 0
    return max(locked_keys.paused_for(table, locked, rule, keys), claimed)


cdef inline bint has_place(const View* view) noexcept nogil:
    return view.slot and not dispatch.lacks_notes(view)


cdef inline Status adopt_buckets(
    Table* table, LockedKeys* locked, View* views, const Request* request, Caller* caller
) noexcept nogil:
    """Put a refused hit's buckets in its caller's rate, so that the wait holds."""
    cdef uint64_t policy
    cdef uint64_t foreign[MAX_POLICIES]
    for policy in range(table.policy_count):
        foreign[policy] = request.costs[policy] and dispatch.is_foreign(&views[policy])
    if locked_keys.reserve_blocks(table, locked, views, foreign, NULL, NULL, caller) == FAILED:
        return FAILED
    for policy in range(table.policy_count):
        if foreign[policy] and has_place(&views[policy]):
            dispatch.save_counter(&views[policy], views[policy].state)
    return DONE


cdef inline bint __fastcall needs_care(
    const View* blocker, const View* views, const Request* request, uint64_t wait, uint64_t policies
) noexcept nogil:
    """State that was written at a later time than a quick reading can refuse what fits."""
    cdef uint64_t policy
    for policy in range(policies):
        if dispatch.is_foreign(&views[policy]):
            return True
    if dispatch.is_counter(blocker.rule.algorithm):
        return wait <= uptime.MAX_EARLY_NS or request.reading
    return blocker.until > blocker.now + blocker.rule.period


cdef inline bint __fastcall is_ready(
    const Table* table, const LockedKeys* locked, View* views, const Request* request, uint64_t policies, uint64_t keys
) noexcept nogil:
    """Whether the costs can be charged with no new region. A new key gets its slots, and a log its block."""
    cdef uint64_t policy, key, missing
    cdef bint is_known = True
    for policy in range(policies):
        if unlikely(request.reading and dispatch.is_foreign(&views[policy])):
            return False  # Converting as of a batch's earlier reading would pay off later debt at this caller's rate.
        is_known &= views[policy].slot != NULL
    for key in range(0 if is_known else keys):
        missing = locked_keys.missing_slots(views, request.costs, key, policies, keys)
        if missing and not (locked.shards[key].region and rebuild.has_spare_slots(&locked.shards[key], missing)):
            return False
        if missing and request.consume:
            locked_keys.insert(locked, views, key, policies, keys)
    for policy in range(policies):
        if unlikely(dispatch.must_grow(&views[policy], request.costs[policy])) and request.consume:
            if not grow(table, &locked.shards[locked_keys.key_of(views[policy].rule, keys)], &views[policy]):
                return False
    return True


cdef inline bint grow(const Table* table, const Shard* shard, View* view) noexcept nogil:
    cdef uint64_t order = dispatch.grown_order(view)
    if not rebuild.has_spare_heap(table, shard, block_bytes(order)):
        return False
    dispatch.grow(view, take_block(shard.region, order))
    return True


cdef inline Status reserve(
    Table* table, LockedKeys* locked, View* views, const Request* request, Caller* caller
) noexcept nogil:
    cdef Status room = locked_keys.reserve_slots(table, locked, views, request.costs, request.consume, caller)
    if request.consume and (room == DONE or (room == FULL and table.admit_when_full)):
        return max(room, locked_keys.reserve_blocks(table, locked, views, request.costs, NULL, NULL, caller))
    return room


cdef inline void __fastcall describe_one(
    Outcome* outcome, const View* views, uint64_t blocker, bint allowed, uint64_t policies
) noexcept nogil:
    """The policy that refused, or else the one with the least remaining."""
    cdef uint64_t policy, remaining
    outcome.remaining = NEVER
    for policy in range(policies):
        remaining = saturating_sub(views[policy].rule.limit, dispatch.used_in(&views[policy]))
        if remaining < outcome.remaining if allowed else policy == blocker:
            outcome.policy, outcome.limit, outcome.remaining = policy, views[policy].rule.limit, remaining
            outcome.reset_after = dispatch.reset_after_in(&views[policy])


cdef inline void describe_full(Outcome* outcome, const View* views) noexcept nogil:
    """No policy refused, so the wait is until there will be room."""
    cdef uint64_t policy = 0
    while has_place(&views[policy]) or not views[policy].rule.count:
        policy += 1
    cdef const Region* region = <const Region*>views[policy].region
    outcome.policy, outcome.limit, outcome.remaining = policy, views[policy].rule.limit, 0
    outcome.wait = outcome.reset_after = (saturating_sub(region.room_at, views[0].now) if region else 0) or SECOND


cdef inline void describe_pause(Outcome* outcome, uint64_t paused_for) noexcept nogil:
    if paused_for:
        outcome.remaining, outcome.reset_after, outcome.reason = 0, max(outcome.reset_after, paused_for), PAUSED


cdef inline bint usage(
    Table* table, const uint64_t* fingerprints, Outcome* outcomes, Caller* caller
) noexcept nogil:
    """What each policy alone would say to a cost of 1."""
    cdef LockedKeys locked
    cdef View views[MAX_POLICIES]
    cdef uint64_t policy, paused_for, keys = table.key_count
    if not locked_keys.enter(table, &locked, fingerprints, 0, caller, keys):
        return False
    locked_keys.look(&locked, views, table.policy_count, keys)
    for policy in range(table.policy_count):
        outcome, view = &outcomes[policy], &views[policy]
        paused_for = locked_keys.paused_for(table, &locked, view.rule, keys)
        describe_one(outcome, view, 0, False, 1)
        outcome.policy, outcome.version, outcome.reason = policy, locked.version, POLICY
        outcome.wait = max(dispatch.wait(view, 1, NEVER, 0), paused_for)
        outcome.delay = 0 if outcome.wait else dispatch.delay(view.rule, view.state, locked.now)
        describe_pause(outcome, paused_for)
    locked_keys.leave(table, &locked, views, keys)
    return True
