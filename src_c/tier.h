/* What the lower tiers need of the pool. The build hands this file to cffi. */
#ifndef SHMC_TIER_H
#define SHMC_TIER_H

#include "shmcache.h"

typedef struct {
    char name[16];
    uint64_t hits, misses, read_bytes, written_bytes, stored_bytes, backlog, skipped, errors;
} shmc_tier_figures;

/* Fills in up to `room` tiers, and returns how many. */
size_t shmc_tier_stats(const shmc_pool *pool, shmc_tier_figures *tiers, size_t room);

#endif
