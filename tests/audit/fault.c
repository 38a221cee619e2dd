/* Preloaded into a writer: at its Nth durable system call it dies, or the disk becomes full. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <signal.h>
#include <sys/stat.h>
#include <unistd.h>

static long calls_left = -1;
static int kills;

void arm(long calls, int kill) { calls_left = calls, kills = kill; }

static int disk_is_full(void) {
    if (calls_left > 0) return calls_left--, 0;
    if (calls_left == 0 && kills) raise(SIGKILL);
    return calls_left == 0;
}

#define FAULTY(type, name, parameters, arguments)                    \
    type name parameters {                                           \
        if (disk_is_full()) return errno = ENOSPC, -1;               \
        return ((type(*) parameters)dlsym(RTLD_NEXT, #name))arguments; \
    }

FAULTY(ssize_t, pwrite64, (int f, const void *b, size_t n, off64_t at), (f, b, n, at))
FAULTY(int, link, (const char *from, const char *to), (from, to))
FAULTY(int, rename, (const char *from, const char *to), (from, to))
FAULTY(int, unlink, (const char *path), (path))

/* A sync may fail too. One that does not is skipped, since only a power cut could tell. */
int fsync(int f) { return disk_is_full() ? (errno = ENOSPC, -1) : 0; }
int fdatasync(int f) { return fsync(f); }

/* Only a file's, since a writer reports through a pipe. */
ssize_t write(int f, const void *b, size_t n) {
    struct stat file;
    if (!fstat(f, &file) && S_ISREG(file.st_mode) && disk_is_full()) return errno = ENOSPC, -1;
    return ((ssize_t(*)(int, const void *, size_t))dlsym(RTLD_NEXT, "write"))(f, b, n);
}
