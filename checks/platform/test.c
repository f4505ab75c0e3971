/* Tests src/platform/ without Python, so that it can be built for another system and run in an emulator. */
#define _GNU_SOURCE /* as Python.h does */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef AS_MSVC
#define _MSC_VER 1930 /* after the C library's headers, which must see the real compiler */
#endif
#include "atomics.h"
#include "wide.h"
#undef _MSC_VER
#include "files.h"
#include "processes.h"
#include "system.h"

#define CHECK(condition) ((condition) ? (void)0 : (printf("line %d: %s\n", __LINE__, #condition), exit(1)))

typedef unsigned __int128 Wide;

static void test_arithmetic(void) {
    static const uint64_t edges[] = {
        1, 2, 1000000000, UINT32_MAX, 1ULL << 32, INT64_MAX, 1ULL << 63, 0x9e3779b97f4a7c15, UINT64_MAX - 1, UINT64_MAX,
    };
    const size_t n = sizeof edges / sizeof *edges;
    for (size_t i = 0; i < n * n * n * n; i++) {
        uint64_t a = edges[i % n], b = edges[i / n % n], c = edges[i / n / n % n] - 1, d = edges[i / n / n / n];
        uint64_t remainder, quotient = fl_muldiv(a, b, c, d, &remainder);
        Wide sum = (Wide)a * b + c;
        if (sum / d >> 64)
            CHECK(quotient == UINT64_MAX && remainder == 0);
        else
            CHECK(quotient == sum / d && remainder == sum % d);

        uint64_t low = c, high = b;
        fl_add_product(&low, &high, a, b, d);
        CHECK(((Wide)high << 64 | low) == ((Wide)b << 64 | c) + ((Wide)b << 64 | a) * d);
    }
}

static FL_ALIGNED(16) uint64_t pair[2];

static void test_a_swap_compares_every_bit(void) {
    fl_store(&pair[0], 1);
    fl_store(&pair[1], 2);
    CHECK(!fl_swap128(pair, 1, 3, 0, 0) && !fl_swap128(pair, 3, 2, 0, 0) && !fl_swap128(pair, 2, 1, 0, 0));
    CHECK(fl_swap128(pair, 1, 2, UINT64_MAX, 4) && pair[0] == UINT64_MAX && pair[1] == 4);
    CHECK(!fl_swap(pair, UINT32_MAX, 0) && fl_swap(pair, UINT64_MAX, 5) && fl_add(pair, 1) == 6);
}

enum { THREADS = 4, ROUNDS = 200000 };
static uint64_t lock, locked, incremented;

static void *race(void *unused) {
    for (int round = 0; round < ROUNDS; round++) {
        uint64_t low, high;
        do {
            high = fl_load(&pair[1]);
            low = fl_load(&pair[0]);
        } while (!fl_swap128(pair, low, high, low + 1, high + 3));
        fl_add(&incremented, 1);
        while (!fl_swap(&lock, 0, 1)) {
            fl_relax();
            fl_yield();
        }
        locked++;
        fl_store(&lock, 0);
    }
    return unused;
}

static void test_threads_lose_no_update(void) {
    pthread_t threads[THREADS];
    pair[0] = pair[1] = 0;
    for (int i = 0; i < THREADS; i++) CHECK(pthread_create(&threads[i], NULL, race, NULL) == 0);
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    const uint64_t total = THREADS * ROUNDS;
    CHECK(pair[0] == total && pair[1] == 3 * total && incremented == total && locked == total);
}

static void test_the_clock_counts_nanoseconds(void) {
    uint64_t start = fl_uptime_ns();
    for (int i = 0; i < 100; i++) fl_nap(50000);
    uint64_t elapsed = fl_uptime_ns() - start;
    CHECK(elapsed >= 5000000 && elapsed < 5000000000);
}

static void test_discarded_pages_stay_usable(void) {
    size_t page = fl_page_size();
    char *start = fl_map(3 * page);
    CHECK(start && start[3 * page - 1] == 0);
    memset(start, 7, 3 * page);
    fl_discard(start + page, page);
    CHECK(start[page - 1] == 7 && start[2 * page] == 7 && (start[page] == 0 || start[page] == 7));
    start[page] = 1;
    fl_unmap(start, 3 * page);
}

#ifndef _WIN32
#include <sys/wait.h>

static void test_a_process_and_its_lock_end_together(void) {
    int file = fileno(tmpfile()), status;
    size_t page = fl_page_size();
    char boot[64], *table = fl_file_map(file, 4 * page);
    CHECK(table && fl_file_reserve(file, 0, 1, page) == 0 && fl_file_size(file) == page && fl_count_forks() == 0);
    CHECK(fl_boot_id(boot, sizeof boot) && strlen(boot) >= 36);
    pid_t child = fork();
    if (child == 0) _exit(!(fl_forks == 1 && fl_file_lock(file, 1ULL << 61, 2) && raise(SIGSTOP) == 0));
    CHECK(waitpid(child, &status, WUNTRACED) == child && WIFSTOPPED(status));
    fl_process stopped = fl_find_process(child);
    int locked_while_stopped = fl_file_is_locked(file, (1ULL << 61) + 1);
    CHECK(kill(child, SIGKILL) == 0 && waitpid(child, &status, 0) == child);
    CHECK(stopped.runs && stopped.birth && locked_while_stopped == 1);
    CHECK(!fl_find_process(child).runs && fl_file_is_locked(file, 1ULL << 61) == 0 && fl_forks == 0);
    CHECK(!fl_file_pin_lock(file, 7, 1) || fl_file_is_locked(file, 7) == 1);
}
#endif

int main(void) {
    test_arithmetic();
    test_a_swap_compares_every_bit();
    test_threads_lose_no_update();
    test_the_clock_counts_nanoseconds();
    test_discarded_pages_stay_usable();
#ifndef _WIN32
    test_a_process_and_its_lock_end_together();
#else
    CHECK(fl_count_forks() == 0 && fl_forks == 0 && !fl_file_map(0, 1) && errno == ENOSYS);
#endif
    puts("passed");
    return 0;
}
