/* A mapped file that several processes share. Linux only: elsewhere everything fails. */
#ifndef FL_FILES_H
#define FL_FILES_H

#include <errno.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __linux__
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

/* The mapping may reach past the end of the file. */
static inline void *fl_file_map(int file, size_t bytes) {
    void *start = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (start == MAP_FAILED) return NULL;
    madvise(start, bytes, MADV_RANDOM); /* no reading ahead into holes */
    return start;
}

static inline void fl_file_close(int file) { close(file); }

static inline uint64_t fl_file_size(int file) {
    struct stat status;
    return fstat(file, &status) == 0 ? (uint64_t)status.st_size : 0;
}

/* Takes the disk space now, so that running out is this failure and not a later SIGBUS. */
static inline int fl_file_reserve(int file, uint64_t offset, uint64_t bytes) {
    while (fallocate(file, 0, (off_t)offset, (off_t)bytes) != 0)
        if (errno != EINTR) return 0;
    return 1;
}

static inline void fl_file_discard(void *start, size_t bytes) { madvise(start, bytes, MADV_REMOVE); }

static inline struct flock fl_byte_lock(uint64_t byte) {
    struct flock lock = {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = (off_t)byte, .l_len = 1};
    return lock;
}

/* Picks a random owner number and locks that byte of the file for as long as the returned page stays mapped.
 *
 * The lock belongs to a new open file description that only this mapping keeps alive, and children do not inherit
 * the mapping. So the kernel drops the lock exactly when this process exits or execs, in any PID namespace. */
static inline void *fl_file_enrol(int file, uint64_t *owner) {
    char path[32];
    void *page = MAP_FAILED;
    if (syscall(SYS_getrandom, owner, sizeof *owner, 0) != sizeof *owner) return NULL;
    *owner = *owner >> 2 | 1;
    struct flock lock = fl_byte_lock(*owner);
    snprintf(path, sizeof path, "/proc/self/fd/%d", file);
    int own = open(path, O_RDWR | O_CLOEXEC);
    if (own < 0) return NULL;
    if (fcntl(own, F_OFD_SETLK, &lock) == 0) page = mmap(NULL, 1, PROT_NONE, MAP_SHARED, own, 0);
    if (page != MAP_FAILED) madvise(page, 1, MADV_DONTFORK);
    close(own);
    return page == MAP_FAILED ? NULL : page;
}

static inline int fl_file_owner_is_gone(int file, uint64_t owner) {
    struct flock lock = fl_byte_lock(owner);
    return owner >> 62 || (fcntl(file, F_OFD_GETLK, &lock) == 0 && lock.l_type == F_UNLCK);
}

#else
/* The stubs mention their arguments, or a caller's variables would count as unused. */
#define fl_file_map(file, bytes) ((void)(file), (void)(bytes), errno = ENOSYS, (void *)0)
#define fl_file_close(file) ((void)(file))
#define fl_file_size(file) ((void)(file), (uint64_t)0)
#define fl_file_reserve(file, offset, bytes) ((void)(file), (void)(offset), (void)(bytes), errno = ENOSYS, 0)
#define fl_file_discard(start, bytes) ((void)(start), (void)(bytes))
#define fl_file_enrol(file, owner) ((void)(file), *(owner) = 0, errno = ENOSYS, (void *)0)
#define fl_file_owner_is_gone(file, owner) ((void)(file), (void)(owner), 0)
#endif
#endif
