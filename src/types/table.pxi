import os

cimport cython
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.stdint cimport uint64_t
from libc.string cimport memcpy, memset

from algorithms cimport dispatch
from algorithms.rules cimport Receipt, Rule
from base.arithmetic cimport NEVER
from base.atomics cimport Pair, compare_and_swap, load, unlikely
from decide cimport adjust, batches, fast_path, locked_path
from decide.adjust cimport AdmittedHit
from decide.outcomes cimport UNDECIDED, Outcome, Request, Verdict
from hashing.fingerprint cimport Secrets
from table cimport file_format, key_count, locks, records, sizing, update
from table.file_format cimport MAX_POLICIES, Header, Record, Region
from table.locks cimport Caller
from table.rebuild cimport FAILED, FULL, OUTDATED
from table.shards cimport Table


cdef enum:
    SLICE_KEYS = 8192  # A batch that must not block decides this many at a time, so that its event loop can run.


class LockTimeout(Exception):
    """A table's lock stayed taken for longer than the caller would block. It never reaches users."""


cdef int make_secrets(Secrets* secrets) except -1:
    cdef bytes random = os.urandom(sizeof(Secrets))
    memcpy(secrets, <char*>random, sizeof(Secrets))
    secrets.longest_medium = sizeof(secrets.medium_keys)
    return 0


@cython.no_gc_clear
cdef class TableBase:
    """One limiter's handle on a table. Subclasses supply the memory.

    Each verb waits for a lock for at most `block_ns`. If that is 0 and the lock is taken, it returns None or False;
    if any longer time runs out, it raises LockTimeout. `hooks` is described in fastlimit/table.py.
    """

    cdef Table table
    cdef PolicyVersion version
    cdef ManualClockBase clock
    cdef object label, hooks
    cdef uint64_t warned_of_keys, warned_of_logs

    def __dealloc__(self):
        PyMem_Free(self.table.rules[0])

    cdef int configure(self, tuple policies, ManualClockBase clock, bint admit_when_full, label, hooks) except -1:
        cdef Table* table = &self.table
        cdef uint64_t policy, global_policies = 0
        if not 0 < len(policies) <= MAX_POLICIES:
            raise ValueError(f"a limiter takes 1 to {MAX_POLICIES} policies, not {len(policies)}")
        self.clock, self.label, self.hooks, table.policy_count = clock, label, hooks, len(policies)
        table.rules[0] = <Rule*>PyMem_Calloc(2 * table.policy_count, sizeof(Rule))
        if not table.rules[0]:
            raise MemoryError
        table.rules[1] = table.rules[0] + table.policy_count
        self.read_rules(policies, table.rules[0])
        for policy in range(table.policy_count):
            global_policies += table.rules[0][policy].is_global != 0
        table.all_global = global_policies == table.policy_count
        table.key_count = 1 + (0 < global_policies < table.policy_count)
        table.lock_free = table.policy_count == 1 and dispatch.is_counter(table.rules[0].algorithm)
        table.admit_when_full = admit_when_full
        table.clock = NULL if clock is None else &clock.ns
        table.known = NEVER << 1  # No header has this version, so the rules have yet to be tied to records.
        return 0

    cdef int set_shape(self, uint64_t max_bytes, uint64_t records) except -1:
        cdef Table* table = &self.table
        table.shape = file_format.shape_of(max_bytes, records, table.parallel)
        cdef uint64_t one_key = sizeof(Region) + sizing.slot_bytes(table.policy_count + 1)
        if records < table.policy_count or table.shape.share < one_key:
            raise ValueError(f"max_bytes={max_bytes} is too small for a key with {table.policy_count} policies")
        return 0

    cdef void set_header(self, void* memory) noexcept:
        cdef Table* table = &self.table
        table.header = <Header*>memory
        table.views = <Pair*>(table.header + 1)
        table.locks = <uint64_t*>(<char*>memory + file_format.locks_offset(&table.shape))
        table.records = <Record*>(<char*>memory + file_format.records_offset(&table.shape))

    cdef int start(self, tuple policies) except -1:
        cdef Caller caller = locks.new_caller(NEVER, True)
        self.finish(update.refresh(&self.table, &caller), &caller)
        self.version = self.read_version(policies)
        return 0

    cdef int read_rules(self, tuple policies, Rule* rules) except -1:
        cdef uint64_t index
        for index in range(self.table.policy_count):
            read_rule(self.hooks.rule_of(policies[index]), &rules[index])
        return 0

    cdef int finish(self, bint finished, Caller* caller) except -1:
        """Take back the GIL if the call gave it up, report what the call met, and return `finished`."""
        locks.restore_gil(caller)
        if caller.error:
            cause = os.strerror(caller.error)
            raise self.hooks.error(f"this process cannot reopen, lock or extend {self.label}: {cause}")
        if caller.stalled:
            raise self.hooks.error(f"{self.label} is locked by a process that is stopped or hung; resume or kill it")
        if caller.out_of_records:
            raise self.hooks.error(f"{self.label} holds counts for {self.table.shape.records} policies, and no more")
        if not finished and caller.block_ns:
            raise LockTimeout
        if caller.overflowed and compare_and_swap(&self.warned_of_keys, 0, 1):
            fate = "admitted uncounted" if self.table.admit_when_full else "refused"
            self.hooks.warn(f"{self.label} is full, so new keys are {fate}")
        if caller.coarsened and compare_and_swap(&self.warned_of_logs, 0, 1):
            self.hooks.warn(f"{self.label} is short of room, so some hits return late")
        return finished

    @cython.final
    cdef Verdict decide_locked(self, Request request, Outcome* outcome, uint64_t block_ns) except? UNDECIDED:
        cdef Caller caller = locks.new_caller(block_ns, True)
        cdef Verdict verdict = locked_path.decide(&self.table, request, outcome, &caller)
        if unlikely(verdict == UNDECIDED or caller.overflowed or caller.coarsened or caller.saved_thread):
            self.finish(verdict != UNDECIDED, &caller)
        return verdict

    @cython.final
    cdef Decision make_decision(self, key, cost, bint consume, uint64_t max_delay, uint64_t block_ns):
        cdef Table* table = &self.table
        cdef Decision decision = Decision.__new__(Decision)
        cdef Outcome* outcome = &decision.outcome
        decision.make_room(table.policy_count)
        cdef Request request = Request(fingerprint_of(table.secrets, key), decision.costs, consume, max_delay, 0)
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
                # The policies changed again before this thread read them, so this hit cannot be refunded.
                memset(outcome.receipts, 0, table.policy_count * sizeof(Receipt))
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
        """Catch up with the rules, which any thread may have refreshed, `likely` to these policies."""
        cdef PolicyVersion known = self.known_version()
        if known.number == load(&self.table.known) >> 1:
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
        version.number = records.read_rules(&self.table, rules)
        version.rules = (<char*>rules)[:self.table.policy_count * sizeof(Rule)]
        version.policies = tuple([
            self.hooks.with_numbers(policy, rules[index].count, rules[index].period, rules[index].limit)
            for index, policy in enumerate(kinds)
        ])
        return version

    cdef PolicyVersion refreshed(self):
        cdef Caller caller = locks.new_caller(NEVER, True)
        self.finish(update.refresh(&self.table, &caller), &caller)
        return self.latest_version()

    @property
    def policies(self):
        return self.refreshed().policies

    cpdef bint allow_many(self, Batch batch, uint64_t block_ns) except -1:
        """A call that must not block decides only the next slice of the batch."""
        if not 0 <= batch.done <= batch.keys.size or batch.policy_count != <Py_ssize_t>self.table.policy_count:
            raise ValueError("the batch is not for this table")
        cdef Py_ssize_t stop = batch.keys.size if block_ns else min(batch.keys.size, batch.done + SLICE_KEYS)
        cdef Caller caller = locks.new_caller(block_ns, stop <= batches.GROUP)  # too brief to be worth losing the GIL
        batch.take_fingerprints(self.table.secrets)
        if caller.has_gil:
            batch.done = batches.run(&self.table, &batch.work, batch.done, stop, &caller)
        else:
            with nogil:
                batch.done = batches.run(&self.table, &batch.work, batch.done, stop, &caller)
        return self.finish(batch.done == stop, &caller)

    def settle(self, Decision decision not None, tuple costs not None, uint64_t block_ns):
        cdef uint64_t real[MAX_POLICIES]
        cdef Caller caller = locks.new_caller(block_ns, True)
        cdef PolicyVersion version = decision._ticket
        cdef uint64_t key = fingerprint_of(self.table.secrets, decision._key)
        read_costs(costs, real, self.table.policy_count)
        while True:
            hit = AdmittedHit(key, version.number, decision.costs, decision.outcome.receipts)
            status = adjust.settle(&self.table, hit, real, &caller)
            self.finish(status != FAILED, &caller)
            if status != OUTDATED:
                break
            latest = self.latest_version()
            while version is not latest:
                version.carry_receipts(decision.outcome.receipts)
                decision._ticket = version = version.successor
        if status == FULL:
            raise self.hooks.error(f"{self.label} is full, so this key cannot be charged more; settle it again later")
        return status != FAILED

    def reset(self, bytes key not None, uint64_t block_ns):
        cdef Caller caller = locks.new_caller(block_ns, True)
        return <bint>self.finish(adjust.reset(&self.table, fingerprint_of(self.table.secrets, key), &caller), &caller)

    def clear(self, uint64_t block_ns):
        cdef Caller caller = locks.new_caller(block_ns, False)
        with nogil:
            finished = adjust.clear(&self.table, &caller)
        return <bint>self.finish(finished, &caller)

    def update(self, tuple policies not None):
        cdef Rule rules[MAX_POLICIES]
        cdef Caller caller = locks.new_caller(NEVER, False)
        self.read_rules(policies, rules)
        self.refreshed()  # Earlier hits can be refunded only across versions that this has seen.
        with nogil:
            finished = update.announce(&self.table, rules, &caller)
        self.finish(finished, &caller)
        cdef uint64_t version = self.latest_version(policies).number
        with nogil:
            finished = update.convert_all(&self.table, version, &caller)
        self.finish(finished, &caller)

    def stats(self):
        """(keys, bytes, overflowed)"""
        cdef Caller caller = locks.new_caller(NEVER, False)
        cdef PolicyVersion version = self.refreshed()
        cdef const Rule* rules = version.rule(0)
        cdef uint64_t keys, size
        with nogil:
            finished = key_count.count(&self.table, rules, &keys, &size, &caller)
        self.finish(finished, &caller)
        return keys, size, load(&self.table.header.overflowed)

    @property
    def collisions(self):
        """How often a compare-and-swap lost a race."""
        return load(&self.table.header.collisions)
