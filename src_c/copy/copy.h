/* Moving a batch of values into or out of their chunks. Knows nothing of the pool's layout. */
#ifndef SHMC_COPY_COPY_H
#define SHMC_COPY_COPY_H

#include "shmcache.h"

enum { COPY_BATCH = 64 };

typedef enum { INTO_POOL, OUT_OF_POOL } copy_direction;

/* How many leading values make the next batch: at least one, and no more than `limit` bytes. */
size_t copy_batch_size(const shmc_value *values, size_t count, uint64_t limit);
/* On return every byte is written, and ordered before the caller's next store. */
void copy_batch(uint8_t *const *chunks, const shmc_value *values, size_t count,
                copy_direction direction);

#endif
