/* See tier/warming.c. */
#ifndef SHMC_TIER_WARMING_H
#define SHMC_TIER_WARMING_H

#include "table/chunk.h"

/* SHMC_OK if the chunk fits with no eviction, or else the refusal. Needs the writer lock. */
int warming_check_room(const shmc_client *client, const new_chunk *chunk);
/* Fills in what the disk has of the namespace that `stats` names. */
void warming_read_on_disk(const shmc_pool *pool, const namespace_slot *slot,
                          shmc_namespace_stats *stats);

#endif
