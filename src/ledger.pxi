import logging
import os

cimport cython
from libc.stdint cimport uint64_t
from libc.string cimport memcpy

cimport amend
cimport batches
cimport census
cimport general
cimport layout
cimport locks
cimport renumber
from amend cimport Charge
from arithmetic cimport NEVER, excess
from atomics cimport Pair, load, swap, unlikely
from census cimport Load
from fingerprint cimport Secrets
from layout cimport MAX_POLICIES, MAX_SHARDS, Header, Shard, Table
from locks cimport Caller
from outcomes cimport ALLOWED, UNDECIDED, Outcome, Request, Verdict
from rebuild cimport FAILED, FULL, OUTDATED
from rules cimport LOG, Rule

from fastlimit.errors import LockTimeout, StoreError


cdef enum:
    IMPATIENT_KEYS = 8192  # that a call from an event loop decides before the loop runs again


cdef uint64_t count_shards(uint64_t max_bytes, uint64_t width) noexcept:
    """Enough that a rebuild is brief and needs little spare room; few enough that each holds many keys."""
    cdef uint64_t shards = 1
    while shards < MAX_SHARDS and max_bytes // shards >= (width << 15 if shards < 64 else 8 << 20):
        shards *= 2
    return shards


@cython.no_gc_clear
cdef class TableLedger:
    """One limiter's state in a table. Subclasses supply the memory."""

    cdef Table table
    cdef Era era
    cdef Dial dial
    cdef object label
    cdef uint64_t warned

    cdef int configure(self, tuple policies, Dial dial, bint admit_when_full, label) except -1:
        cdef Table* table = &self.table
        cdef Rule rule
        if not 0 < len(policies) <= MAX_POLICIES:
            raise ValueError(f"a limiter takes 1 to {MAX_POLICIES} policies, not {len(policies)}")
        for policy in policies:
            read_rule(policy, &rule)
            table.has_logs |= rule.kind == LOG
            table.has_site |= rule.site_wide != 0
            table.has_keys |= rule.site_wide == 0
        table.width = len(policies)
        table.stride = sizeof(layout.Slot) + table.width * sizeof(Pair)
        table.lock_free = table.width == 1 and not table.has_logs
        table.admit_when_full = admit_when_full
        table.dial = NULL if dial is None else &dial.ns
        self.dial, self.label = dial, label
        self.era = Era()
        self.era.policies = policies
        return 0

    cdef int set_size(self, uint64_t max_bytes, uint64_t overhead) except -1:
        cdef Table* table = &self.table
        table.shards = count_shards(max_bytes, table.width)
        table.warm = max_bytes // 128
        table.budget = excess(max_bytes, table.warm + overhead + layout.header_bytes(table.width, table.shards))
        cdef Load one_key = Load(1, table.width * census.MIN_RING_BYTES if table.has_logs else 0)
        if not census.plan(table, Load(0, 0), one_key, table.budget // (table.shards + 2)).bytes:
            raise ValueError(f"max_bytes={max_bytes} is too small for a key with {table.width} policies")
        return 0

    cdef void set_header(self, void* memory) noexcept:
        cdef Table* table = &self.table
        table.header = <Header*>memory
        table.rules[0] = <Rule*>(table.header + 1)
        table.rules[1] = table.rules[0] + table.width
        table.views = <Pair*>layout.address(table, layout.views_offset(table.width))
        table.locks = <uint64_t*>layout.address(table, layout.locks_offset(table.width, table.shards))

    cdef int fill_header(self) except -1:
        """Make zeroed memory an empty table."""
        cdef bytes secrets = os.urandom(sizeof(Secrets))
        memcpy(&self.table.header.secrets, <char*>secrets, sizeof(Secrets))
        return self.read_rules(self.era.policies, self.table.rules[0])

    cdef int read_rules(self, tuple policies, Rule* rules) except -1:
        cdef uint64_t index
        for index in range(self.table.width):
            read_rule(policies[index], &rules[index])
        return 0

    @cython.final
    cdef inline Caller caller(self, uint64_t patience, bint has_gil) noexcept:
        return Caller(patience, has_gil, NULL, False, False, 0)

    cdef int conclude(self, bint finished, Caller* caller) except -1:
        """End a call that may have given up the GIL, so it must come before anything Python. Says what it met."""
        locks.rejoin(caller)
        if caller.error:
            raise StoreError(f"this process cannot reopen, lock or extend {self.label}: {os.strerror(caller.error)}")
        if caller.stalled:
            raise StoreError(f"{self.label} is locked by a process that is stopped or hung; resume or kill it")
        if not finished:
            raise LockTimeout
        if caller.overflowed and swap(&self.warned, 0, 1):
            logging.getLogger("fastlimit").warning(
                "%s is full, so new keys are %s; raise max_bytes. This is logged once: stats().overflowed counts on.",
                self.label,
                "admitted uncounted" if self.table.admit_when_full else "refused",
            )
        return 0

    @cython.final
    cdef int decide(self, Request request, Outcome* outcome, uint64_t patience) except -1:
        cdef Caller caller = self.caller(patience, True)
        cdef Verdict verdict = general.decide(&self.table, request, outcome, &caller)
        if unlikely(verdict == UNDECIDED or caller.overflowed or caller.parked):
            self.conclude(verdict != UNDECIDED, &caller)
        return verdict == ALLOWED

    @cython.final
    cdef inline Era known_era(self):
        with cython.critical_section(self):
            return self.era

    @cython.final
    cdef Era era_from(self, Era era, uint64_t version):
        """The first era, from this one on, that is at least as new as `version`."""
        if era.version < version:
            self.latest_era()
        while era.version < version:
            era = era.successor
        return era

    @cython.final
    cdef Era latest_era(self, tuple likely=None):
        """Adopt the table's numbers, which any thread or process may have updated, `likely` to these policies."""
        cdef Era era = self.known_era()
        if era.version == load(&self.table.header.version):
            return era
        cdef Era latest = self.read_era(likely or era.policies)
        with cython.critical_section(self):
            era = self.era  # held, so that nothing is freed, and no Python code runs, in this section
            if era.version < latest.version:
                era.successor = self.era = latest
            return self.era

    @cython.final
    cdef Era read_era(self, tuple kinds):
        cdef Rule rules[MAX_POLICIES]
        cdef Era era = Era()
        era.version = renumber.read_rules(&self.table, rules, &era.since)
        era.policies = tuple([
            policy._renumbered(rules[index].count, rules[index].period, rules[index].limit)
            for index, policy in enumerate(kinds)
        ])
        return era

    @property
    def policies(self):
        return self.latest_era().policies

    def allow_many(self, Batch batch not None, uint64_t patience=NEVER):
        """An impatient call decides only the next slice of the batch. Returns whether any keys are left."""
        cdef Py_ssize_t stop = batch.keys.size if patience else min(batch.keys.size, batch.done + IMPATIENT_KEYS)
        cdef Caller caller = self.caller(patience, stop <= batches.GROUP)  # too brief to be worth losing the GIL
        batch.take_fingerprints(&self.table.header.secrets)
        if caller.has_gil:
            batch.done = batches.run(&self.table, &batch.work, batch.done, stop, &caller)
        else:
            with nogil:
                batch.done = batches.run(&self.table, &batch.work, batch.done, stop, &caller)
        self.conclude(batch.done == stop, &caller)
        return stop < batch.keys.size

    def settle(self, Decision decision not None, tuple costs not None, uint64_t patience=NEVER):
        cdef uint64_t real[MAX_POLICIES]
        cdef Caller caller = self.caller(patience, True)
        cdef Era era = decision._ticket
        cdef uint64_t key = fingerprint_of(&self.table.header.secrets, decision._key)
        read_costs(costs, real, self.table.width)
        while True:
            hit = Charge(key, era.version, decision.costs, decision.outcome.marks)
            status = amend.settle(&self.table, hit, real, &caller)
            self.conclude(status != FAILED, &caller)
            if status != OUTDATED:
                break
            latest = self.latest_era()
            while era is not latest:
                era.carry_marks(decision.outcome.marks)
                decision._ticket = era = era.successor
        if status == FULL:
            raise StoreError(f"{self.label} is full, and has no room to charge this key more; settle it again later")

    def reset(self, bytes key not None, uint64_t patience=NEVER):
        cdef Caller caller = self.caller(patience, True)
        self.conclude(amend.reset(&self.table, fingerprint_of(&self.table.header.secrets, key), &caller), &caller)

    def clear(self, uint64_t patience=NEVER):
        cdef Caller caller = self.caller(patience, False)
        with nogil:
            finished = amend.clear(&self.table, &caller)
        self.conclude(finished, &caller)

    def update(self, tuple policies not None):
        cdef Rule rules[MAX_POLICIES]
        cdef Caller caller = self.caller(NEVER, False)
        self.read_rules(policies, rules)
        self.latest_era()  # see every version, so that earlier hits can still be refunded
        with nogil:
            finished = renumber.announce(&self.table, rules, &caller)
        self.conclude(finished, &caller)
        self.latest_era(policies)
        with nogil:
            finished = renumber.convert_all(&self.table, &caller)
        self.conclude(finished, &caller)

    def stats(self):
        """(keys, bytes, overflowed)"""
        cdef Table* table = &self.table
        cdef Caller caller = self.caller(NEVER, True)
        cdef uint64_t index, keys = 0, size = layout.header_bytes(table.width, table.shards)
        cdef Shard shard
        for index in range(table.shards):
            if not locks.acquire(table, &table.locks[index], &caller):
                self.conclude(False, &caller)
            shard = layout.shard_at(table, index)
            keys += excess(shard.region.keys, shard.region.forgotten) if shard.region else 0
            locks.release(&table.locks[index])
        self.conclude(True, &caller)
        return keys, size + load(&table.header.used), load(&table.header.overflowed)

    @property
    def collisions(self):
        """How often a compare-and-swap lost a race."""
        return load(&self.table.header.collisions)
