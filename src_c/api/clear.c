/* Clears. A key belongs to an epoch of its namespace, so a clear raises the epoch and takes no
 * lock. The sweep frees the chunks later, and api/erase.c zeroes their bytes. */
#include <inttypes.h>
#include <stdio.h>
#include <time.h>

#include "api/erase.h"
#include "api/namespace.h"
#include "api/tenants.h"

/* A NULL name stands for every namespace, here and below. */
static void record_clear(const shmc_client *client, const char *name, const char *reason) {
    pool_header *header = client->pool->header;
    uint64_t serial = ADD(header->clear_count, 1) + 1;
    clear_record *record = &header->clears[serial % SHMC_RECENT_CLEARS];
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    char asker[SHMC_CLIENT_NAME];
    text_load(asker, client->slot->name, sizeof asker);

    STORE(record->serial, 0);
    atomic_thread_fence(memory_order_release);
    STORE(record->unix_time, (uint32_t)now.tv_sec);
    STORE(record->pid, LOAD(client->slot->pid));
    text_store(record->client, asker, sizeof record->client);
    text_store(record->reason, reason, sizeof record->reason);
    text_store(record->namespace_name, name ? name : "", sizeof record->namespace_name);
    atomic_store(&record->serial, serial);
}

/* If the slot is renamed just after it was found, the new name loses chunks, which is safe. */
static void raise_epochs(const shmc_pool *pool, const char *name) {
    if (name) {
        namespace_slot *ns = namespace_find(pool, name);
        if (ns)
            atomic_fetch_add(&ns->epoch, 1);
        return;
    }
    for (uint32_t i = 0; i < pool->namespace_count; i++)
        if (atomic_load(&pool->namespaces[i].state) != NAMESPACE_FREE)
            atomic_fetch_add(&pool->namespaces[i].epoch, 1);
}

int shmc_clear_for(shmc_client *client, const char *name, const char *reason) {
    int status = shmc_usable(client);
    if (status != SHMC_OK)
        return status;
    char own_name[SHMC_NAMESPACE_NAME];
    if (!name && client->ns) {
        text_load(own_name, client->ns->name, sizeof own_name);
        name = own_name;
    }
    /* The record comes first, so that a clear whose author dies half way is still explained. */
    record_clear(client, name, reason);
    raise_epochs(client->pool, name);
    shmc_tier_note_clear(client->pool, name ? shmc_tier_scope(name) : SHMC_TIER_EVERYTHING);
    /* A prefetch that began between the two steps above would bring the old chunks back. */
    raise_epochs(client->pool, name);
    erase_request(client->pool); /* A name that has lost its slot may have left bytes too. */
    return SHMC_OK;
}

int shmc_clear_tenant(shmc_client *client, uint64_t tenant, const char *reason) {
    int status = shmc_purge(client, tenant);
    if (status < 0)
        return status;
    char name[32];
    snprintf(name, sizeof name, "tenant %012" PRIx64, tenant);
    record_clear(client, name, reason);
    shmc_tier_note_clear(client->pool, shmc_tier_tenant_scope(tenant));
    /* As above. With no tier, nothing can have been brought back. */
    return shmc_tier_enabled(client->pool) ? shmc_purge(client, tenant) : status;
}

int shmc_clear(shmc_client *client) { return shmc_clear_for(client, NULL, ""); }
