/* Mapping the file and giving it pages. */
#include "memory.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/mempolicy.h>
#include <stdbool.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif
#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif

#define HUGE_PAGE ((size_t)2 << 20)

enum { MAX_NODES = 1024, COLLAPSE_TRIES = 4 };

void *shmc_map(int fd, size_t size) {
    struct stat file;
    if (fstat(fd, &file) != 0)
        return NULL;
    /* Only an aligned mapping can use huge pages, so reserve more and trim it. */
    size_t alignment = (size_t)file.st_blksize > HUGE_PAGE ? (size_t)file.st_blksize : HUGE_PAGE;
    uint8_t *reserved = mmap(NULL, size + alignment, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (reserved == MAP_FAILED)
        return NULL;
    size_t lead = -(uintptr_t)reserved % alignment;
    uint8_t *base =
        mmap(reserved + lead, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0);
    if (base == MAP_FAILED) {
        int cause = errno;
        munmap(reserved, size + alignment);
        errno = cause;
        return NULL;
    }
    if (lead)
        munmap(reserved, lead);
    munmap(base + size, alignment - lead);
    madvise(base, size, MADV_DONTDUMP);
    return base;
}

void shmc_unmap(void *base, size_t size) { munmap(base, size); }

void shmc_advise_huge(void *base, size_t size, int want_huge) {
    madvise(base, size, want_huge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
}

int shmc_interleave(const uint32_t *nodes, size_t count) {
    uint64_t mask[MAX_NODES / 64] = {0};
    for (size_t i = 0; i < count; i++)
        if (nodes[i] < MAX_NODES)
            mask[nodes[i] / 64] |= UINT64_C(1) << nodes[i] % 64;
    return (int)syscall(SYS_set_mempolicy, MPOL_INTERLEAVE, mask, MAX_NODES + 1UL);
}

/* The kernel collapses a range only if one of its pages is present, and onto that page's NUMA
 * node. Interleaving goes by page number, so the first page of each range would put them all on
 * one node. Hence a page chosen by hash. */
static bool collapse(uint8_t *range, uint64_t number) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    size_t seed = (number * UINT64_C(0x9e3779b97f4a7c15) >> 43) / page * page;
    if (madvise(range + seed, 1, MADV_POPULATE_WRITE) != 0)
        return false;
    for (int tries = 0; tries < COLLAPSE_TRIES; tries++) {
        if (madvise(range, HUGE_PAGE, MADV_COLLAPSE) == 0)
            return true;
        if (errno != EAGAIN)
            break;
    }
    return false;
}

int64_t shmc_populate(int fd, void *base, uint64_t offset, uint64_t length, int want_huge) {
    int64_t huge = 0;
    for (uint64_t at = offset; at < offset + length; at += HUGE_PAGE) {
        uint8_t *page = (uint8_t *)base + at;
        if (want_huge && collapse(page, at / HUGE_PAGE)) {
            huge += (int64_t)HUGE_PAGE;
            continue;
        }
        while (fallocate(fd, 0, (off_t)at, HUGE_PAGE) != 0)
            if (errno != EINTR)
                return -1;
        /* Zeroes the pages now, so that the first store into each does not have to. */
        madvise(page, HUGE_PAGE, MADV_POPULATE_WRITE);
    }
    return huge;
}
