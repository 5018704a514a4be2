/* Storing a prefix, in steps that host memory, devices and the lower tiers all use. */
#include "api/fences.h"
#include "api/prefix.h"
#include "api/reservation.h"
#include "api/tenants.h"
#include "copy/copy.h"
#include "evict/ledger.h"
#include "sync/liveness.h"
#include "sync/lock.h"

/* Chunks that are being written cannot be evicted, so a batch takes at most this fraction of the
 * pool's bytes and entries. A single chunk may be larger. */
enum { BATCHES_PER_POOL = 8 };
/* This bounds the time for which a declined store holds the lock. */
enum { MAX_DECLINED = 2048 };

static_assert((int)SHMC_STORE_BATCH <= (int)COPY_BATCH, "one copy must cover a batch");

static prefix prefix_of(shmc_client *client, const shmc_prefix_store *store) {
    return (prefix){client, (const shmc_key *)store->keys, store->key_count,
                    (uint32_t)store->epoch};
}

static bool was_cleared(const prefix *p) { return p->epoch != atomic_load(&p->client->ns->epoch); }

/* A tail belongs to the request that its parent knows, and is no new turn. */
static prefix_use continue_with_tail(const prefix *p) {
    const shmc_pool *pool = p->client->pool;
    full_key key = prefix_key(p, p->length - 2);
    uint32_t parent = index_find(pool, &key, FIND_LIVE_OR_WRITING).number;
    request_info request = policy_request_of(entry_at(pool, parent));
    return (prefix_use){.present = prefix_find(p, 0, p->length, FIND_LIVE_OR_WRITING, NULL),
                        .request = request};
}

static prefix_use begin_use(const prefix *p, shmc_usage usage) {
    if (was_cleared(p))
        return (prefix_use){0};
    if (p->client->warms)
        return (prefix_use){.present = prefix_find(p, 0, p->length, FIND_LIVE_OR_WRITING, NULL)};
    full_key last = p->length > 1 ? prefix_key(p, p->length - 1) : (full_key){0};
    return key_is_tail(&last) ? continue_with_tail(p) : prefix_mark(p, FOR_STORE, usage, 0);
}

int shmc_store_begin(shmc_client *client, const char *keys, size_t key_count, size_t start,
                     int64_t epoch, shmc_usage usage, shmc_prefix_store *store) {
    prefix p;
    if (epoch == SHMC_ANY_EPOCH && (epoch = shmc_epoch(client)) < 0)
        return (int)epoch;
    int status = prefix_open(&p, client, keys, key_count, epoch);
    if (status != SHMC_OK)
        return status;
    if (start > key_count)
        return SHMC_BAD_KEY;
    prefix_use use = begin_use(&p, usage);
    *store = (shmc_prefix_store){.keys = keys,
                                 .key_count = key_count,
                                 .start = start,
                                 .present = use.present,
                                 .epoch = epoch,
                                 .usage = usage,
                                 .kind = use.request.kind,
                                 .request_hash = use.request.request_hash};
    return SHMC_OK;
}

/* How many leading values fit in one batch. That is at least one, unless there are none. */
static size_t batch_size(const shmc_pool *pool, const shmc_value *values, size_t count) {
    size_t most = 1 + MIN(pool->capacity, pool->entry_count) / BATCHES_PER_POOL;
    uint64_t limit = (uint64_t)pool->capacity * SHMC_PAGE / BATCHES_PER_POOL, bytes = 0;
    size_t size = 0;
    for (; size < MIN(count, MIN(most, SHMC_STORE_BATCH)); size++) {
        bytes += values[size].nbytes;
        if (size && bytes > limit)
            break;
    }
    return size;
}

/* Lets the policy learn from the rest of a prompt that will not be stored. A prompt that is still
 * in use is left for the store at its end. */
static void decline_rest(const prefix *p, request_info request, size_t first, uint64_t nbytes,
                         uint32_t room) {
    ASSERT(request.usage != SHMC_PLAIN);
    if (request.usage == SHMC_IN_USE)
        return;
    for (size_t i = first; i < MIN(p->length, first + MAX_DECLINED); i++) {
        full_key key = prefix_key(p, i);
        policy_decline(p->client->pool, &key, request, pages_for(nbytes), room);
    }
}

/* Needs the writer lock. The arguments and the result are those of shmc_store_reserve. */
static int reserve_locked(const prefix *p, const shmc_prefix_store *store, size_t first,
                          const shmc_value *values, size_t count, shmc_hold *holds, size_t *taken) {
    request_info request = {store->kind, store->request_hash, (uint8_t)store->usage};
    store_batch batch = {.request = &request,
                         .now = pool_now(p->client->pool),
                         .epoch = store->epoch,
                         .origin = store->origin};
    full_key parent = prefix_key(p, first ? first - 1 : 0);
    for (size_t i = 0; i < count; i++) {
        full_key key = prefix_key(p, first + i);
        holds[i] = (shmc_hold){0};
        int status = reservation_make(p->client, &batch, &key, first + i ? &parent : NULL,
                                      &values[i], &holds[i]);
        if (status == SHMC_DECLINED)
            decline_rest(p, request, first + i, values[i].nbytes, batch.room);
        if (status != SHMC_OK && status != SHMC_EXISTS)
            return status;
        *taken = i + 1;
        parent = key;
    }
    return SHMC_OK;
}

int shmc_store_reserve(shmc_client *client, const shmc_prefix_store *store, size_t first,
                       const shmc_value *values, size_t count, shmc_hold *holds, size_t *taken) {
    *taken = 0;
    int status = client_ready(client);
    if (status != SHMC_OK)
        return status;
    if (first < store->start || first > store->key_count || count > store->key_count - first)
        return SHMC_BAD_KEY;
    if (!count)
        return SHMC_OK;
    prefix p = prefix_of(client, store);
    if (was_cleared(&p))
        return SHMC_BUSY;
    if (store->present < store->start)
        return count_refusal(client, SHMC_NO_PARENT);
    if (!lock_acquire(client))
        return count_refusal(client, SHMC_BUSY);
    status = reserve_locked(&p, store, first, values, batch_size(client->pool, values, count),
                            holds, taken);
    lock_release(client);
    return count_refusal(client, status);
}

void shmc_abort_batch(shmc_client *client, shmc_hold *holds, size_t count) {
    /* The last goes first, so that no chunk loses its parent. */
    while (count--)
        shmc_abort(client, &holds[count]);
}

int64_t shmc_store_count(shmc_client *client, const shmc_prefix_store *store) {
    int status = client_ready(client);
    if (status != SHMC_OK)
        return status;
    prefix p = prefix_of(client, store);
    if (was_cleared(&p) || fence_stops(client->pool, store->origin.tenant, store->epoch))
        return 0;
    if (store->present < store->start)
        return (int64_t)store->present;
    return (int64_t)prefix_find(&p, store->start, p.length, FIND_LIVE_OR_WRITING, NULL);
}

/* Copies each value that has a reservation into it. */
static void copy_into_holds(const shmc_pool *pool, const shmc_hold *holds, const shmc_value *values,
                            size_t count) {
    uint8_t *chunks[SHMC_STORE_BATCH];
    shmc_value sources[SHMC_STORE_BATCH];
    size_t reserved = 0;
    for (size_t i = 0; i < count; i++) {
        if (!holds[i].entry)
            continue;
        chunks[reserved] = pool->base + holds[i].offset;
        sources[reserved++] = values[i];
    }
    if (reserved)
        copy_batch(chunks, sources, reserved, INTO_POOL);
}

int64_t shmc_store_values(shmc_client *client, const shmc_prefix_store *store,
                          const shmc_value *values, size_t count) {
    if (count > store->key_count - store->start)
        return SHMC_BAD_KEY;
    int status = SHMC_OK;
    for (size_t done = 0, taken; done < count && status == SHMC_OK; done += taken) {
        shmc_hold holds[SHMC_STORE_BATCH];
        size_t size = copy_batch_size(values + done, count - done, UINT64_MAX);
        status = shmc_store_reserve(client, store, store->start + done, values + done, size, holds,
                                    &taken);
        if (status < 0)
            return status;
        copy_into_holds(client->pool, holds, values + done, taken);
        if (shmc_commit_batch(client, holds, taken) < taken) {
            shmc_abort_batch(client, holds, taken);
            break;
        }
    }
    return shmc_store_count(client, store);
}

int64_t shmc_put_prefix(shmc_client *client, const char *keys, size_t key_count, size_t start,
                        const shmc_value *values, size_t value_count, int64_t epoch) {
    shmc_prefix_store store = {0};
    int status = shmc_store_begin(client, keys, key_count, start, epoch, SHMC_PLAIN, &store);
    return status == SHMC_OK ? shmc_store_values(client, &store, values, value_count) : status;
}

/* The lock's holder may be changing the count, and a stale answer does no harm. */
static uint64_t peek(const uint32_t *count) { return __atomic_load_n(count, __ATOMIC_RELAXED); }

int shmc_has_room(shmc_client *client, uint64_t nbytes) {
    int status = client_ready(client);
    if (status != SHMC_OK)
        return status;
    const shmc_pool *pool = client->pool;
    uint64_t pages = nbytes / SHMC_PAGE + (nbytes % SHMC_PAGE != 0);
    uint64_t quota = LOAD(client->ns->quota_pages);
    return peek(&pool->header->used_pages) + pages <= pool->capacity &&
           (!quota || peek(&client->ns->group.pages) + pages <= quota) &&
           (peek(&pool->header->free_entries) || entries_used(pool) < pool->entry_count);
}

int shmc_tenant_has_room(shmc_client *client, uint64_t tenant, uint64_t nbytes) {
    int status = shmc_has_room(client, nbytes);
    uint64_t quota = status == 1 && tenant ? shmc_tenant_quota(client->pool) : 0;
    if (!quota)
        return status;
    const tenant_account *a = ledger_find(client->pool, tenant);
    return (a ? (uint64_t)ledger_pages(client->pool, a) * SHMC_PAGE : 0) + nbytes <= quota;
}
