/* The pool's side of the lower tiers. */
#include "tier.h"

#include "tier_hooks.h"

size_t shmc_tier_stats(const shmc_pool *pool, shmc_tier_figures *tiers, size_t room) {
    (void)pool, (void)tiers, (void)room;
    return 0;
}

void tier_committed(shmc_client *client, uint32_t number, uint64_t word) {
    (void)client, (void)number, (void)word;
}

bool tier_may_forget(const shmc_pool *pool, const namespace_slot *space) {
    (void)pool, (void)space;
    return true;
}

void tier_namespace_named(const shmc_pool *pool, namespace_slot *space) { (void)pool, (void)space; }
