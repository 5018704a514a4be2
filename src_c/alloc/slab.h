/* Slab classes, and making room for a chunk. Needs the writer lock. */
#ifndef SHMC_ALLOC_SLAB_H
#define SHMC_ALLOC_SLAB_H

#include "evict/clock.h"
#include "table/chunk.h"

/* Returns the class for chunks of exactly this size, or an unused one, or else MIXED_SLAB. */
uint32_t slab_for(const shmc_pool *pool, uint32_t pages);
/* Evicts until the chunk fits its quotas, a gap and an entry, but never evicts its parent. With
 * SHMC_OK, `after` is the chunk that the gap follows. The other results are SHMC_QUOTA, SHMC_FULL
 * and SHMC_DECLINED. It sets the chunk's `room`. */
int slab_make_room(shmc_client *client, new_chunk *chunk, victim_run *run, uint32_t *after);

#endif
