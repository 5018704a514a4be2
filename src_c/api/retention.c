/* Retention, which makes a prefix among the last to be evicted, and its opposite.
 *
 * Retained chunks may take half of the pool, of their namespace's quota and of their tenant's. Each
 * of the three has a count of retained pages. Retaining a chunk raises it, and nothing has to lower
 * it when the chunk goes or its time ends. So it is only an upper bound, and when it stands in the
 * way, the chunks are counted again. */
#include <stdlib.h>

#include "api/prefix.h"
#include "api/tenants.h"
#include "evict/clock.h"
#include "evict/ledger.h"
#include "sync/lock.h"
#include "table/chunk.h"
#include "table/entry.h"
#include "table/origin.h"

enum {
    CHUNKS_PER_TURN = 64,
    /* A count takes about a twentieth of this, which is the least time between two of them. */
    RECOUNT_NS_PER_ENTRY = 200,
};

enum { OF_POOL, OF_NAMESPACE, OF_TENANT, SHARES };

typedef struct {
    _Atomic uint32_t *bound; /* NULL if there is no such share */
    uint32_t most;
} share;

static void find_shares(const shmc_client *client, uint64_t tenant, share shares[SHARES]) {
    const shmc_pool *pool = client->pool;
    tenancy_state *tenancy = &pool->header->tenancy;
    tenant_account *a = ledger_find(pool, tenant);
    uint32_t of_namespace = LOAD(client->ns->quota_pages), of_tenant = LOAD(tenancy->quota_pages);
    shares[OF_POOL] = (share){&tenancy->retained_pages, pool->capacity / 2};
    shares[OF_NAMESPACE] =
        (share){&client->ns->retained_pages, (of_namespace ? of_namespace : pool->capacity) / 2};
    shares[OF_TENANT] =
        (share){a ? &a->retained_pages : NULL, (of_tenant ? of_tenant : pool->capacity) / 2};
}

/* A value below min_chunk still takes an entry, and the entries are shared out too. */
static uint32_t weight_of(const shmc_pool *pool, const entry *e, int which) {
    return which == OF_POOL ? MAX(pages_of(e), pool->capacity / pool->entry_count) : pages_of(e);
}

/* Takes no lock. False if the last count was too recent. */
static bool recount(const shmc_client *client, uint64_t tenant) {
    const shmc_pool *pool = client->pool;
    _Atomic uint64_t *next = &pool->header->tenancy.next_recount;
    uint64_t now = pool_now(pool), due = LOAD(*next);
    uint32_t used = entries_used(pool), before[SHARES], counted[SHARES] = {0};
    if (is_running(pool, due, now) ||
        !atomic_compare_exchange_strong(next, &due, now + (uint64_t)used * RECOUNT_NS_PER_ENTRY))
        return false;
    share shares[SHARES];
    find_shares(client, tenant, shares);
    for (int i = 0; i < SHARES; i++)
        before[i] = shares[i].bound ? LOAD(*shares[i].bound) : 0;
    for (uint32_t number = FIRST_ENTRY; number < used; number++) {
        const entry *e = entry_at(pool, number);
        if (!retention_left(e, now) || entry_is_garbage(pool, e, entry_word(e)))
            continue;
        bool is_in[SHARES] = {true, namespace_of(pool, e) == client->ns, entry_tenant(e) == tenant};
        for (int i = 0; i < SHARES; i++)
            counted[i] += is_in[i] ? weight_of(pool, e, i) : 0;
    }
    for (int i = 0; i < SHARES; i++) /* This keeps what others have added meanwhile. */
        if (shares[i].bound)
            ADD(*shares[i].bound, counted[i] - before[i]);
    return true;
}

/* Needs the lock. False if a share has no room for the chunk. */
static bool retain_chunk(const shmc_client *client, entry *e, uint32_t seconds, uint64_t now) {
    const shmc_pool *pool = client->pool;
    uint32_t left = retention_left(e, now);
    if (!left) {
        share shares[SHARES];
        find_shares(client, entry_tenant(e), shares);
        for (int i = 0; i < SHARES; i++)
            if (shares[i].bound &&
                (uint64_t)LOAD(*shares[i].bound) + weight_of(pool, e, i) > shares[i].most)
                return false;
        for (int i = 0; i < SHARES; i++)
            if (shares[i].bound)
                ADD(*shares[i].bound, weight_of(pool, e, i));
    }
    if (left <= seconds)
        retention_set(e, seconds, now);
    return true;
}

/* The entry of the key at this position, or NONE. */
static uint32_t find_live(const prefix *p, size_t position) {
    full_key key = prefix_key(p, position);
    return index_find(p->client->pool, &key, FIND_LIVE).number;
}

int64_t shmc_retain(shmc_client *client, const char *keys, size_t count, uint32_t seconds) {
    prefix p;
    int status = prefix_open(&p, client, keys, count, SHMC_ANY_EPOCH);
    if (status != SHMC_OK)
        return status;
    const shmc_pool *pool = client->pool;
    seconds = MIN(seconds, SHMC_MAX_RETENTION);
    size_t done = 0;
    uint64_t now = pool_now(pool); /* All its chunks get one deadline: see is_needed. */
    for (bool may_recount = true; seconds && done < count && lock_acquire(client);) {
        size_t end = MIN(count, done + CHUNKS_PER_TURN);
        uint32_t number = NONE;
        while (done < end && (number = find_live(&p, done)) &&
               retain_chunk(client, entry_at(pool, number), seconds, now))
            done++;
        uint64_t tenant = entry_tenant(entry_at(pool, number));
        lock_release(client);
        if (done == end)
            continue;
        if (!number || !may_recount || !recount(client, tenant))
            break;
        may_recount = false;
    }
    return (int64_t)done;
}

/* Needs the lock. A chunk that is hidden first leaves no ghost, and counts as no eviction. */
static bool drop_chunk(const shmc_pool *pool, uint32_t number, uint64_t now) {
    entry *e = entry_at(pool, number);
    return entry_move(e, entry_word(e), LIVE, HIDDEN) && chunk_evict(pool, number, now);
}

/* Is given a key's entry, or NONE if its chunk is absent. Returns whether the walk goes on. */
typedef bool (*visitor)(const shmc_pool *pool, uint32_t number, uint64_t now, void *state);

/* Visits the first `length` keys under the lock, which it releases between turns. The last goes
 * first, so that no chunk loses its parent. Returns SHMC_OK or SHMC_BUSY. */
static int walk_backward(const prefix *p, size_t length, visitor visit, void *state) {
    const shmc_pool *pool = p->client->pool;
    for (bool goes_on = true; goes_on && length;) {
        if (!lock_acquire(p->client))
            return SHMC_BUSY;
        uint64_t now = pool_now(pool);
        for (size_t end = length - MIN(length, CHUNKS_PER_TURN); goes_on && length > end;)
            goes_on = visit(pool, find_live(p, --length), now, state);
        lock_release(p->client);
    }
    return SHMC_OK;
}

typedef struct {
    uint32_t within;
    uint32_t previous; /* the chunk that was visited last */
    bool has_branch;   /* other prefixes build on these chunks */
} ending;

static bool end_if_due(const shmc_pool *pool, uint32_t number, uint64_t now, void *state) {
    ending *walk = state;
    if (!number)
        return true;
    entry *e = entry_at(pool, number);
    walk->has_branch |=
        e->children > (chunk_parent(pool, entry_at(pool, walk->previous)) == number);
    walk->previous = number;
    if (retention_left(e, now) <= walk->within)
        retention_set(e, 0, now);
    return true;
}

/* Flags the entries that a retained chunk descends from. Takes no lock. A chunk has one deadline,
 * so a head that two prefixes share does not show by itself that the other is still retained. */
static void flag_ancestors_of_retained(const shmc_pool *pool, bool *flags) {
    uint64_t now = pool_now(pool);
    for (uint32_t number = FIRST_ENTRY, used = entries_used(pool); number < used; number++) {
        const entry *e = entry_at(pool, number);
        if (!retention_left(e, now) || entry_is_garbage(pool, e, entry_word(e)))
            continue;
        for (uint32_t parent; (parent = chunk_parent(pool, e)) && parent < used && !flags[parent];
             e = entry_at(pool, parent))
            flags[parent] = true;
    }
}

/* The state has a flag for each entry that is to be spared, or is NULL. */
static bool drop_unless_retained(const shmc_pool *pool, uint32_t number, uint64_t now,
                                 void *state) {
    const bool *spared = state;
    if (number && number < pool->entry_count && !(spared && spared[number]) &&
        !retention_left(entry_at(pool, number), now))
        drop_chunk(pool, number, now);
    return true;
}

int shmc_end_retention(shmc_client *client, const char *keys, size_t count, uint32_t within,
                       int drop) {
    prefix p;
    int status = prefix_open(&p, client, keys, count, SHMC_ANY_EPOCH);
    if (status != SHMC_OK)
        return status;
    const shmc_pool *pool = client->pool;
    ending walk = {.within = within};
    status = walk_backward(&p, count, end_if_due, &walk);
    STORE(pool->header->tenancy.next_recount, 0);
    if (status != SHMC_OK || !drop)
        return status;
    bool *spared = walk.has_branch ? calloc(pool->entry_count, sizeof *spared) : NULL;
    if (spared)
        flag_ancestors_of_retained(pool, spared);
    status = walk_backward(&p, count, drop_unless_retained, spared);
    free(spared);
    return status;
}

typedef struct {
    uint64_t began;
    uint32_t own_retention; /* what the end of the prefix had left at that time */
    int64_t freed;
} freeing;

/* A chunk is needed if it has another child or a reader. So is one that is retained apart from the
 * end of this prefix, which shows in a retention that ends at another time. */
static bool is_needed(const shmc_pool *pool, const entry *e, const freeing *walk, uint64_t now) {
    uint32_t left = retention_left(e, walk->began);
    return e->children || entry_is_held(pool, e, entry_word(e), now) ||
           (left && left != walk->own_retention);
}

static bool free_unless_needed(const shmc_pool *pool, uint32_t number, uint64_t now, void *state) {
    freeing *walk = state;
    bool is_freed = number && !is_needed(pool, entry_at(pool, number), walk, now) &&
                    drop_chunk(pool, number, now);
    walk->freed += is_freed;
    return is_freed;
}

int64_t shmc_free_unshared(shmc_client *client, const char *keys, size_t count) {
    prefix p;
    int status = prefix_open(&p, client, keys, count, SHMC_ANY_EPOCH);
    if (status != SHMC_OK)
        return status;
    const shmc_pool *pool = client->pool;
    size_t present = prefix_find(&p, 0, count, FIND_LIVE, NULL);
    if (!present)
        return 0;
    freeing walk = {.began = pool_now(pool)};
    walk.own_retention = retention_left(entry_at(pool, find_live(&p, present - 1)), walk.began);
    walk_backward(&p, present, free_unless_needed, &walk);
    return walk.freed;
}
