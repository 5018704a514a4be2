/* Namespaces: their names, descriptions and quotas.
 *
 * A key belongs to a namespace's slot and to an epoch of that slot. A slot with no client may be
 * given to another name. Joining an existing namespace takes no lock, so that a stopped writer
 * cannot keep a reader out. As in Dekker's algorithm, each side writes first and reads second. The
 * joiner records the slot as its own and then reads the slot's state. The renamer marks the slot
 * CONTESTED and then reads which clients have recorded it. At least one of them sees the other. */
#include "api/namespace.h"

#include <fnmatch.h>
#include <string.h>

#include "sync/liveness.h"
#include "sync/lock.h"

static bool has_name(const namespace_slot *ns, const char *name) {
    char its_name[SHMC_NAMESPACE_NAME];
    text_load(its_name, ns->name, sizeof its_name);
    return strcmp(its_name, name) == 0;
}

namespace_slot *namespace_find(const shmc_pool *pool, const char *name) {
    for (uint32_t i = 0; i < pool->namespace_count; i++) {
        namespace_slot *ns = &pool->namespaces[i];
        if (atomic_load(&ns->state) != NAMESPACE_FREE && has_name(ns, name))
            return ns;
    }
    return NULL;
}

/* FNV-1a, but never zero. */
static uint32_t hash_of(const char *name) {
    uint32_t hash = 0x811c9dc5;
    for (; *name; name++)
        hash = (hash ^ (uint8_t)*name) * 0x01000193;
    return MAX(hash, 1);
}

bool namespace_has_extensions(const namespace_slot *ns, const char *name) {
    return atomic_load(&ns->extended_name) == hash_of(name);
}

/* Resets what an earlier name left in the extensions. If two clients do so at once, a request's
 * worth of counts may be lost. */
static void claim_extensions(namespace_slot *ns, const char *name) {
    if (namespace_has_extensions(ns, name))
        return;
    for (size_t stripe = 0; stripe < STRIPES; stripe++)
        for (size_t i = 0; i < TOKEN_COUNTERS; i++)
            STORE(ns->stripes[stripe].tokens[i], 0);
    atomic_store(&ns->extended_name, hash_of(name));
}

static bool enter(shmc_client *client, namespace_slot *ns, const char *name) {
    uint32_t number = (uint32_t)(ns - client->pool->namespaces);
    atomic_store(&client->slot->joined_namespace, number + 1);
    if (atomic_load(&ns->state) != NAMESPACE_NAMED || !has_name(ns, name)) {
        atomic_store(&client->slot->joined_namespace, 0);
        return false;
    }
    claim_extensions(ns, name);
    client->ns = ns;
    client->namespace_id = (uint16_t)number;
    client->stripe = &ns->stripes[client->id % STRIPES];
    return true;
}

static void find_occupied(const shmc_pool *pool, bool occupied[SHMC_MAX_NAMESPACES]) {
    for (size_t i = 0; i < SHMC_MAX_CLIENTS; i++) {
        uint32_t joined = atomic_load(&pool->clients[i].joined_namespace);
        if (joined && joined <= pool->namespace_count && atomic_load(&pool->clients[i].id))
            occupied[joined - 1] = true;
    }
}

/* A free slot; else, of those with no client, the one that holds least. */
static namespace_slot *reclaim_slot(const shmc_pool *pool) {
    for (uint32_t i = 0; i < pool->namespace_count; i++)
        if (LOAD(pool->namespaces[i].state) == NAMESPACE_FREE)
            return &pool->namespaces[i];

    bool occupied[SHMC_MAX_NAMESPACES] = {false};
    client_reap_all(pool);
    find_occupied(pool, occupied);
    for (;;) {
        namespace_slot *least = NULL;
        for (uint32_t i = 0; i < pool->namespace_count; i++) {
            namespace_slot *ns = &pool->namespaces[i];
            if (!occupied[i] && (!least || ns->group.pages < least->group.pages))
                least = ns;
        }
        if (!least)
            return NULL;
        atomic_store(&least->state, NAMESPACE_CONTESTED);
        find_occupied(pool, occupied);
        if (!occupied[least - pool->namespaces]) {
            atomic_store(&least->state, NAMESPACE_FREE);
            return least;
        }
        atomic_store(&least->state, NAMESPACE_NAMED);
    }
}

static void apply_quotas(const pool_header *header, namespace_slot *ns) {
    char name[SHMC_NAMESPACE_NAME];
    text_load(name, ns->name, sizeof name);
    uint64_t pages = 0;
    for (uint32_t i = 0; !pages && i < MIN(header->quota_count, SHMC_MAX_QUOTAS); i++) {
        shmc_quota quota = header->quotas[i];
        quota.pattern[sizeof quota.pattern - 1] = '\0';
        if (strcmp(quota.pattern, name) == 0 || fnmatch(quota.pattern, name, 0) == 0)
            pages = MAX(quota.bytes / SHMC_PAGE, 1);
    }
    STORE(ns->quota_pages, (uint32_t)MIN(pages, UINT32_MAX));
}

/* The slot is FREE until the caller's one store, so a crash in here needs no redo. */
static void assign_name(const shmc_pool *pool, namespace_slot *ns, const char *name) {
    atomic_fetch_add(&ns->epoch, 1); /* the last name's chunks must not show under this one */
    text_store(ns->name, name, SHMC_NAMESPACE_NAME);
    text_store(ns->description, "", SHMC_NAMESPACE_NOTES);
    for (size_t i = 0; i < STRIPES; i++) {
        STORE(ns->stripes[i].hits, 0);
        STORE(ns->stripes[i].misses, 0);
    }
    apply_quotas(pool->header, ns);
}

int namespace_join(shmc_client *client, const char *name) {
    const shmc_pool *pool = client->pool;
    namespace_slot *ns = namespace_find(pool, name);
    if (ns && enter(client, ns, name))
        return SHMC_OK;
    if (!lock_acquire(client))
        return SHMC_BUSY;
    ns = namespace_find(pool, name);
    if (!ns && (ns = reclaim_slot(pool)))
        assign_name(pool, ns, name);
    if (ns) /* This also repairs a slot that a dead renamer left CONTESTED. */
        atomic_store(&ns->state, NAMESPACE_NAMED);
    bool entered = ns && enter(client, ns, name);
    lock_release(client);
    return entered ? SHMC_OK : SHMC_NO_NAMESPACE;
}

int64_t shmc_epoch(const shmc_client *client) {
    int status = client_ready(client);
    return status == SHMC_OK ? (int64_t)atomic_load(&client->ns->epoch) : status;
}

int shmc_describe(shmc_client *client, const char *description) {
    int status = client_ready(client);
    if (status == SHMC_OK)
        text_store(client->ns->description, description, SHMC_NAMESPACE_NOTES);
    return status;
}

int shmc_set_quotas(shmc_client *client, const shmc_quota *quotas, size_t count) {
    int status = shmc_usable(client);
    if (status != SHMC_OK)
        return status;
    if (!lock_acquire(client))
        return SHMC_BUSY;
    const shmc_pool *pool = client->pool;
    pool_header *header = pool->header;
    header->quota_count = (uint32_t)MIN(count, SHMC_MAX_QUOTAS);
    for (uint32_t i = 0; i < header->quota_count; i++)
        header->quotas[i] = quotas[i];
    for (uint32_t i = 0; i < pool->namespace_count; i++)
        if (LOAD(pool->namespaces[i].state) != NAMESPACE_FREE)
            apply_quotas(header, &pool->namespaces[i]);
    lock_release(client);
    return SHMC_OK;
}
