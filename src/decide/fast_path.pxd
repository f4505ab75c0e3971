"""Deciding for a known key under one policy, which is most calls. Anything unusual is left to `locked_path`."""

from libc.stdint cimport uint64_t

from algorithms cimport dispatch
from algorithms.dispatch cimport View
from algorithms.rules cimport LIVE, Rule, State, pack, tag_in, unpack
from base cimport uptime
from base.atomics cimport Pair, compare_and_swap_pair, increment, load, load_pair, order_loads, unlikely
from decide.outcomes cimport ALLOWED, REFUSED, UNDECIDED, Outcome, Request, Verdict, describe, describe_counter
from table cimport locks, sweep
from table.file_format cimport GLOBAL_FINGERPRINT, Slot
from table.shards cimport Shard, Table, cells, probe, read_clock, read_clock_in, rules_of, shard_at, shard_index, tag_of


cdef struct Lookup:
    Shard shard
    Slot* slot  # NULL for a new key
    Pair* cell


cdef inline Verdict __fastcall decide(Table* table, Request request, Outcome* outcome) noexcept nogil:
    if table.lock_free:
        return lock_free(table, locate(table, request.fingerprint), request, outcome)
    return under_lock(table, request, outcome) if table.policy_count == 1 else UNDECIDED


cdef inline uint64_t index_of(const Table* table, uint64_t fingerprint) noexcept nogil:
    return table.shards if unlikely(table.has_global) else shard_index(table, fingerprint)


cdef inline Lookup __fastcall locate(const Table* table, uint64_t fingerprint) noexcept nogil:
    cdef Shard shard = shard_at(table, index_of(table, fingerprint))
    if unlikely(table.has_global):
        fingerprint = GLOBAL_FINGERPRINT
    # Each branch gets its own copy of the probe, in which the stride is a constant.
    return search(shard, fingerprint, True) if shard.padded else search(shard, fingerprint, False)


cdef inline Lookup __fastcall search(Shard shard, uint64_t fingerprint, bint padded) noexcept nogil:
    shard.padded, shard.stride = padded, sizeof(Slot) + (0 if padded else sizeof(Pair))
    cdef Slot* slot = probe(&shard, fingerprint, fingerprint)
    if unlikely(slot == NULL):
        return Lookup(shard, NULL, NULL)
    cdef uint64_t offset = <char*>cells(&shard, slot) - <char*>shard.region
    if padded:
        # Always all ones, but the CPU has to wait to see that. Else, having guessed that the probe would end at
        # another key's slot, it would fetch that key's cell from the core that is using it.
        offset &= -<uint64_t>(load(&slot.fingerprint) == fingerprint)
    return Lookup(shard, slot, <Pair*>(<char*>shard.region + offset))


cdef inline bint in_force(const Table* table, uint64_t version, uint64_t now) noexcept nogil:
    return now >= load(&table.header.since[version & 1]) and load(&table.header.version) == version


cdef inline Verdict __fastcall lock_free(Table* table, Lookup lookup, Request request, Outcome* outcome) noexcept nogil:
    """A bucket or a window: read, compute, and one compare-and-swap.

    An early time cannot admit too much here, as a state that was written later still shows that later time. It
    can refuse what fits, so a refusal that a later time might overturn is made again with a fenced reading.
    """
    if unlikely(lookup.slot == NULL):
        return UNDECIDED
    cdef Pair* cell = lookup.cell
    cdef uint64_t version = load(&table.header.version)
    cdef uint64_t tag = tag_of(&lookup.shard, version) | LIVE, cost = request.costs[0], wait
    cdef const Rule* rule = rules_of(table, version)
    cdef Pair seen = load_pair(cell)
    cdef uint64_t now = request.reading or read_clock(table, False)
    cdef bint fenced = False
    cdef State after
    while True:
        wait = dispatch.attempt_within(rule, unpack(seen), now, cost, request.max_delay, &after)
        if outcome:
            describe_counter(outcome, rule, after if request.consume and not wait else unpack(seen), now)
            outcome.policy, outcome.wait, outcome.version = 0, wait, version
            outcome.delay = 0 if wait else dispatch.delay(rule, unpack(seen), now)
            outcome.receipts[0] = dispatch.receipt(rule, after, now, cost)
        # Only now, after the clock and the rule were read, does this show that they belong with the state.
        order_loads()
        if unlikely(tag_in(seen) != tag or not in_force(table, version, now)):
            return UNDECIDED
        if wait:
            if fenced or (wait > uptime.MAX_EARLY_NS and not request.reading):
                break
        elif unlikely(request.consume and cost and not compare_and_swap_pair(cell, seen, pack(after, tag))):
            increment(&table.header.collisions)
            seen = load_pair(cell)
        else:
            break
        now = read_clock(table, True)
        fenced = True
    sweep.if_due(table, now)
    return REFUSED if wait else ALLOWED


cdef inline Verdict __fastcall under_lock(Table* table, Request request, Outcome* outcome) noexcept nogil:
    """A policy that is not a counter, if its shard's lock is free and it needs no more memory."""
    cdef uint64_t* lock = &table.locks[index_of(table, request.fingerprint)]
    if unlikely(not locks.acquire_if_free(table, lock)):
        return UNDECIDED
    cdef Lookup lookup = locate(table, request.fingerprint)
    cdef Verdict verdict = UNDECIDED
    cdef uint64_t now = 0
    if not unlikely(lookup.slot == NULL or lookup.slot.forgotten):
        now = read_clock_in(table, lookup.shard.region, request.reading)
        if not unlikely(not in_force(table, lookup.shard.region.version, now)):
            verdict = decide_one(table, &lookup, now, request, outcome)
    locks.release(lock)
    sweep.if_due(table, now)
    return verdict


cdef inline Verdict __fastcall decide_one(
    const Table* table, Lookup* lookup, uint64_t now, Request request, Outcome* outcome
) noexcept nogil:
    cdef View view
    cdef uint64_t version = lookup.shard.region.version, cost = request.costs[0]
    cdef State receipt = State(0, 0)
    dispatch.look(&view, rules_of(table, version), lookup.cell, <char*>lookup.shard.region, now)
    cdef uint64_t wait = dispatch.wait(&view, cost, request.max_delay)
    if request.consume and cost and not wait:
        if unlikely(dispatch.growth(&view, cost, load(&table.header.since[version & 1]))):
            return UNDECIDED
        receipt = dispatch.charge(&view, cost, tag_of(&lookup.shard, version))
    if outcome:
        describe(outcome, &view)
        outcome.policy, outcome.wait, outcome.delay, outcome.version = 0, wait, 0, version
        outcome.receipts[0] = receipt
    return REFUSED if wait else ALLOWED
