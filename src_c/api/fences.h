/* Fences, which keep a store that began before a tenant's purge from ending after it.
 *
 * Each purge takes the next serial number, and an epoch includes the number of its time. A tenant
 * has two of the pool's fences, and its purge raises both, as in a Bloom filter. So the table has
 * no limit on tenants, and what it costs is that a store may, rarely, be stopped for others'
 * purges.
 *
 * As in Dekker's algorithm, a commit tags its entry and then reads the fences, while a purge raises
 * them and then reads every tag. At least one of the two sees the other. */
#ifndef SHMC_API_FENCES_H
#define SHMC_API_FENCES_H

#include "pool.h"

/* A namespace's epoch, as shmc_epoch gives it. */
static inline int64_t epoch_now(const shmc_client *client) {
    uint64_t purges = atomic_load(&client->pool->header->tenancy.purges) & INT32_MAX;
    return (int64_t)(purges << 32 | atomic_load(&client->ns->epoch));
}

/* This does not depend on the pool's seed, so a resize can copy the fences. */
static inline _Atomic uint32_t *fence_of(const shmc_pool *pool, uint64_t tenant, int which) {
    uint64_t bits = mix(tenant, UINT64_C(0x9e3779b97f4a7c15));
    return &pool->fences->serials[scale((uint32_t)(bits >> 32 * which), FENCES)];
}

/* Has the tenant been purged since this epoch? */
static inline bool fence_stops(const shmc_pool *pool, uint64_t tenant, int64_t epoch) {
    uint32_t seen = (uint32_t)(epoch >> 32);
    return tenant && atomic_load(fence_of(pool, tenant, 0)) > seen &&
           atomic_load(fence_of(pool, tenant, 1)) > seen;
}

static inline void fence_raise(_Atomic uint32_t *fence, uint32_t serial) {
    uint32_t seen = atomic_load(fence);
    while (seen < serial && !atomic_compare_exchange_weak(fence, &seen, serial)) {
    }
}

#endif
