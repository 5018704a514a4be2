/* Namespaces: their names and descriptions.
 *
 * A key belongs to a namespace's slot and to an epoch of that slot. A slot with no client may be
 * given to another name. Joining an existing namespace takes no lock, so that a stopped writer
 * cannot keep a reader out. As in Dekker's algorithm, each side writes first and reads second. The
 * joiner records the slot as its own and then reads the slot's state. The renamer marks the slot
 * CONTESTED and then reads which clients have recorded it. At least one of them sees the other. */
#include "api/namespace.h"

#include <stdlib.h>
#include <string.h>

#include "api/fences.h"
#include "api/quota.h"
#include "sync/liveness.h"
#include "sync/lock.h"

enum { PROBES_PER_NEW_NAME = 64 };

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

bool namespace_has_later_extensions(const namespace_slot *ns, const char *name) {
    return atomic_load(&ns->later_name) == hash_of(name);
}

/* Resets what an earlier name left in the extensions. If two clients do so at once, a request's
 * worth of counts may be lost. */
static void claim_extensions(namespace_slot *ns, const char *name) {
    if (!namespace_has_later_extensions(ns, name)) {
        STORE(ns->token_nanoseconds, 0);
        for (size_t i = 0; i < LATER_TOKEN_COUNTERS; i++)
            STORE(ns->later_tokens[i], 0);
        atomic_store(&ns->later_name, hash_of(name));
    }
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
    STORE(ns->last_occupied, pool_now(client->pool));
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

static int by_value(const void *a, const void *b) {
    uint64_t left = *(const uint64_t *)a, right = *(const uint64_t *)b;
    return (left > right) - (left < right);
}

/* Chooses the name to drop among those with no client: an empty one, or else the smallest in the
 * half that has been idle for longest. The half protects an engine that is restarting, however
 * little it holds, and the size protects a large namespace from a run of short-lived names. */
static namespace_slot *least_valuable(const shmc_pool *pool, const bool *occupied) {
    uint64_t times[SHMC_MAX_NAMESPACES];
    size_t idle = 0;
    for (uint32_t i = 0; i < pool->namespace_count; i++) {
        if (occupied[i])
            continue;
        if (!pool->namespaces[i].group.pages)
            return &pool->namespaces[i];
        times[idle++] = LOAD(pool->namespaces[i].last_occupied);
    }
    if (!idle)
        return NULL;
    qsort(times, idle, sizeof *times, by_value);
    uint64_t median = times[(idle - 1) / 2];
    namespace_slot *least = NULL;
    bool least_is_old = false;
    for (uint32_t i = 0; i < pool->namespace_count; i++) {
        namespace_slot *ns = &pool->namespaces[i];
        bool is_old = LOAD(ns->last_occupied) <= median;
        if (!occupied[i] && (!least_is_old || (is_old && ns->group.pages < least->group.pages))) {
            least = ns;
            least_is_old = is_old;
        }
    }
    return least;
}

static namespace_slot *free_slot(const shmc_pool *pool) {
    for (uint32_t i = 0; i < pool->namespace_count; i++)
        if (LOAD(pool->namespaces[i].state) == NAMESPACE_FREE)
            return &pool->namespaces[i];
    return NULL;
}

/* Returns a free slot, which it makes by dropping a name if it has to, or NULL. */
static namespace_slot *reclaim_slot(const shmc_pool *pool) {
    namespace_slot *unused = free_slot(pool);
    if (unused)
        return unused;

    bool occupied[SHMC_MAX_NAMESPACES] = {false};
    client_reap(pool, SHMC_MAX_CLIENTS);
    find_occupied(pool, occupied);
    for (;;) {
        namespace_slot *least = least_valuable(pool, occupied);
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

/* The slot is FREE until the caller's one store, so a crash in here needs no redo. */
static void assign_name(const shmc_pool *pool, namespace_slot *ns, const char *name) {
    atomic_fetch_add(&ns->epoch, 1); /* the last name's chunks must not show under this one */
    text_store(ns->name, name, SHMC_NAMESPACE_NAME);
    text_store(ns->description, "", SHMC_NAMESPACE_DESCRIPTION);
    for (size_t i = 0; i < STRIPES; i++) {
        STORE(ns->stripes[i].hits, 0);
        STORE(ns->stripes[i].misses, 0);
    }
    quota_apply(pool, ns, 0);
}

int namespace_add(const shmc_pool *pool, const char *name, const char *description) {
    if (namespace_find(pool, name))
        return SHMC_EXISTS;
    namespace_slot *ns = free_slot(pool);
    if (!ns)
        return SHMC_NO_NAMESPACE;
    assign_name(pool, ns, name);
    text_store(ns->description, description, SHMC_NAMESPACE_DESCRIPTION);
    atomic_store(&ns->state, NAMESPACE_NAMED);
    return SHMC_OK;
}

int namespace_join(shmc_client *client, const char *name) {
    const shmc_pool *pool = client->pool;
    namespace_slot *ns = namespace_find(pool, name);
    if (ns && enter(client, ns, name))
        return SHMC_OK;
    /* With no daemon, nothing else would record when a killed client's namespace fell idle. */
    client_reap(pool, PROBES_PER_NEW_NAME);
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
    return status == SHMC_OK ? epoch_now(client) : status;
}

int shmc_describe(shmc_client *client, const char *description) {
    int status = client_ready(client);
    if (status != SHMC_OK)
        return status;
    text_store(client->ns->description, description, SHMC_NAMESPACE_DESCRIPTION);
    return SHMC_OK;
}

uint32_t shmc_next_description(const shmc_pool *pool, uint32_t position,
                               char name[SHMC_NAMESPACE_NAME],
                               char description[SHMC_NAMESPACE_DESCRIPTION]) {
    for (; position < pool->namespace_count; position++) {
        const namespace_slot *ns = &pool->namespaces[position];
        if (atomic_load(&ns->state) == NAMESPACE_FREE || !LOAD(ns->description[0]))
            continue;
        text_load(name, ns->name, SHMC_NAMESPACE_NAME);
        text_load(description, ns->description, SHMC_NAMESPACE_DESCRIPTION);
        return position + 1;
    }
    return 0;
}

/* This takes no lock. If it loses a race, the daemon's next look at the quotas mends that. */
void shmc_apply_quotas(shmc_client *client, const char *name, uint32_t also_matching) {
    namespace_slot *ns = shmc_usable(client) == SHMC_OK ? namespace_find(client->pool, name) : NULL;
    if (ns)
        quota_apply(client->pool, ns, also_matching);
}
