cimport cython
from libc.stdint cimport uint64_t

from algorithms.rules cimport Rule
from table cimport records


@cython.final
@cython.no_gc_clear
cdef class TableView(TableBase):
    """Another table's memory and records, under numbers of its own."""

    cdef TableBase parent

    def __cinit__(self, TableBase parent not None, tuple policies not None):
        cdef Rule* rule
        cdef const Rule* theirs
        cdef uint64_t policy
        cdef PolicyVersion version = parent.refreshed()
        if len(policies) != len(version.policies):
            raise ValueError("the policies are not for this table")
        self.parent = (<TableView>parent).parent if isinstance(parent, TableView) else parent
        self.clock, self.label, self.hooks, self.names = parent.clock, parent.label, parent.hooks, parent.names
        self.table = parent.table
        self.make_rules(policies)
        for policy in range(self.table.policy_count):
            rule, theirs = &self.table.rules[0][policy], version.rule(policy)
            rule.is_own, rule.serial, rule.record_period = True, theirs.serial, theirs.record_period
            if records.is_closed(theirs):  # The counts are then in another record, which no update of this one moves.
                rule.record_period = self.parent.built_with[policy].rate.period_ns
        # A count of 0 looks at no state, but the lock-free path would.
        self.table.lock_free &= self.table.rules[0].count != 0
        self.start(policies)
