/* Finds and pins the chunks that a prefetch has brought, without counting them as hits. */
#include "api/prefix.h"
#include "sync/liveness.h"
#include "table/entry.h"

int64_t shmc_tier_present(shmc_client *client, const char *keys, size_t count) {
    prefix p;
    int status = prefix_open(&p, client, keys, count, SHMC_ANY_EPOCH);
    return status == SHMC_OK ? (int64_t)prefix_find(&p, 0, count, FIND_LIVE, NULL) : status;
}

int64_t shmc_tier_pin_prefix(shmc_client *client, const char *keys, size_t count, shmc_hold *pins) {
    prefix p;
    int status = prefix_open(&p, client, keys, count, SHMC_ANY_EPOCH);
    if (status != SHMC_OK)
        return status;
    size_t present = prefix_find(&p, 0, count, FIND_LIVE, NULL);
    for (size_t i = 0; i < present; i++) {
        if (pins[i].entry)
            continue;
        full_key key = prefix_key(&p, i);
        found_entry found = index_find(client->pool, &key, FIND_LIVE);
        if (!found.number || !entry_pin(client->pool, found.number, found.word, 0, &pins[i]))
            return (int64_t)i;
        ADD(client->slot->pins, 1);
    }
    return (int64_t)present;
}

void shmc_tier_renew_pins(shmc_client *client, shmc_hold *pins, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (shmc_renew(client, &pins[i]) == SHMC_EXPIRED)
            shmc_release(client, &pins[i]);
}

void shmc_tier_release_pins(shmc_client *client, shmc_hold *pins, size_t count) {
    for (size_t i = count; i-- > 0;)
        shmc_release(client, &pins[i]);
}

/* The links are read without the lock. A stale one is harmless, since the hash only guides
 * eviction. */
void shmc_tier_spare_prefix(shmc_client *client, const shmc_prefix_store *store, size_t position) {
    prefix p;
    if (position >= store->key_count ||
        prefix_open(&p, client, store->keys, store->key_count, store->epoch) != SHMC_OK)
        return;
    const shmc_pool *pool = client->pool;
    full_key key = prefix_key(&p, position);
    uint32_t number = index_find(pool, &key, FIND_LIVE_OR_WRITING).number;
    for (uint32_t steps = entries_used(pool); number && steps; steps--) {
        entry *e = entry_at(pool, number);
        STORE(e->request_hash, store->request_hash);
        number = __atomic_load_n(&e->parent, __ATOMIC_RELAXED);
        uint32_t generation = __atomic_load_n(&e->parent_generation, __ATOMIC_RELAXED);
        if (short_generation(entry_at(pool, number)) != generation)
            return;
    }
}

void shmc_tier_lease(shmc_client *client, const char *key, uint32_t ms) {
    prefix p;
    uint32_t number;
    if (prefix_open(&p, client, key, 1, SHMC_ANY_EPOCH) == SHMC_OK &&
        prefix_find(&p, 0, 1, FIND_LIVE_OR_WRITING, &number))
        entry_lease(client->pool, entry_at(client->pool, number), pool_deadline(client->pool, ms));
}

int64_t shmc_tier_capacity(const shmc_client *client) {
    int status = client_ready(client);
    if (status != SHMC_OK)
        return status;
    uint32_t quota = LOAD(client->ns->quota_pages), pages = client->pool->capacity;
    return (int64_t)(quota ? MIN(quota, pages) : pages) * SHMC_PAGE;
}
