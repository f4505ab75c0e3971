cimport cython
from libc.stdint cimport uint64_t
from libc.string cimport memset

from algorithms cimport dispatch
from algorithms.rules cimport Rule, State


cdef int read_rule(numbers, Rule* rule) except -1:
    memset(rule, 0, sizeof(Rule))
    rule.algorithm, rule.is_global, rule.segments, rule.count, rule.period, rule.limit = numbers
    if not dispatch.prepare(rule):
        raise ValueError(f"the core has no algorithm {rule.algorithm}")
    return 0


@cython.final
@cython.trashcan(True)
cdef class PolicyVersion:
    """The policies from one update to the next. A decision keeps its version, and so all later ones, alive."""

    cdef uint64_t number
    cdef uint64_t since
    cdef tuple policies
    cdef PolicyVersion successor

    cdef int carry_receipts(self, State* receipts, rule_of) except -1:
        """Restate a hit's receipts in the successor's numbers."""
        cdef Rule old, new
        cdef Py_ssize_t index
        for index in range(len(self.policies)):
            if self.successor.number != self.number + 1:  # This process missed an update, so it cannot refund.
                receipts[index] = State(0, 0)
            else:
                read_rule(rule_of(self.policies[index]), &old)
                read_rule(rule_of(self.successor.policies[index]), &new)
                receipts[index] = dispatch.converted(&old, &new, receipts[index], self.successor.since, False)
        return 0
