/* Mapping the file and giving it pages. The build hands this file to cffi. */
#ifndef SHMC_MEMORY_H
#define SHMC_MEMORY_H

#include <stddef.h>
#include <stdint.h>

/* The size of a transparent huge page: 2 MiB with 4 KiB pages, but 512 MiB with 64 KiB pages. */
size_t shmc_huge_page_size(void);
/* Maps the file on a huge-page boundary, left out of core dumps. NULL and errno on failure. */
void *shmc_map(int fd, size_t size);
void shmc_unmap(void *base, size_t size);

/* Asks for huge pages in a whole mapping, or for none. A tmpfs may be mounted to heed this. */
void shmc_advise_huge(void *base, size_t size, int want_huge);
/* Interleaves what the calling thread allocates across NUMA nodes. 0, or -1 and errno. */
int shmc_interleave(const uint32_t *nodes, size_t count);

/* Allocates a range, whose ends are multiples of 2 MiB, so that no later write can fail.
 * `huge_page` is shmc_huge_page_size(), or 0 to ask for no huge pages.
 * Returns how many of its bytes are in huge pages, or -1 and errno. */
int64_t shmc_populate(int fd, void *base, uint64_t offset, uint64_t length, uint64_t huge_page);

#endif
