/* What the pool does for warming (shmcache/_tiers/warming.py), and for showing what the disk holds.
 *
 * A client that warms must leave no trace but its chunks. So its stores differ from others:
 *
 *   - They take only free room, and their refusals are not counted.
 *   - They mark no chunk as used, and their own chunks count as older than all others.
 *   - They stay out of the ring of commits, so that the disk keeps its order of use. */
#include "tier/warming.h"

#include "alloc/extents.h"
#include "api/namespace.h"
#include "evict/ledger.h"
#include "sync/liveness.h"
#include "sync/lock.h"
#include "table/entry.h"

void shmc_tier_become_warmer(shmc_client *client) { client->warms = true; }

int warming_check_room(const shmc_client *client, const new_chunk *chunk) {
    const shmc_pool *pool = client->pool;
    uint32_t pages = pages_for(chunk->nbytes), quota = LOAD(client->ns->quota_pages);
    if (quota && (uint64_t)client->ns->group.pages + pages > quota)
        return SHMC_QUOTA;
    quota = chunk->tenant ? LOAD(pool->header->tenancy.quota_pages) : 0;
    if (quota && (uint64_t)ledger_pages(pool, ledger_open(pool, chunk->tenant)) + pages > quota)
        return SHMC_QUOTA;
    bool fits = pages <= pool->capacity && extent_find(pool, pages) && chunk_has_spare_entry(pool);
    return fits ? SHMC_OK : SHMC_FULL;
}

int shmc_tier_has_requests(const shmc_pool *pool) {
    for (size_t i = 0; i < TIER_REQUESTS; i++)
        if (atomic_load(&pool->tier->requests[i].word) % 4 >= REQUEST_ASKED)
            return true;
    return false;
}

/* ---- The disk's namespaces ---- */

int shmc_tier_name(shmc_client *client, const char *name, const char *description) {
    if (namespace_find(client->pool, name))
        return SHMC_EXISTS;
    if (!lock_acquire(client))
        return SHMC_BUSY;
    int status = namespace_add(client->pool, name, description);
    lock_release(client);
    return status;
}

int shmc_tier_set_on_disk(shmc_pool *pool, const char *name, uint32_t chunks, uint64_t bytes) {
    namespace_slot *ns = namespace_find(pool, name);
    if (!ns)
        return false;
    STORE(ns->on_disk.chunks, chunks);
    STORE(ns->on_disk.bytes, bytes);
    atomic_store(&ns->on_disk.name, (uint32_t)shmc_tier_scope(name));
    return true;
}

void shmc_tier_reset_on_disk(shmc_pool *pool) {
    for (uint32_t i = 0; i < pool->namespace_count; i++) {
        STORE(pool->namespaces[i].on_disk.chunks, 0);
        STORE(pool->namespaces[i].on_disk.bytes, 0);
    }
}

void warming_read_on_disk(const shmc_pool *pool, const namespace_slot *slot,
                          shmc_namespace_stats *stats) {
    bool has_disk = shmc_tier_enabled(pool) & 1;
    if (has_disk && atomic_load(&slot->on_disk.name) == (uint32_t)shmc_tier_scope(stats->name)) {
        stats->disk_chunks = LOAD(slot->on_disk.chunks);
        stats->disk_bytes = LOAD(slot->on_disk.bytes);
    }
}
