/* Attaching to a pool and detaching from it. */
#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "api/namespace.h"
#include "sync/liveness.h"

/* The liveness lock is taken before the slot, so a slot never names a live client that looks dead.
 */
static int claim_slot(shmc_client *client) {
    shmc_pool *pool = client->pool;
    for (size_t i = 0; i < SHMC_MAX_CLIENTS; i++) {
        uint64_t vacant = 0;
        if (LOAD(pool->clients[i].id))
            continue;
        uint64_t serial = ADD(pool->header->attachments, 1);
        serial = serial % ((UINT64_C(1) << CLIENT_ID_BITS) / SHMC_MAX_CLIENTS - 1) + 1;
        client->id = serial * SHMC_MAX_CLIENTS + i;
        int status = liveness_take(pool, client->id, &client->own_lock);
        if (status == SHMC_SYSTEM)
            return status;
        if (status == SHMC_OK &&
            atomic_compare_exchange_strong(&pool->clients[i].id, &vacant, client->id)) {
            client->slot = &pool->clients[i];
            return SHMC_OK;
        }
        liveness_drop(&client->own_lock);
    }
    return SHMC_NO_SLOT;
}

static void reset_slot(client_slot *slot, const char *name) {
    STORE(slot->joined_namespace, 0);
    STORE(slot->robust_futex, 0);
    STORE(slot->uses_dma, 0);
    STORE(slot->found_dead_at, 0);
    STORE(slot->device_registered_bytes, 0);
    STORE(slot->device_failures, 0);
    STORE(slot->pins, 0);
    STORE(slot->writing_pages, 0);
    STORE(slot->pid, (uint32_t)getpid());
    text_store(slot->name, name, SHMC_CLIENT_NAME);
}

int shmc_attach(shmc_pool *pool, const char *namespace_name, const char *name,
                shmc_client **attached) {
    shmc_client *client = calloc(1, sizeof *client);
    if (!client)
        return SHMC_SYSTEM;
    client->pool = pool;
    client->forks = fork_count();
    atomic_fetch_add(&pool->references, 1);
    int status = claim_slot(client);
    if (status == SHMC_NO_SLOT) {
        client_reap_all(pool);
        status = claim_slot(client);
    }
    if (status == SHMC_OK) {
        reset_slot(client->slot, name);
        if (namespace_name)
            status = namespace_join(client, namespace_name);
    }
    if (status != SHMC_OK) {
        int cause = errno;
        shmc_detach(client);
        errno = cause;
        return status;
    }
    if (namespace_name)
        atomic_store(&client->slot->listed, client->id);
    *attached = client;
    return SHMC_OK;
}

void shmc_retire(shmc_client *client) {
    if (shmc_usable(client) != SHMC_OK)
        return;
    STORE(client->retired, true);
    STORE(client->slot->listed, 0);
}

void shmc_detach(shmc_client *client) {
    /* A forked child owns neither the slot nor the liveness locks. It did not inherit their pages,
     * and may have mapped something else at those addresses. */
    if (!client_is_forked(client)) {
        if (client->slot)
            atomic_store(&client->slot->id, 0);
        liveness_drop(&client->daemon_lock);
        liveness_drop(&client->own_lock);
    }
    shmc_close(client->pool);
    free(client);
}

int shmc_claim_daemon(shmc_client *client) {
    int status = shmc_usable(client);
    return status == SHMC_OK ? liveness_take(client->pool, DAEMON_BYTE, &client->daemon_lock)
                             : status;
}
