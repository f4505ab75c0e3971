"""Wide arithmetic and the core's constants. Every time is an unsigned count of nanoseconds."""

from libc.stdint cimport uint64_t


cdef extern from "platform/wide.h" nogil:
    void add_product "fl_add_product"(
        uint64_t* low, uint64_t* high, uint64_t factor_low, uint64_t factor_high, uint64_t word
    )
    uint64_t muldiv "fl_muldiv"(uint64_t a, uint64_t b, uint64_t addend, uint64_t divisor, uint64_t* remainder)


# Cython has no 64-bit constants of its own.
cdef extern from *:
    const uint64_t NEVER "UINT64_MAX"
    const uint64_t SECOND "UINT64_C(1000000000)"
    # Costs are clamped to this; every kind of debt saturates sooner.
    const uint64_t MAX_COST "(UINT64_C(1) << 62)"
    # Counters stop here. It is over twice the largest limit, so no refunds bring a saturated one under a limit.
    const uint64_t MAX_AMOUNT "((UINT64_C(1) << 41) - 1)"
    # A bucket owes at most this many tokens, and at most 250 years' refill: again over twice any limit.
    const uint64_t MAX_DEBT_TOKENS "UINT64_C(1000000000000000000)"
    const uint64_t MAX_DEBT_NS "UINT64_C(7884000000000000000)"


cdef inline uint64_t muldiv_down(uint64_t a, uint64_t b, uint64_t divisor) noexcept nogil:
    cdef uint64_t remainder
    return muldiv(a, b, 0, divisor, &remainder)


cdef inline uint64_t muldiv_up(uint64_t a, uint64_t b, uint64_t divisor) noexcept nogil:
    cdef uint64_t remainder
    return muldiv(a, b, divisor - 1, divisor, &remainder)


cdef inline uint64_t saturating_sub(uint64_t value, uint64_t bound) noexcept nogil:
    """`value - bound`, stopping at zero."""
    return value - bound if value > bound else 0


cdef inline uint64_t round_up(uint64_t value, uint64_t power_of_two) noexcept nogil:
    return (value + power_of_two - 1) & ~(power_of_two - 1)
