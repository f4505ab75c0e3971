/* The operating system: its clock, its pages, sleeping and fork. */
#ifndef FL_SYSTEM_H
#define FL_SYSTEM_H

#include <stddef.h>
#include <stdint.h>

#include "wide.h"

/* How many forks lie between the first process and this one. */
static uint64_t fl_forks;

#if defined(__linux__) && defined(__x86_64__)
static inline uint64_t fl_ticks(void) { return __builtin_ia32_rdtsc(); }

/* Not before any earlier load has finished. */
static inline uint64_t fl_ticks_fenced(void) {
    __asm__ __volatile__("lfence" ::: "memory");
    return fl_ticks();
}
#else
/* A counter that stands still never calibrates, which leaves the OS clock in charge. */
static inline uint64_t fl_ticks(void) { return 0; }
static inline uint64_t fl_ticks_fenced(void) { return 0; }
#endif

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <windows.h>

static inline uint64_t fl_uptime_ns(void) {
    LARGE_INTEGER count, frequency;
    uint64_t remainder;
    QueryPerformanceCounter(&count);
    QueryPerformanceFrequency(&frequency);
    return fl_muldiv((uint64_t)count.QuadPart, 1000000000, 0, (uint64_t)frequency.QuadPart, &remainder);
}

static inline void fl_yield(void) { SwitchToThread(); }
static inline void fl_nap(uint64_t ns) { Sleep((DWORD)(ns / 1000000 + 1)); }
static inline int fl_count_forks(void) { return 0; }
static inline size_t fl_page_size(void) { return 4096; }

static inline void *fl_map(size_t bytes) { return VirtualAlloc(NULL, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE); }

static inline void fl_unmap(void *start, size_t bytes) {
    (void)bytes;
    VirtualFree(start, 0, MEM_RELEASE);
}

static inline void fl_discard(void *start, size_t bytes) {
    VirtualAlloc(start, bytes, MEM_RESET, PAGE_READWRITE);
    VirtualUnlock(start, bytes); /* on unlocked pages, this takes them out of the working set */
}

#else
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

/* Never steps, and counts time asleep. */
static inline uint64_t fl_uptime_ns(void) {
    struct timespec now;
#ifdef __APPLE__
    clock_gettime(CLOCK_MONOTONIC_RAW, &now);
#else
    clock_gettime(CLOCK_BOOTTIME, &now);
#endif
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

static inline void fl_yield(void) { sched_yield(); }

static inline void fl_nap(uint64_t ns) {
    struct timespec nap = {0, (long)ns};
    nanosleep(&nap, NULL);
}

static void fl_forked(void) { fl_forks++; }
static inline int fl_count_forks(void) { return pthread_atfork(NULL, NULL, fl_forked); }
static inline size_t fl_page_size(void) { return (size_t)sysconf(_SC_PAGESIZE); }

static inline void *fl_map(size_t bytes) {
    void *start = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) return NULL;
#ifdef MADV_NOHUGEPAGE
    madvise(start, bytes, MADV_NOHUGEPAGE); /* faulting a huge page in can stall a call for milliseconds */
#endif
    return start;
}

static inline void fl_unmap(void *start, size_t bytes) { munmap(start, bytes); }

/* Gives the pages back. They stay mapped, and hold either zeros or what they held before. */
static inline void fl_discard(void *start, size_t bytes) {
#ifdef __APPLE__
    madvise(start, bytes, MADV_FREE);
#else
    madvise(start, bytes, MADV_DONTNEED);
#endif
}

#endif
#endif
