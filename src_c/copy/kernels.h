/* The loops that move bytes. */
#ifndef SHMC_COPY_KERNELS_H
#define SHMC_COPY_KERNELS_H

#include "copy/copy.h"

enum { COPY_LINE = 64, COPY_LANES = 4 };

typedef struct {
    uint8_t *to;
    const uint8_t *from;
    size_t length;
} copy_range;

/* Copies the first `length` bytes of each of up to COPY_LANES ranges, side by side. The length and
 * every destination address are multiples of COPY_LINE. */
typedef void copy_loop(const copy_range *ranges, size_t count, size_t length);

/* Returns the fastest loop on this CPU for a batch of `total` bytes. `outside` is the first address
 * on the side of the copy that is not in the pool. */
copy_loop *copy_loop_for(uint64_t total, copy_direction direction, uint64_t outside);
/* Orders this thread's copies before its later stores. Non-temporal stores need this fence. */
void copy_fence(void);

#endif
