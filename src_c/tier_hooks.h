/* Where the pool tells the lower tiers what happened. */
#ifndef SHMC_TIER_HOOKS_H
#define SHMC_TIER_HOOKS_H

#include "pool.h"

/* Called without the lock after each commit, if tier_area.enabled is set. */
void tier_committed(shmc_client *client, uint32_t number, uint64_t word);
/* Called under the lock: may this namespace, which has no client, give up its slot? */
bool tier_may_forget(const shmc_pool *pool, const namespace_slot *space);
/* Called under the lock when a slot has its new name and epoch, before any client can join. */
void tier_namespace_named(const shmc_pool *pool, namespace_slot *space);

#endif
