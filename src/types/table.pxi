import os

cimport cython
from libc.stdint cimport uint64_t
from libc.string cimport memcpy, memset

from algorithms cimport dispatch
from algorithms.dispatch cimport FIRST_HEAP_BYTES
from algorithms.rules cimport Rule, State
from base.arithmetic cimport NEVER, saturating_sub
from base.atomics cimport Pair, compare_and_swap, load, unlikely
from decide cimport adjust, batches, fast_path, locked_path
from decide.adjust cimport AdmittedHit
from decide.outcomes cimport UNDECIDED, Outcome, Request, Verdict
from hashing.fingerprint cimport Secrets
from table cimport file_format, locks, shards, sizing, update
from table.file_format cimport MAX_POLICIES, Header
from table.locks cimport Caller
from table.rebuild cimport FAILED, FULL, OUTDATED
from table.shards cimport Shard, Table
from table.sizing cimport Load


cdef enum:
    SLICE_KEYS = 8192  # A batch that must not block decides this many at a time, so that its event loop can run.


class LockTimeout(Exception):
    """A table's lock stayed taken for longer than the caller would block. It never reaches users."""


@cython.no_gc_clear
cdef class TableBase:
    """One limiter's state in a table. Subclasses supply the memory.

    Each verb waits for a lock for at most `block_ns`. If that is 0 and the lock is taken, it returns None or False;
    if any longer time runs out, it raises LockTimeout. `hooks` is described in fastlimit/table.py.
    """

    cdef Table table
    cdef PolicyVersion version
    cdef ManualClockBase clock
    cdef object label, hooks
    cdef uint64_t warned

    cdef int configure(self, tuple policies, ManualClockBase clock, bint admit_when_full, label, hooks) except -1:
        cdef Table* table = &self.table
        cdef Rule rule
        if not 0 < len(policies) <= MAX_POLICIES:
            raise ValueError(f"a limiter takes 1 to {MAX_POLICIES} policies, not {len(policies)}")
        for policy in policies:
            read_rule(hooks.rule_of(policy), &rule)
            table.has_heap |= not dispatch.is_counter(&rule)
            table.has_global |= rule.is_global != 0
            table.has_keys |= rule.is_global == 0
        table.policy_count = len(policies)
        table.stride = sizeof(file_format.Slot) + table.policy_count * sizeof(Pair)
        table.lock_free = table.policy_count == 1 and not table.has_heap
        table.admit_when_full = admit_when_full
        table.clock = NULL if clock is None else &clock.ns
        self.clock, self.label, self.hooks = clock, label, hooks
        self.version = PolicyVersion()
        self.version.policies = policies
        return 0

    cdef int set_size(self, uint64_t max_bytes, uint64_t overhead) except -1:
        cdef Table* table = &self.table
        table.shards = file_format.count_shards(max_bytes, table.policy_count)
        table.warm = file_format.warm_bytes(max_bytes)
        overhead += file_format.header_bytes(table.policy_count, table.shards)
        table.budget = file_format.budget(max_bytes, overhead)
        cdef Load one_key = Load(1, table.policy_count * FIRST_HEAP_BYTES if table.has_heap else 0)
        if not sizing.plan(table, Load(0, 0), one_key, table.budget // (table.shards + 2)).bytes:
            raise ValueError(f"max_bytes={max_bytes} is too small for a key with {table.policy_count} policies")
        return 0

    cdef void set_header(self, void* memory) noexcept:
        cdef Table* table = &self.table
        table.header = <Header*>memory
        table.rules[0] = <Rule*>(table.header + 1)
        table.rules[1] = table.rules[0] + table.policy_count
        table.views = <Pair*>shards.address(table, file_format.views_offset(table.policy_count))
        table.locks = <uint64_t*>shards.address(table, file_format.locks_offset(table.policy_count, table.shards))

    cdef int fill_header(self) except -1:
        """Make zeroed memory an empty table."""
        cdef bytes secrets = os.urandom(sizeof(Secrets))
        memcpy(&self.table.header.secrets, <char*>secrets, sizeof(Secrets))
        return self.read_rules(self.version.policies, self.table.rules[0])

    cdef int read_rules(self, tuple policies, Rule* rules) except -1:
        cdef uint64_t index
        for index in range(self.table.policy_count):
            read_rule(self.hooks.rule_of(policies[index]), &rules[index])
        return 0

    @cython.final
    cdef inline Caller caller(self, uint64_t block_ns, bint has_gil) noexcept:
        return Caller(block_ns, has_gil, NULL, False, False, 0)

    cdef int finish(self, bint finished, Caller* caller) except -1:
        """Take back the GIL if the call gave it up, report what the call met, and return `finished`."""
        locks.restore_gil(caller)
        if caller.error:
            cause = os.strerror(caller.error)
            raise self.hooks.error(f"this process cannot reopen, lock or extend {self.label}: {cause}")
        if caller.stalled:
            raise self.hooks.error(f"{self.label} is locked by a process that is stopped or hung; resume or kill it")
        if not finished and caller.block_ns:
            raise LockTimeout
        if caller.overflowed and compare_and_swap(&self.warned, 0, 1):
            self.hooks.warn_full(self.label, self.table.admit_when_full)
        return finished

    @cython.final
    cdef Verdict decide_locked(self, Request request, Outcome* outcome, uint64_t block_ns) except? UNDECIDED:
        cdef Caller caller = self.caller(block_ns, True)
        cdef Verdict verdict = locked_path.decide(&self.table, request, outcome, &caller)
        if unlikely(verdict == UNDECIDED or caller.overflowed or caller.saved_thread):
            self.finish(verdict != UNDECIDED, &caller)
        return verdict

    @cython.final
    cdef Decision make_decision(self, key, cost, bint consume, uint64_t max_delay, uint64_t block_ns):
        cdef Table* table = &self.table
        cdef Decision decision = Decision.__new__(Decision)
        cdef Outcome* outcome = &decision.outcome
        decision.make_room(table.policy_count)
        cdef uint64_t fingerprint = fingerprint_of(&table.header.secrets, key)
        cdef Request request = Request(fingerprint, decision.costs, consume, max_delay, 0)
        read_costs(cost, decision.costs, table.policy_count)
        cdef PolicyVersion known = self.known_version()
        if fast_path.decide(table, request, outcome) == UNDECIDED:
            if self.decide_locked(request, outcome, block_ns) == UNDECIDED:
                return None
        if unlikely(known.number != outcome.version):
            self.latest_version()
            while known.number < outcome.version:
                known = known.successor
            if known.number != outcome.version:
                # The policies changed again before this process read them, so this hit cannot be refunded.
                memset(outcome.receipts, 0, table.policy_count * sizeof(State))
        decision.policy, decision._ticket, decision._key = known.policies[outcome.policy], known, key
        return decision

    def decide(self, key, cost, bint consume, uint64_t max_delay_ns, uint64_t block_ns):
        return self.make_decision(key, cost, consume, max_delay_ns, block_ns)

    @cython.final
    cdef inline PolicyVersion known_version(self):
        with cython.critical_section(self):
            return self.version

    @cython.final
    cdef PolicyVersion latest_version(self, tuple likely=None):
        """Adopt the table's numbers, which any thread or process may have updated, `likely` to these policies."""
        cdef PolicyVersion known = self.known_version()
        if known.number == load(&self.table.header.version):
            return known
        cdef PolicyVersion latest = self.read_version(likely or known.policies)
        with cython.critical_section(self):
            known = self.version  # The reference keeps it from being freed, so no Python code runs in this section.
            if known.number < latest.number:
                known.successor = self.version = latest
            return self.version

    @cython.final
    cdef PolicyVersion read_version(self, tuple kinds):
        cdef Rule rules[MAX_POLICIES]
        cdef PolicyVersion version = PolicyVersion()
        version.number = update.read_rules(&self.table, rules, &version.since)
        version.policies = tuple([
            self.hooks.with_numbers(policy, rules[index].count, rules[index].period, rules[index].limit)
            for index, policy in enumerate(kinds)
        ])
        return version

    @property
    def policies(self):
        return self.latest_version().policies

    cpdef bint allow_many(self, Batch batch, uint64_t block_ns) except -1:
        """A call that must not block decides only the next slice of the batch."""
        if not 0 <= batch.done <= batch.keys.size or batch.policy_count != <Py_ssize_t>self.table.policy_count:
            raise ValueError("the batch is not for this table")
        cdef Py_ssize_t stop = batch.keys.size if block_ns else min(batch.keys.size, batch.done + SLICE_KEYS)
        cdef Caller caller = self.caller(block_ns, stop <= batches.GROUP)  # too brief to be worth losing the GIL
        batch.take_fingerprints(&self.table.header.secrets)
        if caller.has_gil:
            batch.done = batches.run(&self.table, &batch.work, batch.done, stop, &caller)
        else:
            with nogil:
                batch.done = batches.run(&self.table, &batch.work, batch.done, stop, &caller)
        return self.finish(batch.done == stop, &caller)

    def settle(self, Decision decision not None, tuple costs not None, uint64_t block_ns):
        cdef uint64_t real[MAX_POLICIES]
        cdef Caller caller = self.caller(block_ns, True)
        cdef PolicyVersion version = decision._ticket
        cdef uint64_t key = fingerprint_of(&self.table.header.secrets, decision._key)
        read_costs(costs, real, self.table.policy_count)
        while True:
            hit = AdmittedHit(key, version.number, decision.costs, decision.outcome.receipts)
            status = adjust.settle(&self.table, hit, real, &caller)
            self.finish(status != FAILED, &caller)
            if status != OUTDATED:
                break
            latest = self.latest_version()
            while version is not latest:
                version.carry_receipts(decision.outcome.receipts, self.hooks.rule_of)
                decision._ticket = version = version.successor
        if status == FULL:
            raise self.hooks.error(f"{self.label} is full, so this key cannot be charged more; settle it again later")
        return status != FAILED

    def reset(self, bytes key not None, uint64_t block_ns):
        cdef Caller caller = self.caller(block_ns, True)
        cdef uint64_t fingerprint = fingerprint_of(&self.table.header.secrets, key)
        return <bint>self.finish(adjust.reset(&self.table, fingerprint, &caller), &caller)

    def clear(self, uint64_t block_ns):
        cdef Caller caller = self.caller(block_ns, False)
        with nogil:
            finished = adjust.clear(&self.table, &caller)
        return <bint>self.finish(finished, &caller)

    def update(self, tuple policies not None):
        cdef Rule rules[MAX_POLICIES]
        cdef Caller caller = self.caller(NEVER, False)
        self.read_rules(policies, rules)
        self.latest_version()  # see every version, so that earlier hits can still be refunded
        with nogil:
            finished = update.announce(&self.table, rules, &caller)
        self.finish(finished, &caller)
        self.latest_version(policies)
        with nogil:
            finished = update.convert_all(&self.table, &caller)
        self.finish(finished, &caller)

    def stats(self):
        """(keys, bytes, overflowed)"""
        cdef Table* table = &self.table
        cdef Caller caller = self.caller(NEVER, True)
        cdef uint64_t index, keys = 0, size = file_format.header_bytes(table.policy_count, table.shards)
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
