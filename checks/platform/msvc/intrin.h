/* Stand-ins for MSVC's intrinsics, so that GCC can run the headers' MSVC branches. They show that the arithmetic
 * and the order of arguments are right, not that MSVC accepts the code. */
#pragma once
#include <stdint.h>

#define __int64 long long
#define __declspec(what) __attribute__((what))
#define align(bytes) aligned(bytes)

#define _ReadWriteBarrier() __asm__ __volatile__("" ::: "memory")
#define __dmb(kind) __sync_synchronize()
#define _mm_pause() ((void)0)
#define __yield() ((void)0)

#define _InterlockedExchangeAdd64(at, value) __sync_fetch_and_add(at, value)
#define _InterlockedCompareExchange64(at, value, seen) __sync_val_compare_and_swap(at, seen, value)

#define JOINED(high, low) ((unsigned __int128)(high) << 64 | (uint64_t)(low))
#define _InterlockedCompareExchange128(at, high, low, seen) \
    __sync_bool_compare_and_swap((volatile unsigned __int128 *)(at), JOINED((seen)[1], (seen)[0]), JOINED(high, low))

#define __umulh(a, b) ((uint64_t)((unsigned __int128)(a) * (b) >> 64))

static inline uint64_t _udiv128(uint64_t high, uint64_t low, uint64_t divisor, uint64_t *remainder) {
    *remainder = (uint64_t)(JOINED(high, low) % divisor);
    return (uint64_t)(JOINED(high, low) / divisor);
}
