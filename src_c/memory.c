/* Mapping the file and giving it pages. */
#include "memory.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/mempolicy.h>
#include <stdbool.h>
#include <stdio.h>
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

/* A signal undoes a whole call of fallocate on a tmpfs, so each call asks for only this much. */
#define PIECE (UINT64_C(2) << 20)

enum { MAX_NODES = 1024, COLLAPSE_TRIES = 4 };

size_t shmc_huge_page_size(void) {
    size_t size = 0;
    FILE *file = fopen("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size", "re");
    if (file) {
        if (fscanf(file, "%zu", &size) != 1)
            size = 0;
        fclose(file);
    }
    /* Without sysfs, assume the usual: as much as one page of 8-byte page table entries maps. */
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    return size >= PIECE ? size : page / 8 * page;
}

void *shmc_map(int fd, size_t size) {
    struct stat file;
    if (fstat(fd, &file) != 0)
        return NULL;
    /* Only an aligned mapping can use huge pages, so reserve more and trim it. */
    size_t huge_page = shmc_huge_page_size();
    size_t alignment = (size_t)file.st_blksize > huge_page ? (size_t)file.st_blksize : huge_page;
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

/* Write-faults the pages of a range through the mapping, and changes no byte. Unlike a plain store,
 * it fails without SIGBUS if there is no memory. */
static bool fault_in(int fd, uint8_t *base, uint64_t offset, uint64_t length) {
    if (madvise(base + offset, length, MADV_POPULATE_WRITE) == 0)
        return true;
    if (errno != EINVAL)
        return false;
    /* Linux before 5.14 lacks that advice. There, one byte of each page is read onto itself. */
    uint64_t page = (uint64_t)sysconf(_SC_PAGESIZE);
    for (uint64_t at = offset; at < offset + length; at += page)
        if (pread(fd, base + at, 1, (off_t)at) != 1)
            return false;
    return true;
}

/* Tries to make one huge page. The kernel collapses a range only if one of its pages is present,
 * and onto that page's NUMA node. Interleaving goes by page number, so faulting the first page of
 * each range would put them all on one node. The page is therefore chosen by a hash. A tmpfs that
 * is mounted for huge pages gives one at that fault already, even where there is no collapse. */
static bool collapse(int fd, uint8_t *base, uint64_t offset, uint64_t huge_page) {
    uint64_t page = (uint64_t)sysconf(_SC_PAGESIZE);
    uint64_t hash = offset / huge_page * UINT64_C(0x9e3779b97f4a7c15) >> 32;
    if (!fault_in(fd, base, offset + (hash * (huge_page / page) >> 32) * page, page))
        return false;
    for (int tries = 0; tries < COLLAPSE_TRIES; tries++) {
        if (madvise(base + offset, huge_page, MADV_COLLAPSE) == 0)
            return true;
        if (errno != EAGAIN)
            break;
    }
    return false;
}

int64_t shmc_populate(int fd, void *base, uint64_t offset, uint64_t length, uint64_t huge_page) {
    uint64_t huge_bytes = 0, end = offset + length;
    for (uint64_t at = offset; at < end;) {
        /* MADV_COLLAPSE succeeds without doing anything if its range holds no whole huge page. */
        if (huge_page && at % huge_page == 0 && end - at >= huge_page &&
            collapse(fd, base, at, huge_page)) {
            huge_bytes += huge_page;
            at += huge_page;
            continue;
        }
        while (fallocate(fd, 0, (off_t)at, PIECE) != 0)
            if (errno != EINTR)
                return -1;
        /* This zeroes the pages now, so that the first store into each does not have to. */
        fault_in(fd, base, at, PIECE);
        at += PIECE;
    }
    return (int64_t)huge_bytes;
}
