/* A mapped file that several processes share, on Linux and macOS. On Windows everything fails. */
#ifndef FL_FILES_H
#define FL_FILES_H

#include <errno.h>
#include <stddef.h>
#include <stdint.h>

#ifndef _WIN32
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

/* The descriptor is never 0, 1 or 2: a daemon that has closed those would print into the table. */
static inline int fl_file_open(const char *path) {
    int file = open(path, O_RDWR | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
    if (file < 0 || file > STDERR_FILENO) return file;
    int higher = fcntl(file, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    close(file);
    return higher;
}

static inline void fl_file_close(int file) { close(file); }

/* The mapping may reach past the end of the file. */
static inline void *fl_file_map(int file, size_t bytes) {
    void *start = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (start == MAP_FAILED) return NULL;
    madvise(start, bytes, MADV_RANDOM); /* no reading ahead into holes */
    return start;
}

static inline uint64_t fl_file_size(int file) {
    struct stat status;
    return fstat(file, &status) == 0 ? (uint64_t)status.st_size : 0;
}

/* Takes disk space for a span that is not in use, so that running out is an error now and not a SIGBUS later, and makes
 * the file at least `length` long. The span may be zeroed. Returns 0 or an errno. */
static inline int fl_file_reserve(int file, uint64_t start, uint64_t end, uint64_t length) {
#ifdef __linux__
    int failed;
    do failed = fallocate(file, 0, (off_t)start, (off_t)(length - start));
    while (failed && errno == EINTR);
    if (!failed || errno != EOPNOTSUPP) return failed ? errno : 0;
#endif
    static char zeros[1 << 16];
    while (start < end) {
        ssize_t written = pwrite(file, zeros, end - start < sizeof zeros ? end - start : sizeof zeros, (off_t)start);
        if (written < 0 && errno != EINTR) return errno;
        if (written > 0) start += (uint64_t)written;
    }
    struct stat status;
    if (fstat(file, &status) != 0) return errno;
    return (uint64_t)status.st_size >= length || ftruncate(file, (off_t)length) == 0 ? 0 : errno;
}

static inline int fl_file_is_out_of_space(int error) { return error == ENOSPC || error == EDQUOT; }

static inline void fl_file_discard(void *start, size_t bytes) {
#ifdef MADV_REMOVE
    madvise(start, bytes, MADV_REMOVE);
#else
    (void)start, (void)bytes;
#endif
}

static inline int fl_file_lock_with(int file, int command, uint64_t start, uint64_t bytes) {
    struct flock lock = {.l_type = F_RDLCK, .l_whence = SEEK_SET, .l_start = (off_t)start, .l_len = (off_t)bytes};
    return fcntl(file, command, &lock) == 0;
}

/* Locks a range until this process ends, or closes any descriptor of the file. A child does not inherit the lock. */
static inline int fl_file_lock(int file, uint64_t start, uint64_t bytes) {
    return fl_file_lock_with(file, F_SETLK, start, bytes);
}

/* Locks a range for as long as the descriptor is open and, on most file systems, the returned page is mapped. */
static inline void *fl_file_pin_lock(int file, uint64_t start, uint64_t bytes) {
#ifdef __linux__
    if (fl_file_lock_with(file, F_OFD_SETLK, start, bytes)) return fl_file_map(file, 1);
#endif
    (void)file, (void)start, (void)bytes;
    return NULL;
}

/* 1 if the byte is locked, 0 if it is not, and -1 if that is not known. It overlooks a lock from fl_file_lock that is
 * this process's own. */
static inline int fl_file_is_locked(int file, uint64_t byte) {
    struct flock lock = {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = (off_t)byte, .l_len = 1};
    return fcntl(file, F_GETLK, &lock) == 0 ? lock.l_type != F_UNLCK : -1;
}

#else
/* The stubs mention their arguments, or a caller's variables would count as unused. */
#define fl_file_open(path) ((void)(path), errno = ENOSYS, -1)
#define fl_file_close(file) ((void)(file))
#define fl_file_map(file, bytes) ((void)(file), (void)(bytes), errno = ENOSYS, (void *)0)
#define fl_file_size(file) ((void)(file), (uint64_t)0)
#define fl_file_reserve(file, start, end, length) ((void)(file), (void)(start), (void)(end), (void)(length), ENOSYS)
#define fl_file_is_out_of_space(error) ((void)(error), 0)
#define fl_file_discard(start, bytes) ((void)(start), (void)(bytes))
#define fl_file_lock(file, start, bytes) ((void)(file), (void)(start), 0)
#define fl_file_pin_lock(file, start, bytes) ((void)(file), (void)(start), (void *)0)
#define fl_file_is_locked(file, byte) ((void)(file), (void)(byte), -1)
#endif
#endif
