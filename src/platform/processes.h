/* What the OS says of a process and of the present boot, and a mutex that is safe across fork. */
#ifndef FL_PROCESSES_H
#define FL_PROCESSES_H

#include <stdint.h>

typedef struct {
    int runs;       /* false only if the id has no process, or a zombie */
    uint64_t birth; /* differs for another process with the same id; 0 if it is not known */
    uint64_t image; /* differs after an exec; 0 if it is not known */
} fl_process;

#ifndef _WIN32
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#ifdef __APPLE__
#include <sys/sysctl.h>

static inline void fl_process_details(int pid, fl_process *process) {
    struct kinfo_proc info;
    size_t size = sizeof info;
    int name[] = {CTL_KERN, KERN_PROC, KERN_PROC_PID, pid};
    if (sysctl(name, 4, &info, &size, NULL, 0) != 0 || size != sizeof info) return;
    process->runs = info.kp_proc.p_stat != SZOMB;
    process->birth = (uint64_t)info.kp_proc.p_starttime.tv_sec * 1000000 + (uint64_t)info.kp_proc.p_starttime.tv_usec;
}

static inline int fl_boot_id(char *text, size_t size) {
    return sysctlbyname("kern.bootsessionuuid", text, &size, NULL, 0) == 0;
}

#else
static inline int fl_read_text(const char *path, char *text, size_t size) {
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0) return 0;
    ssize_t length = read(file, text, size - 1);
    close(file);
    text[length > 0 ? length : 0] = 0;
    return length > 0;
}

static inline void fl_process_details(int pid, fl_process *process) {
    char path[32], text[1024], state, *name_end;
    uint64_t threads, started, stack;
    struct stat namespace;
    snprintf(path, sizeof path, "/proc/%d/stat", pid);
    if (!fl_read_text(path, text, sizeof text) || !(name_end = strrchr(text, ')'))) return;
    /* Fields 3, 20, 22 and 28 in proc(5). The last reads as 0 for a process that has changed its uid. */
    const char *format = ") %c %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %" SCNu64 " %*s %" SCNu64
                         " %*s %*s %*s %*s %*s %" SCNu64;
    if (sscanf(name_end, format, &state, &threads, &started, &stack) != 4) return;
    process->runs = state != 'Z' || threads > 1;
    if (stat("/proc/self/ns/pid", &namespace) == 0) process->birth = (uint64_t)namespace.st_ino << 32 ^ started;
    process->image = stack;
}

static inline int fl_boot_id(char *text, size_t size) {
    return fl_read_text("/proc/sys/kernel/random/boot_id", text, size);
}
#endif

static inline int fl_process_id(void) { return getpid(); }

static inline fl_process fl_find_process(int pid) {
    fl_process process = {pid > 0 && (kill(pid, 0) == 0 || errno != ESRCH), 0, 0};
    if (process.runs) fl_process_details(pid, &process);
    return process;
}

static pthread_mutex_t fl_fork_mutex = PTHREAD_MUTEX_INITIALIZER;

static inline void fl_block_forks(void) { pthread_mutex_lock(&fl_fork_mutex); }
static inline void fl_unblock_forks(void) { pthread_mutex_unlock(&fl_fork_mutex); }

/* `in_child` starts with forks blocked, and must unblock them. */
static inline int fl_at_fork(void (*in_child)(void)) {
    return pthread_atfork(fl_block_forks, fl_unblock_forks, in_child);
}

#else
#define fl_boot_id(text, size) ((void)(text), 0)
#define fl_process_id() 0
#define fl_block_forks() ((void)0)
#define fl_unblock_forks() ((void)0)
#define fl_at_fork(in_child) ((void)(in_child), 0)

static inline fl_process fl_find_process(int pid) {
    fl_process process = {pid > 0, 0, 0};
    return process;
}
#endif
#endif
