/* Multiply and divide through 128 bits. */
#ifndef FL_WIDE_H
#define FL_WIDE_H

#include <stdint.h>
#ifdef _MSC_VER
#include <intrin.h>
#endif

/* (high, low) += (factor_high, factor_low) * word, modulo 2**128. */
static inline void fl_add_product(uint64_t *low, uint64_t *high, uint64_t factor_low, uint64_t factor_high,
                                  uint64_t word) {
#ifdef _MSC_VER
    *low += factor_low * word;
    *high += __umulh(factor_low, word) + (*low < factor_low * word) + factor_high * word;
#else
    unsigned __int128 sum = ((unsigned __int128)*high << 64 | *low) + (unsigned __int128)factor_low * word;
    *low = (uint64_t)sum;
    *high = (uint64_t)(sum >> 64) + factor_high * word;
#endif
}

/* (a * b + addend) / divisor and its remainder. A quotient past 64 bits gives UINT64_MAX, remainder 0. */
static inline uint64_t fl_muldiv(uint64_t a, uint64_t b, uint64_t addend, uint64_t divisor, uint64_t *remainder) {
#ifdef _MSC_VER
    uint64_t low = a * b + addend, high = __umulh(a, b) + (low < addend);
#else
    unsigned __int128 sum = (unsigned __int128)a * b + addend;
    uint64_t low = (uint64_t)sum, high = (uint64_t)(sum >> 64);
#endif
    if (high >= divisor) {
        *remainder = 0;
        return UINT64_MAX;
    }
#if defined(_MSC_VER) && defined(_M_ARM64)
    for (int bit = 0; bit < 64; bit++) { /* long division; the quotient shifts into `low` */
        uint64_t carry = high >> 63;
        high = high << 1 | low >> 63;
        low <<= 1;
        if (carry || high >= divisor) {
            high -= divisor;
            low |= 1;
        }
    }
#elif defined(_MSC_VER)
    low = _udiv128(high, low, divisor, &high);
#elif defined(__x86_64__)
    __asm__("divq %2" : "+a"(low), "+d"(high) : "r"(divisor) : "cc");
#else
    low = (uint64_t)(sum / divisor);
    high = (uint64_t)sum - low * divisor;
#endif
    *remainder = high;
    return low;
}

#endif
