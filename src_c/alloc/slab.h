/* Slab classes, and making room for a chunk. Needs the writer lock. */
#ifndef SHMC_ALLOC_SLAB_H
#define SHMC_ALLOC_SLAB_H

#include "evict/clock.h"
#include "table/chunk.h"

/* The class for chunks of exactly this size; else a vacant one; else MIXED_SLAB. */
uint32_t slab_for(const shmc_pool *pool, uint32_t pages);
/* Evicts until the chunk fits its quota, a gap and an entry. SHMC_OK, with the chunk that the gap
 * follows in `after`; or SHMC_QUOTA or SHMC_FULL. Never evicts the chunk's parent. */
int slab_make_room(shmc_client *client, const new_chunk *chunk, victim_run *run, uint32_t *after);

#endif
