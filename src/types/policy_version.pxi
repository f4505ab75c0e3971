cimport cython
from libc.stdint cimport uint64_t
from libc.string cimport memset

from algorithms cimport dispatch
from algorithms.rules cimport Receipt, Rule
from base.arithmetic cimport NEVER
from table.file_format cimport MAX_NEW_PERIODS


cdef int read_rule(given, tuple names, Rule* rule) except -1:
    memset(rule, 0, sizeof(Rule))
    rule.algorithm, rule.is_global, rule.segments, rule.count, rule.period, rule.limit, per, rule.is_calendar = given
    if not dispatch.is_known(rule.algorithm):
        raise ValueError(f"the core has no algorithm {rule.algorithm}")
    rule.key = len(names) if rule.is_global else names.index(per)
    rule.record_period, rule.cut = rule.period, NEVER
    if per is not None:
        from zlib import crc32

        rule.scope = crc32(per.encode()) or 1
    dispatch.prepare(rule)
    return 0


cdef bint may_have_moved_hits(const Rule* old, const Rule* new) noexcept:
    """Updates do not convert a caller's own bucket, and move a window's or a log's hits only to fit another period."""
    if dispatch.is_bucket(old.algorithm):
        return not old.is_own
    if old.period != old.record_period or old.is_calendar != new.is_calendar:
        return True
    return old.new_periods != new.new_periods or new.new_periods == MAX_NEW_PERIODS


@cython.final
@cython.trashcan(True)
cdef class PolicyVersion:
    """A limiter's policies from one update to the next. A decision keeps its version, and so all later ones, alive."""

    cdef uint64_t number
    cdef tuple policies
    cdef bytes rules
    cdef PolicyVersion successor

    cdef inline const Rule* rule(self, Py_ssize_t policy) noexcept:
        return <const Rule*><const char*>self.rules + policy

    cdef void carry_receipts(self, Receipt* receipts) noexcept:
        """Restate a hit's receipts in the successor's numbers."""
        cdef Py_ssize_t policy
        cdef const Rule* old
        cdef const Rule* new
        for policy in range(len(self.policies)):
            old, new = self.rule(policy), self.successor.rule(policy)
            if new.serial != old.serial or (new.updates - old.updates > 1 and may_have_moved_hits(old, new)):
                # The policy changed again before this process read it, so this hit cannot be converted or refunded.
                memset(&receipts[policy], 0, sizeof(Receipt))
            elif new.updates != old.updates:
                dispatch.convert_receipt(old, new, &receipts[policy])
