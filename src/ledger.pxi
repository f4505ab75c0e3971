import logging
import os

cimport cython
from libc.errno cimport errno
from libc.stdint cimport uint64_t
from libc.string cimport memcpy

cimport amend
cimport batches
cimport census
cimport general
cimport layout
cimport locks
cimport renumber
cimport visit as visits
from arithmetic cimport excess
from atomics cimport Pair, load, swap, unlikely
from census cimport Load
from fingerprint cimport Secrets
from layout cimport MAX_POLICIES, MAX_SHARDS, Header, Shard, Table
from locks cimport Caller
from outcomes cimport ALLOWED, UNDECIDED, Outcome, Request, Verdict
from rebuild cimport DONE
from rules cimport LOG, Rule
from visit cimport Visit

from fastlimit.errors import LockTimeout, StoreError


cdef enum:  # how long a call from an event loop may keep it
    IMPATIENT_NS = 100_000
    IMPATIENT_KEYS = 8192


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
    cdef readonly uint64_t patience_ns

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
    cdef inline Caller caller(self, bint patient, bint has_gil) noexcept:
        return Caller(self.patience_ns if patient else <uint64_t>IMPATIENT_NS, has_gil, False)

    cdef int conclude(self, bint finished, const Caller* caller) except -1:
        """Say what a call met, now that it holds no lock."""
        if not finished and not locks.identity(&self.table):
            raise StoreError(f"this process cannot reopen {self.label}: {os.strerror(errno)}")
        if not finished:
            raise LockTimeout(f"{self.label} is locked by a process that is stopped or hung; resume or kill it")
        if caller.overflowed and swap(&self.warned, 0, 1):
            logging.getLogger("fastlimit").warning(
                "%s is full, so new keys are %s; raise max_bytes. This is logged once: stats().overflowed counts on.",
                self.label,
                "admitted uncounted" if self.table.admit_when_full else "refused",
            )
        return 0

    @cython.final
    cdef int decide(self, Request request, Outcome* outcome, bint patient) except -1:
        cdef Caller caller = self.caller(patient, True)
        cdef Verdict verdict = general.decide(&self.table, request, outcome, &caller)
        if unlikely(verdict == UNDECIDED or caller.overflowed):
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

    def allow_many(self, Batch batch not None, bint patient=True):
        """An impatient call decides only the next slice of the batch. Returns whether any keys are left."""
        cdef Py_ssize_t stop = batch.keys.size if patient else min(batch.keys.size, batch.done + IMPATIENT_KEYS)
        cdef Caller caller = self.caller(patient, stop <= batches.GROUP)  # too brief to be worth losing the GIL
        batch.take_fingerprints(&self.table.header.secrets)
        if caller.has_gil:
            batch.done = batches.run(&self.table, &batch.work, batch.done, stop, &caller)
        else:
            with nogil:
                batch.done = batches.run(&self.table, &batch.work, batch.done, stop, &caller)
        self.conclude(batch.done == stop, &caller)
        return stop < batch.keys.size

    def settle(self, Decision decision not None, tuple costs not None, bint patient=True):
        cdef uint64_t real[MAX_POLICIES]
        cdef Caller caller = self.caller(patient, True)
        cdef Visit visit
        cdef Era era = decision._ticket
        cdef uint64_t key = fingerprint_of(&self.table.header.secrets, decision._key)
        read_costs(costs, real, self.table.width)
        while True:
            self.conclude(visits.enter(&self.table, &visit, key, 0, &caller), &caller)
            if visit.version == era.version:
                break
            visits.leave(&self.table, &visit)
            latest = self.latest_era()
            while era is not latest:
                era.carry_marks(decision.outcome.marks)
                decision._ticket = era = era.successor
        status = amend.settle(&self.table, &visit, decision.costs, decision.outcome.marks, real, &caller)
        visits.leave(&self.table, &visit)
        self.conclude(status == DONE, &caller)

    def reset(self, bytes key not None, bint patient=True):
        cdef Caller caller = self.caller(patient, True)
        cdef Visit visit
        cdef uint64_t fingerprint = fingerprint_of(&self.table.header.secrets, key)
        self.conclude(visits.enter(&self.table, &visit, fingerprint, 0, &caller), &caller)
        amend.reset(&self.table, &visit)
        visits.leave(&self.table, &visit)

    def clear(self, bint patient=True):
        cdef Caller caller = self.caller(patient, False)
        with nogil:
            finished = amend.clear(&self.table, &caller)
        self.conclude(finished, &caller)

    def update(self, tuple policies not None):
        cdef Rule rules[MAX_POLICIES]
        cdef Caller caller = self.caller(True, False)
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
        cdef Caller caller = self.caller(True, True)
        cdef uint64_t index, keys = 0, size = layout.header_bytes(table.width, table.shards)
        cdef Shard shard
        for index in range(table.shards):
            self.conclude(locks.acquire(table, &table.locks[index], &caller), &caller)
            shard = layout.shard_at(table, index)
            keys += excess(shard.region.keys, shard.region.forgotten) if shard.region else 0
            locks.release(&table.locks[index])
        return keys, size + load(&table.header.used), load(&table.header.overflowed)

    @property
    def collisions(self):
        """How often a compare-and-swap lost a race."""
        return load(&self.table.header.collisions)
