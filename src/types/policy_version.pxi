cimport cython
from libc.stdint cimport uint64_t
from libc.string cimport memset

from algorithms cimport counter
from algorithms.rules cimport Rule, State


cdef int read_rule(policy, Rule* rule) except -1:
    memset(rule, 0, sizeof(Rule))
    rule.algorithm, rule.is_global, rule.segments, rule.count, rule.period, rule.limit = policy._rule()
    counter.prepare(rule)
    return 0


@cython.final
@cython.trashcan(True)
cdef class PolicyVersion:
    """The time between two updates. A decision keeps its policy_version, and so all later ones, until it is dropped."""

    cdef uint64_t version
    cdef uint64_t since
    cdef tuple policies
    cdef PolicyVersion successor

    cdef int carry_receipts(self, State* receipts) except -1:
        """Restate a hit's receipts in the successor's numbers."""
        cdef Rule old, new
        cdef Py_ssize_t index
        for index in range(len(self.policies)):
            if self.successor.version != self.version + 1:  # another process's updates went unseen: no refund
                receipts[index] = State(0, 0)
            else:
                read_rule(self.policies[index], &old)
                read_rule(self.successor.policies[index], &new)
                receipts[index] = counter.converted(&old, &new, receipts[index], self.successor.since, False)
        return 0
