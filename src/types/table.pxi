import logging
import os

cimport cython
from libc.stdint cimport uint64_t
from libc.string cimport memcpy

from algorithms.rules cimport LOG, Rule
from base.arithmetic cimport NEVER, saturating_sub
from base.atomics cimport Pair, compare_and_swap, load, unlikely
from decide cimport adjust, batches, locked_path
from decide.adjust cimport AdmittedHit
from decide.outcomes cimport ALLOWED, UNDECIDED, Outcome, Request, Verdict
from hashing.fingerprint cimport Secrets
from table cimport locks, shards, sizing, update
from table.locks cimport Caller
from table.rebuild cimport FAILED, FULL, OUTDATED
from table.shards cimport MAX_POLICIES, MAX_SHARDS, Header, Shard, Table
from table.sizing cimport Load

from fastlimit.errors import LockTimeout, StoreError


cdef enum:
    IMPATIENT_KEYS = 8192  # that a call from an event loop decides before the loop runs again


cdef uint64_t count_shards(uint64_t max_bytes, uint64_t policy_count) noexcept:
    """Enough that a rebuild is brief and needs little spare room; few enough that each holds many keys."""
    cdef uint64_t shards = 1
    while shards < MAX_SHARDS and max_bytes // shards >= (policy_count << 15 if shards < 64 else 8 << 20):
        shards *= 2
    return shards


@cython.no_gc_clear
cdef class TableBackend:
    """One limiter's state in a table. Subclasses supply the memory."""

    cdef Table table
    cdef PolicyVersion policy_version
    cdef ManualClockBase clock
    cdef object label
    cdef uint64_t warned

    cdef int configure(self, tuple policies, ManualClockBase clock, bint admit_when_full, label) except -1:
        cdef Table* table = &self.table
        cdef Rule rule
        if not 0 < len(policies) <= MAX_POLICIES:
            raise ValueError(f"a limiter takes 1 to {MAX_POLICIES} policies, not {len(policies)}")
        for policy in policies:
            read_rule(policy, &rule)
            table.has_logs |= rule.algorithm == LOG
            table.has_global |= rule.is_global != 0
            table.has_keys |= rule.is_global == 0
        table.policy_count = len(policies)
        table.stride = sizeof(shards.Slot) + table.policy_count * sizeof(Pair)
        table.lock_free = table.policy_count == 1 and not table.has_logs
        table.admit_when_full = admit_when_full
        table.clock = NULL if clock is None else &clock.ns
        self.clock, self.label = clock, label
        self.policy_version = PolicyVersion()
        self.policy_version.policies = policies
        return 0

    cdef int set_size(self, uint64_t max_bytes, uint64_t overhead) except -1:
        cdef Table* table = &self.table
        table.shards = count_shards(max_bytes, table.policy_count)
        table.warm = max_bytes // 128
        table.budget = saturating_sub(max_bytes, table.warm + overhead + shards.header_bytes(table.policy_count, table.shards))
        cdef Load one_key = Load(1, table.policy_count * sizing.MIN_RING_BYTES if table.has_logs else 0)
        if not sizing.plan(table, Load(0, 0), one_key, table.budget // (table.shards + 2)).bytes:
            raise ValueError(f"max_bytes={max_bytes} is too small for a key with {table.policy_count} policies")
        return 0

    cdef void set_header(self, void* memory) noexcept:
        cdef Table* table = &self.table
        table.header = <Header*>memory
        table.rules[0] = <Rule*>(table.header + 1)
        table.rules[1] = table.rules[0] + table.policy_count
        table.views = <Pair*>shards.address(table, shards.views_offset(table.policy_count))
        table.locks = <uint64_t*>shards.address(table, shards.locks_offset(table.policy_count, table.shards))

    cdef int fill_header(self) except -1:
        """Make zeroed memory an empty table."""
        cdef bytes secrets = os.urandom(sizeof(Secrets))
        memcpy(&self.table.header.secrets, <char*>secrets, sizeof(Secrets))
        return self.read_rules(self.policy_version.policies, self.table.rules[0])

    cdef int read_rules(self, tuple policies, Rule* rules) except -1:
        cdef uint64_t index
        for index in range(self.table.policy_count):
            read_rule(policies[index], &rules[index])
        return 0

    @cython.final
    cdef inline Caller caller(self, uint64_t block_ns, bint has_gil) noexcept:
        return Caller(block_ns, has_gil, NULL, False, False, 0)

    cdef int finish(self, bint finished, Caller* caller) except -1:
        """End a call that may have given up the GIL, so it must come before anything Python. Says what it met."""
        locks.restore_gil(caller)
        if caller.error:
            raise StoreError(f"this process cannot reopen, lock or extend {self.label}: {os.strerror(caller.error)}")
        if caller.stalled:
            raise StoreError(f"{self.label} is locked by a process that is stopped or hung; resume or kill it")
        if not finished:
            raise LockTimeout
        if caller.overflowed and compare_and_swap(&self.warned, 0, 1):
            logging.getLogger("fastlimit").warning(
                "%s is full, so new keys are %s; raise max_bytes. This is logged once: stats().overflowed counts on.",
                self.label,
                "admitted uncounted" if self.table.admit_when_full else "refused",
            )
        return 0

    @cython.final
    cdef int decide(self, Request request, Outcome* outcome, uint64_t block_ns) except -1:
        cdef Caller caller = self.caller(block_ns, True)
        cdef Verdict verdict = locked_path.decide(&self.table, request, outcome, &caller)
        if unlikely(verdict == UNDECIDED or caller.overflowed or caller.saved_thread):
            self.finish(verdict != UNDECIDED, &caller)
        return verdict == ALLOWED

    @cython.final
    cdef inline PolicyVersion known_policy_version(self):
        with cython.critical_section(self):
            return self.policy_version

    @cython.final
    cdef PolicyVersion policy_version_from(self, PolicyVersion policy_version, uint64_t version):
        """The first policy_version, from this one on, that is at least as new as `version`."""
        if policy_version.version < version:
            self.latest_policy_version()
        while policy_version.version < version:
            policy_version = policy_version.successor
        return policy_version

    @cython.final
    cdef PolicyVersion latest_policy_version(self, tuple likely=None):
        """Adopt the table's numbers, which any thread or process may have updated, `likely` to these policies."""
        cdef PolicyVersion policy_version = self.known_policy_version()
        if policy_version.version == load(&self.table.header.version):
            return policy_version
        cdef PolicyVersion latest = self.read_policy_version(likely or policy_version.policies)
        with cython.critical_section(self):
            policy_version = self.policy_version  # held, so that nothing is freed, and no Python code runs, in this section
            if policy_version.version < latest.version:
                policy_version.successor = self.policy_version = latest
            return self.policy_version

    @cython.final
    cdef PolicyVersion read_policy_version(self, tuple kinds):
        cdef Rule rules[MAX_POLICIES]
        cdef PolicyVersion policy_version = PolicyVersion()
        policy_version.version = update.read_rules(&self.table, rules, &policy_version.since)
        policy_version.policies = tuple([
            policy._with_numbers(rules[index].count, rules[index].period, rules[index].limit)
            for index, policy in enumerate(kinds)
        ])
        return policy_version

    @property
    def policies(self):
        return self.latest_policy_version().policies

    def allow_many(self, Batch batch not None, uint64_t block_ns=NEVER):
        """An impatient call decides only the next slice of the batch. Returns whether any keys are left."""
        cdef Py_ssize_t stop = batch.keys.size if block_ns else min(batch.keys.size, batch.done + IMPATIENT_KEYS)
        cdef Caller caller = self.caller(block_ns, stop <= batches.GROUP)  # too brief to be worth losing the GIL
        batch.take_fingerprints(&self.table.header.secrets)
        if caller.has_gil:
            batch.done = batches.run(&self.table, &batch.work, batch.done, stop, &caller)
        else:
            with nogil:
                batch.done = batches.run(&self.table, &batch.work, batch.done, stop, &caller)
        self.finish(batch.done == stop, &caller)
        return stop < batch.keys.size

    def settle(self, Decision decision not None, tuple costs not None, uint64_t block_ns=NEVER):
        cdef uint64_t real[MAX_POLICIES]
        cdef Caller caller = self.caller(block_ns, True)
        cdef PolicyVersion policy_version = decision._ticket
        cdef uint64_t key = fingerprint_of(&self.table.header.secrets, decision._key)
        read_costs(costs, real, self.table.policy_count)
        while True:
            hit = AdmittedHit(key, policy_version.version, decision.costs, decision.outcome.receipts)
            status = adjust.settle(&self.table, hit, real, &caller)
            self.finish(status != FAILED, &caller)
            if status != OUTDATED:
                break
            latest = self.latest_policy_version()
            while policy_version is not latest:
                policy_version.carry_receipts(decision.outcome.receipts)
                decision._ticket = policy_version = policy_version.successor
        if status == FULL:
            raise StoreError(f"{self.label} is full, and has no room to charge this key more; settle it again later")

    def reset(self, bytes key not None, uint64_t block_ns=NEVER):
        cdef Caller caller = self.caller(block_ns, True)
        self.finish(adjust.reset(&self.table, fingerprint_of(&self.table.header.secrets, key), &caller), &caller)

    def clear(self, uint64_t block_ns=NEVER):
        cdef Caller caller = self.caller(block_ns, False)
        with nogil:
            finished = adjust.clear(&self.table, &caller)
        self.finish(finished, &caller)

    def update(self, tuple policies not None):
        cdef Rule rules[MAX_POLICIES]
        cdef Caller caller = self.caller(NEVER, False)
        self.read_rules(policies, rules)
        self.latest_policy_version()  # see every version, so that earlier hits can still be refunded
        with nogil:
            finished = update.announce(&self.table, rules, &caller)
        self.finish(finished, &caller)
        self.latest_policy_version(policies)
        with nogil:
            finished = update.convert_all(&self.table, &caller)
        self.finish(finished, &caller)

    def stats(self):
        """(keys, bytes, overflowed)"""
        cdef Table* table = &self.table
        cdef Caller caller = self.caller(NEVER, True)
        cdef uint64_t index, keys = 0, size = shards.header_bytes(table.policy_count, table.shards)
        cdef Shard shard
        for index in range(table.shards):
            if not locks.acquire(table, &table.locks[index], &caller):
                self.finish(False, &caller)
            shard = shards.shard_at(table, index)
            keys += saturating_sub(shard.region.keys, shard.region.forgotten) if shard.region else 0
            locks.release(&table.locks[index])
        self.finish(True, &caller)
        return keys, size + load(&table.header.used), load(&table.header.overflowed)

    @property
    def collisions(self):
        """How often a compare-and-swap lost a race."""
        return load(&self.table.header.collisions)
