/* Where the pool tells the lower tiers what happened. */
#ifndef SHMC_TIER_HOOKS_H
#define SHMC_TIER_HOOKS_H

#include "pool.h"

/* Called without the lock after each commit, if tier_area.enabled is set. */
void tier_committed(shmc_client *client, uint32_t number, uint64_t word);

#endif
