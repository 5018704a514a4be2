/* Storing and deleting one chunk. */
#include <string.h>

#include "api/erase.h"
#include "api/fences.h"
#include "api/prefix.h"
#include "api/reservation.h"
#include "api/sweep.h"
#include "copy/copy.h"
#include "sync/lock.h"
#include "table/entry.h"

int shmc_reserve_for(shmc_client *client, const char *bytes, size_t length,
                     const char *parent_bytes, size_t parent_length, size_t nbytes,
                     const char *label, int64_t epoch, const shmc_origin *origin,
                     shmc_hold *reservation) {
    full_key key, parent;
    int status = key_open(&key, client, bytes, length, epoch);
    if (status == SHMC_OK && parent_length)
        status = key_open(&parent, client, parent_bytes, parent_length, key.epoch);
    if (status != SHMC_OK)
        return status;
    store_batch batch = {.epoch = epoch == SHMC_ANY_EPOCH ? epoch_now(client) : epoch};
    if (origin)
        batch.origin = *origin;
    if (!lock_acquire(client))
        return index_find(client->pool, &key, FIND_LIVE).number ? SHMC_EXISTS
                                                                : count_refusal(client, SHMC_BUSY);
    shmc_value value = {.nbytes = nbytes, .label = label};
    batch.now = pool_now(client->pool);
    status =
        reservation_make(client, &batch, &key, parent_length ? &parent : NULL, &value, reservation);
    lock_release(client);
    return count_refusal(client, status);
}

int shmc_reserve(shmc_client *client, const char *key, size_t length, const char *parent,
                 size_t parent_length, size_t nbytes, const char *label, int64_t epoch,
                 shmc_hold *reservation) {
    return shmc_reserve_for(client, key, length, parent, parent_length, nbytes, label, epoch, NULL,
                            reservation);
}

int shmc_put_in_epoch(shmc_client *client, const char *key, size_t length, const char *parent,
                      size_t parent_length, const void *data, size_t nbytes, size_t span_count,
                      const char *label, int64_t epoch, const shmc_origin *origin) {
    shmc_hold reservation;
    int status = shmc_reserve_for(client, key, length, parent, parent_length, nbytes, label, epoch,
                                  origin, &reservation);
    if (status != SHMC_OK)
        return status;
    uint8_t *chunk = client->pool->base + reservation.offset;
    copy_batch(&chunk, &(shmc_value){data, nbytes, span_count, label}, 1, INTO_POOL);
    if (shmc_commit(client, &reservation) == SHMC_OK)
        return SHMC_OK;
    /* A clear or the timeout overtook the store. Trying again may work, so the answer is BUSY. */
    shmc_abort(client, &reservation);
    return count_refusal(client, SHMC_BUSY);
}

int shmc_put(shmc_client *client, const char *key, size_t length, const char *parent,
             size_t parent_length, const void *data, size_t nbytes, size_t span_count,
             const char *label) {
    return shmc_put_in_epoch(client, key, length, parent, parent_length, data, nbytes, span_count,
                             label, SHMC_ANY_EPOCH, NULL);
}

/* Takes a chunk out of readers' sight. The result's number is NONE if there was no such chunk. */
static found_entry hide(const shmc_pool *pool, const full_key *key) {
    found_entry found = index_find(pool, key, FIND_LIVE);
    if (found.number && !entry_move(entry_at(pool, found.number), found.word, LIVE, HIDDEN))
        found.number = NONE;
    return found;
}

/* Has the lock's holder taken this key's chunk out of sight, and may it bring the chunk back? */
static bool may_be_moving(const shmc_pool *pool, const full_key *key) {
    const entry *e = entry_at(pool, atomic_load(&pool->header->removing));
    full_key its = key_of_entry(pool, e);
    return state_of(entry_word(e)) == DYING && its.namespace_id == key->namespace_id &&
           its.length == key->length && memcmp(its.words, key->words, sizeof its.words) == 0;
}

int shmc_discard(shmc_client *client, const char *bytes, size_t length) {
    full_key key;
    int status = key_open(&key, client, bytes, length, SHMC_ANY_EPOCH);
    if (status != SHMC_OK)
        return status;
    found_entry hidden = hide(client->pool, &key);
    if (hidden.number)
        sweep_hidden(client, hidden);
    return hidden.number ? SHMC_OK : SHMC_MISS;
}

int shmc_delete(shmc_client *client, const char *bytes, size_t length) {
    full_key key;
    int status = key_open(&key, client, bytes, length, SHMC_ANY_EPOCH);
    if (status != SHMC_OK)
        return status;
    found_entry hidden = hide(client->pool, &key);
    /* A chunk cannot be found while it is being moved, which only the lock's holder does. */
    if (!hidden.number) {
        bool has_lock = lock_acquire(client);
        if (!has_lock && may_be_moving(client->pool, &key))
            return SHMC_BUSY;
        hidden = hide(client->pool, &key);
        if (has_lock)
            lock_release(client);
    }
    erase_request(client->pool); /* An evicted copy of the chunk may still lie in a gap. */
    if (!hidden.number)
        return SHMC_MISS;
    sweep_hidden(client, hidden);
    return SHMC_OK;
}
