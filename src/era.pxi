cimport cython
from libc.stdint cimport uint64_t
from libc.string cimport memset

cimport counter
from rules cimport Rule, State


cdef int read_rule(policy, Rule* rule) except -1:
    memset(rule, 0, sizeof(Rule))
    rule.kind, rule.site_wide, rule.segments, rule.count, rule.period, rule.limit = policy._numbers()
    counter.prepare(rule)
    return 0


@cython.final
@cython.trashcan(True)
cdef class Era:
    """The time between two updates. A decision keeps its era, and so all later ones, until it is dropped."""

    cdef uint64_t version
    cdef uint64_t since
    cdef tuple policies
    cdef Era successor

    cdef int carry_marks(self, State* marks) except -1:
        """Restate a hit's marks in the successor's numbers."""
        cdef Rule old, new
        cdef Py_ssize_t index
        for index in range(len(self.policies)):
            if self.successor.version != self.version + 1:  # another process's updates went unseen: no refund
                marks[index] = State(0, 0)
            else:
                read_rule(self.policies[index], &old)
                read_rule(self.successor.policies[index], &new)
                marks[index] = counter.converted(&old, &new, marks[index], self.successor.since, False)
        return 0
