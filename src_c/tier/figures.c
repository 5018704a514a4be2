/* The lower tiers' figures. */
#include <string.h>

#include "pool.h"

static const char *const NAMES[SHMC_TIERS] = {"disk", "remote"};

size_t shmc_tier_stats(const shmc_pool *pool, shmc_tier_figures *tiers, size_t capacity) {
    size_t found = 0;
    for (unsigned tier = 0; tier < SHMC_TIERS && found < capacity; tier++) {
        if (!(shmc_tier_enabled(pool) >> tier & 1))
            continue;
        /* The backlog is read first. Once it reads 0, the counts below include the last batch. */
        uint64_t backlog = shmc_tier_backlog(pool, tier);
        uint64_t older = shmc_tier_backfill_left(pool, tier);
        const _Atomic uint64_t *counts = pool->tier->tiers[tier].counts;
        tiers[found] = (shmc_tier_figures){
            .hits = LOAD(counts[SHMC_TIER_HITS]),
            .misses = LOAD(counts[SHMC_TIER_MISSES]),
            .read_bytes = LOAD(counts[SHMC_TIER_READ_BYTES]),
            .written_bytes = LOAD(counts[SHMC_TIER_WRITTEN_BYTES]),
            .stored_bytes = LOAD(counts[SHMC_TIER_STORED_BYTES]),
            .backlog = MIN(backlog, TIER_RING) + older,
            /* What the ring has overwritten counts as skipped before the daemon notices. */
            .skipped = LOAD(counts[SHMC_TIER_SKIPPED]) + backlog - MIN(backlog, TIER_RING),
            .errors = LOAD(counts[SHMC_TIER_ERRORS]),
        };
        strcpy(tiers[found++].name, NAMES[tier]);
    }
    return found;
}

void shmc_tier_add(shmc_pool *pool, unsigned tier, unsigned count, uint64_t amount) {
    ADD(pool->tier->tiers[tier].counts[count], amount);
}

void shmc_tier_set(shmc_pool *pool, unsigned tier, unsigned count, uint64_t value) {
    STORE(pool->tier->tiers[tier].counts[count], value);
}
