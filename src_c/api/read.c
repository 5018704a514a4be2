/* Lookups, pins and copies out of the pool. Nothing here takes the lock. */
#include <string.h>

#include "api/prefix.h"
#include "copy/copy.h"
#include "evict/ghosts.h"
#include "sync/liveness.h"
#include "table/entry.h"

static void count_hits(shmc_client *client, counter_id counter, uint64_t hits) {
    count_event(client, counter, hits);
    if (hits)
        ADD(client->stripe->hits, hits);
}

static void count_misses(shmc_client *client, counter_id counter, uint64_t misses) {
    count_event(client, counter, misses);
    if (misses)
        ADD(client->stripe->misses, misses);
}

int shmc_contains(shmc_client *client, const char *bytes, size_t length) {
    full_key key;
    int status = key_open(&key, client, bytes, length, SHMC_ANY_EPOCH);
    return status == SHMC_OK ? index_find(client->pool, &key, FIND_LIVE).number != NONE : status;
}

int shmc_count_lookup(shmc_client *client, uint64_t hits, uint64_t misses, uint64_t evicted) {
    int status = client_ready(client);
    if (status != SHMC_OK)
        return status;
    count_hits(client, COUNT_LOOKUP_HITS, hits);
    count_misses(client, COUNT_LOOKUP_MISSES, misses);
    count_event(client, COUNT_RECENTLY_EVICTED, evicted);
    return SHMC_OK;
}

static int look_up(shmc_client *client, const char *keys, size_t count, uint32_t lease_ms,
                   shmc_usage usage, prefix_use *use) {
    prefix p;
    int status = prefix_open(&p, client, keys, count, SHMC_ANY_EPOCH);
    if (status == SHMC_OK)
        *use = prefix_mark(&p, FOR_LOOKUP, usage, lease_ms);
    return status;
}

static int64_t look_up_and_count(shmc_client *client, const char *keys, size_t count,
                                 uint32_t lease_ms, shmc_usage usage) {
    prefix_use use;
    int status = look_up(client, keys, count, lease_ms, usage, &use);
    if (status != SHMC_OK)
        return status;
    shmc_count_lookup(client, use.present, count - use.present, use.evicted);
    return (int64_t)use.present;
}

int64_t shmc_lookup(shmc_client *client, const char *keys, size_t count, uint32_t lease_ms) {
    return look_up_and_count(client, keys, count, lease_ms, SHMC_PLAIN);
}

int64_t shmc_begin_prefix(shmc_client *client, const char *keys, size_t count, uint32_t lease_ms) {
    return look_up_and_count(client, keys, count, lease_ms, SHMC_IN_USE);
}

int64_t shmc_mark_prefix(shmc_client *client, const char *keys, size_t count, uint32_t lease_ms,
                         shmc_usage usage) {
    prefix_use use;
    int status = look_up(client, keys, count, lease_ms, usage, &use);
    return status == SHMC_OK ? (int64_t)use.present : status;
}

int shmc_end_lease(shmc_client *client, const char *keys, size_t count, uint32_t within_ms) {
    prefix p;
    int status = prefix_open(&p, client, keys, count, SHMC_ANY_EPOCH);
    if (status != SHMC_OK)
        return status;
    uint64_t now = pool_now(client->pool);
    for (size_t i = 0; i < count; i++) {
        full_key key = prefix_key(&p, i);
        entry *e = entry_at(client->pool, index_find(client->pool, &key, FIND_LIVE).number);
        uint64_t lease = LOAD(e->lease);
        /* The swap fails if another client has just taken a new lease, which must stay. */
        if (lease > now && lease - now <= within_ms * MILLISECOND)
            atomic_compare_exchange_strong(&e->lease, &lease, now);
    }
    return SHMC_OK;
}

int64_t shmc_find_prefix(shmc_client *client, const char *keys, size_t count) {
    prefix p;
    int status = prefix_open(&p, client, keys, count, SHMC_ANY_EPOCH);
    return status == SHMC_OK ? (int64_t)prefix_find(&p, 0, count, FIND_LIVE, NULL) : status;
}

int64_t shmc_find_last(shmc_client *client, const char *keys, size_t count) {
    prefix p;
    int status = prefix_open(&p, client, keys, count, SHMC_ANY_EPOCH);
    if (status != SHMC_OK)
        return status;
    while (count && prefix_find(&p, count - 1, count, FIND_LIVE, NULL) < count)
        count--;
    return (int64_t)count;
}

static bool pin_key(shmc_client *client, const full_key *key, uint32_t timeout_ms, shmc_hold *pin) {
    const shmc_pool *pool = client->pool;
    found_entry found = index_find(pool, key, FIND_LIVE);
    if (found.number && entry_pin(pool, found.number, found.word, timeout_ms, pin)) {
        policy_mark_read(pool, entry_at(pool, found.number));
        return true;
    }
    ghost g;
    count_event(client, COUNT_RECENTLY_EVICTED, ghost_find(pool, key, &g));
    return false;
}

int shmc_pin(shmc_client *client, const char *bytes, size_t length, uint32_t timeout_ms,
             shmc_hold *pin) {
    full_key key;
    int status = key_open(&key, client, bytes, length, SHMC_ANY_EPOCH);
    if (status != SHMC_OK)
        return status;
    if (!pin_key(client, &key, timeout_ms, pin)) {
        count_misses(client, COUNT_READ_MISSES, 1);
        return SHMC_MISS;
    }
    __builtin_prefetch(client->pool->base + pin->offset); /* the caller is about to read it */
    count_hits(client, COUNT_READ_HITS, 1);
    ADD(client->slot->pins, 1);
    return SHMC_OK;
}

/* Threads may race to renew and release one pin. Only one of them gets its entry number. */
static uint32_t take_pin(shmc_hold *pin) {
    return __atomic_exchange_n(&pin->entry, NONE, __ATOMIC_ACQ_REL);
}

int shmc_renew(shmc_client *client, shmc_hold *pin) {
    if (client_is_forked(client))
        return SHMC_FORKED;
    uint32_t number = __atomic_load_n(&pin->entry, __ATOMIC_ACQUIRE);
    if (!number)
        return SHMC_CLOSED;
    uint64_t word = __atomic_load_n(&pin->word, __ATOMIC_RELAXED);
    if (!entry_renew(client->pool, number, &word, pin->timeout_ms))
        return SHMC_EXPIRED;
    __atomic_store_n(&pin->word, word, __ATOMIC_RELAXED);
    return SHMC_OK;
}

int shmc_release(shmc_client *client, shmc_hold *pin) {
    if (client_is_forked(client))
        return SHMC_FORKED;
    uint32_t number = take_pin(pin);
    if (!number)
        return SHMC_OK;
    SUBTRACT(client->slot->pins, 1);
    uint64_t word = __atomic_load_n(&pin->word, __ATOMIC_RELAXED);
    return entry_release(client->pool, number, word) ? SHMC_OK : SHMC_EXPIRED;
}

static bool fits(const shmc_hold *pin, const shmc_value *out) {
    bool both_typed = out->label && out->label[0] && pin->label[0];
    return pin->nbytes == out->nbytes &&
           (!both_typed || memcmp(pin->label, out->label, SHMC_LABEL_DTYPE) == 0);
}

/* Pins, copies and releases up to COPY_BATCH chunks. Returns how many leading ones are good. */
static size_t load_batch(shmc_client *client, const full_key *keys, const shmc_value *outs,
                         size_t count, bool *mismatch) {
    const shmc_pool *pool = client->pool;
    shmc_hold pins[COPY_BATCH];
    uint8_t *chunks[COPY_BATCH];
    size_t pinned = 0;
    for (; pinned < count && pin_key(client, &keys[pinned], 0, &pins[pinned]); pinned++) {
        if (!fits(&pins[pinned], &outs[pinned])) {
            entry_release(pool, pins[pinned].entry, pins[pinned].word);
            *mismatch = true;
            break;
        }
        chunks[pinned] = pool->base + pins[pinned].offset;
    }
    if (pinned)
        copy_batch(chunks, outs, pinned, OUT_OF_POOL);
    size_t good = pinned;
    for (size_t i = pinned; i-- > 0;)
        if (!entry_release(pool, pins[i].entry, pins[i].word))
            good = i;
    *mismatch &= good == pinned;
    count_hits(client, COUNT_READ_HITS, good);
    count_misses(client, COUNT_READ_MISSES, good < count && !*mismatch);
    return good;
}

int shmc_get(shmc_client *client, const char *bytes, size_t length, void *data, size_t nbytes,
             size_t span_count, const char *label) {
    full_key key;
    int status = key_open(&key, client, bytes, length, SHMC_ANY_EPOCH);
    if (status != SHMC_OK)
        return status;
    bool mismatch = false;
    if (load_batch(client, &key, &(shmc_value){data, nbytes, span_count, label}, 1, &mismatch))
        return SHMC_OK;
    return mismatch ? SHMC_MISMATCH : SHMC_MISS;
}

int64_t shmc_get_prefix(shmc_client *client, const char *keys, const shmc_value *outs, size_t count,
                        size_t *mismatch_at) {
    prefix p;
    int status = prefix_open(&p, client, keys, count, SHMC_ANY_EPOCH);
    if (status != SHMC_OK)
        return status;
    size_t loaded = 0;
    while (loaded < count) {
        full_key batch[COPY_BATCH];
        size_t size = copy_batch_size(outs + loaded, count - loaded, UINT64_MAX);
        for (size_t i = 0; i < size; i++)
            batch[i] = prefix_key(&p, loaded + i);
        bool mismatch = false;
        size_t good = load_batch(client, batch, outs + loaded, size, &mismatch);
        *mismatch_at = loaded += good;
        if (mismatch)
            return SHMC_MISMATCH;
        if (good < size)
            break;
    }
    return (int64_t)loaded;
}
