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

static void reset_slot(const shmc_client *client, const char *name) {
    client_slot *slot = client->slot;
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
    STORE(slot->copy_method, 0);
    STORE(slot->kernel_id, client->pool->kernel_id);
    STORE(slot->on_home_kernel, client->pool->on_home_kernel ? client->id : 0);
    atomic_store(&slot->extended_id, client->id);
}

/* A tmpfs or a hugetlbfs belongs to one kernel, the pool's home. Any other kernel sees the file as
 * a remote one. So two clients that are both at home share their locks, whatever their boot ids,
 * and one that can take the other's lock has outlived it. */
static bool has_died_at_home(const shmc_pool *pool, const client_slot *slot, uint64_t id) {
    return pool->on_home_kernel && LOAD(slot->on_home_kernel) == id && liveness_can_take(pool, id);
}

/* A sandbox such as gVisor shares the file's memory but keeps its locks to itself. From there a
 * live client looks dead, and its reservations would be recycled while it writes to them. A boot id
 * that differs is not enough to tell, because nspawn and LXC make one up. So a client is out of
 * sight if its boot id differs, its lock cannot be seen, and it is not known to have died. */
static bool has_client_out_of_sight(const shmc_pool *pool) {
    for (size_t i = 0; i < SHMC_MAX_CLIENTS && pool->kernel_id; i++) {
        const client_slot *slot = &pool->clients[i];
        uint64_t id = atomic_load(&slot->id);
        if (!id || atomic_load(&slot->extended_id) != id)
            continue;
        uint64_t kernel_id = LOAD(slot->kernel_id);
        /* The id is read again, because the client may have detached in the meantime. */
        if (kernel_id && kernel_id != pool->kernel_id && !client_is_alive(pool, id) &&
            !has_died_at_home(pool, slot, id) && atomic_load(&slot->id) == id)
            return true;
    }
    return false;
}

static int register_client(shmc_client *client, const char *name) {
    const shmc_pool *pool = client->pool;
    if (has_client_out_of_sight(pool)) {
        liveness_note_if_alone(pool);
        if (has_client_out_of_sight(pool))
            return SHMC_OTHER_KERNEL;
    }
    int status = claim_slot(client);
    if (status == SHMC_NO_SLOT) {
        client_reap(pool, SHMC_MAX_CLIENTS);
        status = claim_slot(client);
    }
    if (status != SHMC_OK)
        return status;
    reset_slot(client, name);
    /* Of two clients that attach at once from different kernels, at least one now sees the other.
     */
    bool locks_work = client_is_alive(pool, client->id) && !has_client_out_of_sight(pool);
    return locks_work ? SHMC_OK : SHMC_OTHER_KERNEL;
}

int shmc_attach(shmc_pool *pool, const char *namespace_name, const char *name,
                shmc_client **attached) {
    shmc_client *client = calloc(1, sizeof *client);
    if (!client)
        return SHMC_SYSTEM;
    client->pool = pool;
    client->forks = fork_count();
    atomic_fetch_add(&pool->references, 1);
    int status = register_client(client, name);
    if (status == SHMC_OK && namespace_name)
        status = namespace_join(client, namespace_name);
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
            client_free_slot(client->pool, client->id);
        liveness_drop(&client->daemon_lock);
        liveness_drop(&client->own_lock);
    }
    shmc_close(client->pool);
    free(client);
}

int shmc_claim_daemon(shmc_client *client) {
    int status = shmc_usable(client);
    if (status == SHMC_OK)
        status = liveness_take(client->pool, DAEMON_BYTE, &client->daemon_lock);
    if (status == SHMC_OK)
        atomic_store(&client->pool->header->erasure.daemon, client->id);
    return status;
}
