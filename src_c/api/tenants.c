/* The settings for tenants, and the purge of one. */
#include "api/tenants.h"

#include <stdlib.h>

#include "api/erase.h"
#include "api/fences.h"
#include "api/prefix.h"
#include "evict/ledger.h"
#include "sync/liveness.h"
#include "sync/lock.h"
#include "table/entry.h"
#include "table/origin.h"

/* An entry changes under a purge only if it is committed, moved or evicted at that very moment. */
enum { ATTEMPTS = 16 };

void shmc_set_tenancy(shmc_pool *pool, uint64_t quota_bytes, uint32_t max_age) {
    uint64_t pages = quota_bytes ? MAX(quota_bytes / SHMC_PAGE, 1) : 0;
    atomic_store(&pool->header->tenancy.quota_pages, (uint32_t)MIN(pages, UINT32_MAX));
    atomic_store(&pool->header->tenancy.max_age, MIN(max_age, UNKNOWN_AGE));
}

uint64_t shmc_tenant_quota(const shmc_pool *pool) {
    return (uint64_t)LOAD(pool->header->tenancy.quota_pages) * SHMC_PAGE;
}

uint32_t shmc_max_age(const shmc_pool *pool) { return LOAD(pool->header->tenancy.max_age); }

uint32_t shmc_purge_count(const shmc_pool *pool) {
    return atomic_load(&pool->header->tenancy.purges);
}

static void raise_fences(const shmc_pool *pool, uint64_t tenant) {
    uint32_t serial = atomic_fetch_add(&pool->header->tenancy.purges, 1) + 1;
    for (int which = 0; which < 2; which++)
        fence_raise(fence_of(pool, tenant, which), serial);
    for (size_t i = 0; i < FENCES && tenant == SHMC_EVERY_TENANT; i++)
        fence_raise(&pool->fences->serials[i], serial);
}

typedef struct {
    const uint64_t *tenants;
    size_t count;
} tenant_set;

static int compare(const void *a, const void *b) {
    uint64_t x = *(const uint64_t *)a, y = *(const uint64_t *)b;
    return (x > y) - (x < y);
}

static bool belongs_to(const entry *e, tenant_set set) {
    uint64_t tenant = entry_tenant(e);
    return tenant && (set.tenants[0] == SHMC_EVERY_TENANT ||
                      bsearch(&tenant, set.tenants, set.count, sizeof tenant, compare));
}

/* Returns false if the tenant's chunk in this entry may still be found, now or later. */
static bool hide(shmc_client *client, entry *e, tenant_set set) {
    for (int attempt = 0; attempt < ATTEMPTS; attempt++) {
        uint64_t word = entry_word(e);
        entry_state state = state_of(word);
        if (!belongs_to(e, set) || (state != WRITING && state != LIVE && state != DYING))
            return true;
        if (state == DYING) { /* The lock's holder may be moving it, and bring it back. */
            if (!lock_acquire(client))
                return false;
            lock_release(client);
        } else if (entry_move(e, word, state, state == LIVE ? HIDDEN : ABANDONED)) {
            return true;
        }
    }
    return false;
}

static void forget_counts(const shmc_pool *pool, uint64_t tenant) {
    tenant_account *a = ledger_find(pool, tenant);
    if (a) {
        STORE(a->hits, 0);
        STORE(a->misses, 0);
    }
}

int shmc_purge_all(shmc_client *client, const uint64_t *tenants, size_t count) {
    int status = shmc_usable(client);
    if (status != SHMC_OK)
        return status;
    if (!count || !tenants[0] || tenants[count - 1] > TENANT_MASK)
        return SHMC_BAD_KEY;
    const shmc_pool *pool = client->pool;
    tenant_set set = {tenants, count};
    for (size_t i = 0; i < count; i++) {
        raise_fences(pool, tenants[i]);
        forget_counts(pool, tenants[i]);
    }
    for (uint32_t number = FIRST_ENTRY, used = entries_used(pool); number < used; number++) {
        entry *e = entry_at(pool, number);
        if (belongs_to(e, set) && !hide(client, e, set))
            status = SHMC_BUSY;
    }
    erase_request(pool); /* Chunks that were evicted earlier may have left bytes too. */
    return status;
}

int shmc_purge(shmc_client *client, uint64_t tenant) { return shmc_purge_all(client, &tenant, 1); }

int shmc_count_for_tenant(shmc_client *client, uint64_t tenant, uint64_t hits, uint64_t misses) {
    int status = client_ready(client);
    if (status == SHMC_OK && tenant)
        ledger_count(client->pool, tenant & TENANT_MASK, hits, misses);
    return status;
}

int64_t shmc_computed_ms(shmc_client *client, const char *keys, size_t count) {
    prefix p;
    int status = prefix_open(&p, client, keys, count, SHMC_ANY_EPOCH);
    if (status != SHMC_OK)
        return status;
    const shmc_pool *pool = client->pool;
    uint64_t now = pool_now(pool);
    int32_t oldest = 0;
    for (size_t i = 0; i < count; i++) {
        full_key key = prefix_key(&p, i);
        uint32_t number = index_find(pool, &key, FIND_LIVE).number;
        oldest = MAX(oldest, number ? entry_age(entry_at(pool, number), now) : UNKNOWN_AGE);
    }
    return (int64_t)origin_time(pool, oldest, now);
}

int shmc_is_outdated(const shmc_client *client, uint64_t tenant, int64_t epoch) {
    int status = client_ready(client);
    if (status != SHMC_OK)
        return status;
    return (uint32_t)epoch != (uint32_t)epoch_now(client) ||
           fence_stops(client->pool, tenant, epoch);
}
