/* Mapping the file and giving it pages. The build hands this file to cffi. */
#ifndef SHMC_MEMORY_H
#define SHMC_MEMORY_H

#include <stddef.h>
#include <stdint.h>

/* Maps the file on a huge-page boundary, left out of core dumps. NULL and errno on failure. */
void *shmc_map(int fd, size_t size);
void shmc_unmap(void *base, size_t size);

/* Allocates a range, whose ends are multiples of 2 MiB, so that no later write can fail.
 * Returns how many of its bytes are in huge pages, or -1 and errno. */
int64_t shmc_populate(int fd, void *base, uint64_t offset, uint64_t length, int want_huge);

#endif
