/* The loops that move bytes. */
#ifndef SHMC_COPY_KERNELS_H
#define SHMC_COPY_KERNELS_H

#include "copy/copy.h"

typedef void copy_loop(uint8_t *to, const uint8_t *from, size_t length);

/* The fastest loop on this CPU for a batch of `total` bytes, whose side that is not in the pool
 * begins at the address `outside`. */
copy_loop *copy_loop_for(uint64_t total, copy_direction direction, uint64_t outside);
/* Starts to load a range that a loop is about to copy. */
void copy_fetch_ahead(const uint8_t *from, size_t length);
/* Orders this thread's copies before its later stores, which streaming ones are not. */
void copy_fence(void);

#endif
