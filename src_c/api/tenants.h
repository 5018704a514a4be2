/* Tenants and retention. Like shmcache.h, this file is handed to cffi. */
#ifndef SHMC_API_TENANTS_H
#define SHMC_API_TENANTS_H

#include "shmcache.h"

enum {
    SHMC_EVERY_TENANT = 1, /* for a purge; no salt hashes to less than SHMC_FIRST_TENANT */
    SHMC_FIRST_TENANT = 2,
    SHMC_MAX_RETENTION = 86400, /* seconds */
    SHMC_LISTED_TENANTS = 20
};

/* ---- Settings and purges (api/tenants.c). None of these takes the lock for long. ---- */

/* Sets each tenant's quota and the age in seconds at which chunks expire. 0 means no limit. */
void shmc_set_tenancy(shmc_pool *pool, uint64_t quota_bytes, uint32_t max_age);
uint64_t shmc_tenant_quota(const shmc_pool *pool);
uint32_t shmc_max_age(const shmc_pool *pool);
/* The count that is in the high bits of every epoch. */
uint32_t shmc_purge_count(const shmc_pool *pool);
/* Hides the tenant's chunks in every namespace, stops its stores that are under way, and has the
 * bytes erased. The tiers are not told. SHMC_BUSY if a stopped client is moving such a chunk. */
int shmc_purge(shmc_client *client, uint64_t tenant);
/* The same for several tenants in rising order, in one pass over the entries. */
int shmc_purge_all(shmc_client *client, const uint64_t *tenants, size_t count);
/* Like shmc_purge, but for the tiers too, and it records `reason` beside who asked (api/clear.c).
 */
int shmc_clear_tenant(shmc_client *client, uint64_t tenant, const char *reason);
/* Adds to the tenant's counts of keys that were and were not found. */
int shmc_count_for_tenant(shmc_client *client, uint64_t tenant, uint64_t hits, uint64_t misses);
/* Would a store of the tenant that was given this epoch be refused? 1, 0 or an error. */
int shmc_is_outdated(const shmc_client *client, uint64_t tenant, int64_t epoch);

/* When the oldest of these chunks was computed, as in shmc_origin, or an error. `keys` is an array
 * of shmc_key. A chunk that is absent has no known age. */
int64_t shmc_computed_ms(shmc_client *client, const char *keys, size_t count);

/* ---- Retention (api/retention.c). `keys` is an array of shmc_key. ---- */

/* Retains the leading chunks for at least `seconds`, as far as they are present and their share
 * allows. Returns how many that are, or an error. */
int64_t shmc_retain(shmc_client *client, const char *keys, size_t count, uint32_t seconds);
/* Ends the retentions that have at most `within` seconds left. With `drop`, each of these chunks
 * is then evicted unless it or a descendant is retained. SHMC_OK, SHMC_BUSY or an error. */
int shmc_end_retention(shmc_client *client, const char *keys, size_t count, uint32_t within,
                       int drop);
/* Evicts the end of a prefix, back to a chunk that something else needs. Returns how many chunks it
 * has evicted, or an error. */
int64_t shmc_free_unshared(shmc_client *client, const char *keys, size_t count);

/* ---- Stats (api/tenant_stats.c) ---- */

typedef struct {
    uint64_t tenant, chunks, bytes, retained_bytes, hits, misses;
} shmc_tenant_stats;

typedef struct {
    uint64_t tenant_count, retained_bytes, expired_chunks;
    uint32_t listed;
    shmc_tenant_stats tenants[20];
} shmc_tenancy_stats;

/* Lists the largest tenants, in no order, or else `only` that one. Takes no lock. */
void shmc_read_tenancy(const shmc_pool *pool, uint64_t only, shmc_tenancy_stats *stats);

#endif
