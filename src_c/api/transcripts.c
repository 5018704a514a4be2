/* A transcript holds the tokens of one chunk, which a router needs to match prompts against it.
 * shmcache/_pool/transcripts.py has its format, and catalog.py says how long it is kept.
 *
 * To the rest of the pool it is an ordinary small value with the chunk's namespace and origin. Its
 * key begins as a tail's does, so no tier takes it. Its parent is the transcript of the chunk
 * before, so that transcripts do not crowd the rings of leaves. Nobody hits it: a lease keeps it
 * instead. */
#include "api/transcripts.h"

#include "api/erase.h"
#include "api/fences.h"
#include "api/prefix.h"
#include "api/reservation.h"
#include "sync/liveness.h"
#include "sync/lock.h"
#include "table/chunk.h"
#include "table/entry.h"
#include "table/origin.h"

enum {
    ON_DISK = 2, /* the word of the label that says which parts of the chunk the disk has */
    ID_WORD = 2, /* the word of the key that holds the id */
    LOW_BITS = SHMC_SURVEY_TRANSCRIPT - 1,
};

/* `announced` is the hash of the namespace's name, and then a time in seconds. The hash tells
 * whether the slot has been given to another name since. */
int shmc_announce(shmc_client *client, uint32_t seconds) {
    int status = client_ready(client);
    if (status != SHMC_OK)
        return status;
    uint64_t name = LOAD(client->ns->extended_name);
    uint32_t until = (uint32_t)(pool_now(client->pool) / SECOND) + seconds;
    STORE(client->ns->announced, seconds ? name << 32 | until : 0);
    return SHMC_OK;
}

int shmc_is_announced(const shmc_client *client) {
    int status = client_ready(client);
    if (status != SHMC_OK)
        return status;
    uint64_t announced = LOAD(client->ns->announced);
    return announced >> 32 == LOAD(client->ns->extended_name) &&
           (uint32_t)announced >= pool_now(client->pool) / SECOND;
}

uint32_t shmc_next_announced(const shmc_pool *pool, uint32_t position,
                             char name[SHMC_NAMESPACE_NAME]) {
    for (; position < pool->namespace_count; position++) {
        const namespace_slot *ns = &pool->namespaces[position];
        if (atomic_load(&ns->state) == NAMESPACE_NAMED && LOAD(ns->announced)) {
            text_load(name, ns->name, SHMC_NAMESPACE_NAME);
            return position + 1;
        }
    }
    return 0;
}

void shmc_unlist(shmc_client *client) {
    if (shmc_usable(client) == SHMC_OK)
        STORE(client->slot->listed, 0);
}

static int open_transcript(full_key *key, shmc_client *client, uint64_t id, int64_t epoch) {
    char bytes[SHMC_KEY] = TRANSCRIPT_MARK;
    id <<= SHMC_ID_SHIFT;
    memcpy(bytes + ID_WORD * sizeof id, &id, sizeof id);
    return key_open(key, client, bytes, SHMC_KEY, epoch);
}

static uint8_t *bytes_of(const shmc_pool *pool, uint64_t page, uint64_t nbytes) {
    bool is_inside = page + pages_for(nbytes) <= pool->capacity;
    return is_inside ? pool->base + pool->data_offset + page * SHMC_PAGE : NULL;
}

/* Needs the lock. */
static int reserve(shmc_client *client, const full_key *key, const full_key *parent,
                   const full_key *chunk, size_t nbytes, shmc_hold *reservation) {
    const shmc_pool *pool = client->pool;
    if (index_find(pool, key, FIND_LIVE).number)
        return SHMC_EXISTS;
    store_batch batch = {.now = pool_now(pool), .epoch = epoch_now(client)};
    uint32_t subject = index_find(pool, chunk, FIND_LIVE).number;
    if (!subject)
        return SHMC_MISS;
    batch.origin = origin_of(pool, entry_at(pool, subject));
    shmc_value value = {.nbytes = nbytes};
    int status = reservation_make(client, &batch, key, parent, &value, reservation);
    if (status == SHMC_OK) {
        entry *e = entry_at(pool, reservation->entry);
        policy_ignore(pool, e);
        entry_lease(pool, e, pool_deadline(pool, 0));
    }
    return status;
}

int shmc_transcript_put(shmc_client *client, uint64_t id, uint64_t parent, const char *chunk,
                        const char *data, size_t nbytes) {
    full_key key, parent_key, chunk_key;
    int status = open_transcript(&key, client, id, SHMC_ANY_EPOCH);
    if (status == SHMC_OK)
        status = open_transcript(&parent_key, client, parent, key.epoch);
    if (status == SHMC_OK)
        status = key_open(&chunk_key, client, chunk, SHMC_KEY, key.epoch);
    if (status != SHMC_OK)
        return status;
    if (!lock_acquire(client))
        return SHMC_BUSY;
    shmc_hold reservation;
    status = reserve(client, &key, parent ? &parent_key : NULL, &chunk_key, nbytes, &reservation);
    lock_release(client);
    if (status != SHMC_OK)
        return status;
    memcpy(client->pool->base + reservation.offset, data, nbytes);
    status = shmc_commit(client, &reservation);
    shmc_abort(client, &reservation);
    return status == SHMC_EXPIRED ? SHMC_BUSY : status;
}

int64_t shmc_transcript_count(shmc_client *client, const uint64_t *ids, size_t count) {
    for (size_t i = 0; i < count; i++) {
        full_key key;
        int status = open_transcript(&key, client, ids[i], SHMC_ANY_EPOCH);
        if (status != SHMC_OK)
            return status;
        if (!index_find(client->pool, &key, FIND_LIVE).number)
            return (int64_t)i;
    }
    return (int64_t)count;
}

/* A read that counts no hit. */
int64_t shmc_transcript_get(shmc_client *client, uint64_t id, char *data, size_t capacity) {
    const shmc_pool *pool = client->pool;
    full_key key;
    int status = open_transcript(&key, client, id, SHMC_ANY_EPOCH);
    if (status != SHMC_OK)
        return status;
    found_entry found = index_find(pool, &key, FIND_LIVE);
    shmc_hold pin;
    if (!found.number || !entry_pin(pool, found.number, found.word, 0, &pin))
        return 0;
    if (pin.nbytes <= capacity)
        memcpy(data, pool->base + pin.offset, pin.nbytes);
    return entry_release(pool, found.number, pin.word) ? (int64_t)pin.nbytes : 0;
}

/* Finds a transcript. After SHMC_OK the caller has the lock, so the entry stays this one's. */
static int lock_transcript(shmc_client *client, uint64_t id, found_entry *found) {
    full_key key;
    int status = open_transcript(&key, client, id, SHMC_ANY_EPOCH);
    if (status != SHMC_OK)
        return status;
    if (!index_find(client->pool, &key, FIND_LIVE).number)
        return SHMC_MISS;
    if (!lock_acquire(client))
        return SHMC_BUSY;
    *found = index_find(client->pool, &key, FIND_LIVE);
    if (!found->number)
        lock_release(client);
    return found->number ? SHMC_OK : SHMC_MISS;
}

int shmc_transcript_drop(shmc_client *client, uint64_t id) {
    const shmc_pool *pool = client->pool;
    found_entry found;
    int status = lock_transcript(client, id, &found);
    if (status != SHMC_OK)
        return status;
    entry *e = entry_at(pool, found.number);
    uint32_t nbytes = LOAD(e->nbytes);
    uint8_t *bytes = bytes_of(pool, LOAD(e->page), nbytes);
    entry_move(e, found.word, LIVE, HIDDEN);
    /* No store can be given the freed bytes before the lock is released. */
    if (chunk_evict(pool, found.number, pool_now(pool)) && bytes)
        memset(bytes, 0, nbytes);
    else
        erase_request(pool); /* A reader has it pinned. */
    lock_release(client);
    return SHMC_OK;
}

int shmc_transcript_set_on_disk(shmc_client *client, uint64_t id, unsigned parts) {
    found_entry found;
    int status = lock_transcript(client, id, &found);
    if (status != SHMC_OK)
        return status;
    STORE(entry_at(client->pool, found.number)->label[ON_DISK], parts);
    lock_release(client);
    return SHMC_OK;
}

int64_t shmc_transcript_allowance(const shmc_client *client) {
    int64_t bytes = shmc_tier_capacity(client);
    if (bytes < 0)
        return bytes;
    /* They may all be one tenant's, and their leases would leave it no room for chunks. */
    uint32_t pages = (uint32_t)(bytes / SHMC_PAGE);
    uint32_t quota = LOAD(client->pool->header->tenancy.quota_pages);
    return transcripts_allowed(client->pool, quota ? MIN(quota, pages) : pages);
}

static uint64_t describe(const shmc_client *client, entry *e, uint64_t now) {
    const shmc_pool *pool = client->pool;
    uint64_t word = entry_word(e), id_bits = UINT64_MAX << SHMC_ID_SHIFT, description = 0;
    if (LOAD(e->namespace_id) != client->namespace_id || entry_is_garbage(pool, e, word))
        return 0;
    if (pool_limits_age(pool) && origin_expire(pool, e, word, now))
        return 0;
    if (entry_is_transcript(e)) {
        description = LOAD(e->key[ID_WORD]) & id_bits;
        description |= SHMC_SURVEY_TRANSCRIPT | (LOAD(e->label[ON_DISK]) & LOW_BITS);
        uint64_t hold = pool_hold_time(pool, 0);
        if (LOAD(e->lease) < now + hold / 2)
            entry_lease(pool, e, now + hold);
    } else if (!entry_is_tail(e)) {
        description = (LOAD(e->key[0]) & id_bits) | (generation_of(word) & LOW_BITS);
    }
    return entry_is_unchanged(e, word) ? description : 0;
}

int64_t shmc_survey(shmc_client *client, uint64_t *words, size_t capacity) {
    int status = client_ready(client);
    if (status != SHMC_OK)
        return status;
    uint32_t used = entries_used(client->pool);
    uint64_t now = pool_now(client->pool);
    for (uint32_t number = FIRST_ENTRY; number < MIN(used, capacity); number++)
        words[number] = describe(client, entry_at(client->pool, number), now);
    return used;
}
