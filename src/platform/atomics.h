/* Atomics on 64 and 128 bits. Loads acquire, stores release, and the rest are full barriers.
 * fl_order keeps even plain loads ahead of what follows. */
#ifndef FL_ATOMICS_H
#define FL_ATOMICS_H

#include <stdint.h>

#ifdef _MSC_VER
#include <intrin.h>

#define FL_ALIGNED(bytes) __declspec(align(bytes))
#define fl_unlikely(condition) (condition)

#ifdef _M_ARM64
#define fl_order() __dmb(_ARM64_BARRIER_ISH)
#define fl_relax() __yield()
#define fl_prefetch(address) __prefetch(address)
#else
#define fl_order() _ReadWriteBarrier()
#define fl_relax() _mm_pause()
#define fl_prefetch(address) _mm_prefetch((const char *)(address), _MM_HINT_T0)
#endif

static inline uint64_t fl_load(const uint64_t *at) {
    uint64_t value = *(const volatile uint64_t *)at;
    fl_order();
    return value;
}

static inline void fl_store(uint64_t *at, uint64_t value) {
    fl_order();
    *(volatile uint64_t *)at = value;
}

/* Windows has no fork and no shared table, so no one can find half of this done. */
static inline void fl_store128(void *at, uint64_t low, uint64_t high) {
    fl_store((uint64_t *)at, low);
    fl_store((uint64_t *)at + 1, high);
}

static inline uint64_t fl_add(uint64_t *at, uint64_t amount) {
    return (uint64_t)_InterlockedExchangeAdd64((volatile __int64 *)at, (__int64)amount) + amount;
}

static inline int fl_swap(uint64_t *at, uint64_t seen, uint64_t value) {
    return _InterlockedCompareExchange64((volatile __int64 *)at, (__int64)value, (__int64)seen) == (__int64)seen;
}

static inline int fl_swap128(void *at, uint64_t seen_low, uint64_t seen_high, uint64_t low, uint64_t high) {
    __int64 seen[2] = {(__int64)seen_low, (__int64)seen_high};
    return _InterlockedCompareExchange128((volatile __int64 *)at, (__int64)high, (__int64)low, seen);
}

#else

#define FL_ALIGNED(bytes) __attribute__((aligned(bytes)))
#if defined(__clang__) ? __clang_major__ >= 13 : __GNUC__ >= 9
#define fl_unlikely(condition) __builtin_expect_with_probability(!!(condition), 1, 0.0)
#else
#define fl_unlikely(condition) __builtin_expect(!!(condition), 0)
#endif
#define fl_prefetch(address) __builtin_prefetch(address, 1)

#if defined(__x86_64__)
#define fl_order() __asm__ __volatile__("" ::: "memory")
#define fl_relax() __builtin_ia32_pause()
#elif defined(__aarch64__) && !defined(__AARCH64EB__)
#define fl_order() __atomic_thread_fence(__ATOMIC_ACQUIRE)
#define fl_relax() __asm__ __volatile__("yield")
#else
#error "fastlimit needs a 128-bit compare-and-swap: build it for x86-64 or ARM64"
#endif

static inline uint64_t fl_load(const uint64_t *at) { return __atomic_load_n(at, __ATOMIC_ACQUIRE); }

static inline void fl_store(uint64_t *at, uint64_t value) { __atomic_store_n(at, value, __ATOMIC_RELEASE); }

/* One instruction, in program order. */
static inline void fl_store128(void *at, uint64_t low, uint64_t high) {
#ifdef __x86_64__
    typedef uint64_t fl_vector __attribute__((vector_size(16)));
    __asm__ __volatile__("movdqa %1, %0" : "=m"(*(fl_vector *)at) : "x"((fl_vector){low, high}) : "memory");
#else
    __asm__ __volatile__("stp %x1, %x2, %0" : "=Q"(*(unsigned __int128 *)at) : "r"(low), "r"(high) : "memory");
#endif
}

static inline uint64_t fl_add(uint64_t *at, uint64_t amount) { return __sync_add_and_fetch(at, amount); }

static inline int fl_swap(uint64_t *at, uint64_t seen, uint64_t value) {
    return __sync_bool_compare_and_swap(at, seen, value);
}

static inline int fl_swap128(void *at, uint64_t seen_low, uint64_t seen_high, uint64_t low, uint64_t high) {
#ifdef __x86_64__
    /* The builtin needs -mcx16, which a build for several architectures at once cannot pass. */
    unsigned char swapped;
    __asm__ __volatile__("lock cmpxchg16b %1"
                         : "=@ccz"(swapped), "+m"(*(unsigned __int128 *)at), "+a"(seen_low), "+d"(seen_high)
                         : "b"(low), "c"(high)
                         : "memory");
    return swapped;
#else
    return __sync_bool_compare_and_swap((unsigned __int128 *)at, (unsigned __int128)seen_high << 64 | seen_low,
                                        (unsigned __int128)high << 64 | low);
#endif
}

#endif
#endif
