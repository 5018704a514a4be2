/* Preloaded into a process, this makes the kernel look like another one. $OTHER_KERNEL names its
 * traits:
 *
 *   old       madvise knows neither MADV_POPULATE_WRITE nor MADV_COLLAPSE, as before Linux 5.14
 *   hollow    MADV_COLLAPSE succeeds and does nothing
 *   boot      the boot id differs, as in a gVisor sandbox and in an LXC container
 *   guest     the pool's file system belongs to another kernel, as in a gVisor sandbox
 *   blind     the file locks of other processes cannot be seen, as in a gVisor sandbox
 *   lockless  with `blind`, nor can its own, as on a file system that ignores locks */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/vfs.h>
#include <unistd.h>

enum { POPULATE_WRITE = 23, COLLAPSE = 25 };

static bool is(const char *trait) { return strstr(getenv("OTHER_KERNEL"), trait); }

int madvise(void *address, size_t length, int advice) {
    if (is("old") && (advice == POPULATE_WRITE || advice == COLLAPSE)) {
        errno = EINVAL;
        return -1;
    }
    return is("hollow") && advice == COLLAPSE ? 0
                                              : (int)syscall(SYS_madvise, address, length, advice);
}

FILE *fopen(const char *path, const char *mode) {
    static char boot_id[] = "00000000-1111-2222-3333-444444444444\n";
    if (is("boot") && strcmp(path, "/proc/sys/kernel/random/boot_id") == 0)
        return fmemopen(boot_id, strlen(boot_id), "r");
    FILE *(*real)(const char *, const char *) = dlsym(RTLD_NEXT, "fopen");
    return real(path, mode);
}

int fstatfs(int fd, struct statfs *system) {
    int result = (int)syscall(SYS_fstatfs, fd, system);
    if (is("guest"))
        system->f_type = V9FS_MAGIC;
    return result;
}

int fcntl(int fd, int command, ...) {
    static off_t own_lock = -1;
    va_list arguments;
    va_start(arguments, command);
    struct flock *lock = va_arg(arguments, struct flock *);
    va_end(arguments);
    if (command == F_OFD_SETLK)
        own_lock = lock->l_start;
    if (command == F_OFD_GETLK && is("blind") && (lock->l_start != own_lock || is("lockless"))) {
        lock->l_type = F_UNLCK;
        return 0;
    }
    return (int)syscall(SYS_fcntl, fd, command, lock);
}
