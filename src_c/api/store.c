/* Stores and deletes: reserve under the lock, copy outside it, commit. */
#include "api/prefix.h"
#include "api/reservation.h"
#include "api/sweep.h"
#include "copy/copy.h"
#include "sync/lock.h"
#include "table/entry.h"

static int counted(shmc_client *client, int result) {
    if (result >= SHMC_FULL && result <= SHMC_NO_PARENT)
        tally(client, (counter_id)(COUNT_FULL + result - SHMC_FULL), 1);
    return result;
}

int shmc_reserve(shmc_client *client, const char *bytes, size_t length, const char *parent_bytes,
                 size_t parent_length, size_t nbytes, const char *label, int64_t epoch,
                 shmc_hold *reservation) {
    full_key key, parent;
    int status = key_open(&key, client, bytes, length, epoch);
    if (status == SHMC_OK && parent_length)
        status = key_open(&parent, client, parent_bytes, parent_length, key.epoch);
    if (status != SHMC_OK)
        return status;
    if (!lock_acquire(client))
        return index_find(client->pool, &key, FIND_LIVE).number ? SHMC_EXISTS
                                                                : counted(client, SHMC_BUSY);
    shmc_value value = {.nbytes = nbytes, .label = label};
    status =
        reservation_make(client, &key, parent_length ? &parent : NULL, &value, NULL, reservation);
    lock_release(client);
    return counted(client, status);
}

/* Copies into the reservations and commits them in order. Returns how many were committed. */
static size_t fill(shmc_client *client, shmc_hold *reservations, const shmc_value *values,
                   size_t count) {
    uint8_t *chunks[COPY_BATCH];
    for (size_t i = 0; i < count; i++)
        chunks[i] = client->pool->base + reservations[i].offset;
    if (count)
        copy_batch(chunks, values, count, INTO_POOL);
    size_t committed = 0;
    while (committed < count && shmc_commit(client, &reservations[committed]) == SHMC_OK)
        committed++;
    for (size_t i = count; i-- > committed;)
        shmc_abort(client, &reservations[i]);
    return committed;
}

int shmc_put(shmc_client *client, const char *key, size_t length, const char *parent,
             size_t parent_length, const void *data, size_t nbytes, size_t span_count,
             const char *label) {
    shmc_hold reservation;
    int status = shmc_reserve(client, key, length, parent, parent_length, nbytes, label,
                              SHMC_ANY_EPOCH, &reservation);
    if (status != SHMC_OK)
        return status;
    /* Overtaken by a clear or the timeout, it was not stored, and trying again may work. */
    return fill(client, &reservation, &(shmc_value){data, nbytes, span_count, label}, 1)
               ? SHMC_OK
               : counted(client, SHMC_BUSY);
}

/* Stores up to COPY_BATCH chunks, from position `first`. False if any was refused. */
static bool store_batch(const prefix *p, size_t first, const shmc_value *values, size_t count,
                        request_mark request) {
    shmc_client *client = p->client;
    if (!lock_acquire(client)) {
        counted(client, SHMC_BUSY);
        return false;
    }
    shmc_hold reservations[COPY_BATCH];
    shmc_value reserved_values[COPY_BATCH];
    size_t reserved = 0;
    int status = SHMC_OK;
    full_key parent = prefix_key(p, first ? first - 1 : 0);
    for (size_t i = 0; i < count && status <= SHMC_EXISTS; i++) {
        full_key key = prefix_key(p, first + i);
        status = reservation_make(client, &key, first + i ? &parent : NULL, &values[i], &request,
                                  &reservations[reserved]);
        if (status == SHMC_OK)
            reserved_values[reserved++] = values[i];
        parent = key;
    }
    lock_release(client);
    counted(client, status);
    return fill(client, reservations, reserved_values, reserved) == reserved &&
           status <= SHMC_EXISTS;
}

int64_t shmc_put_prefix(shmc_client *client, const char *keys, size_t key_count, size_t start,
                        const shmc_value *values, size_t value_count, int64_t epoch) {
    prefix p;
    int status = prefix_open(&p, client, keys, key_count, epoch);
    if (status != SHMC_OK)
        return status;
    if (start > key_count || value_count > key_count - start)
        return SHMC_BAD_KEY;
    if (p.epoch != atomic_load(&client->space->epoch))
        return 0;
    prefix_use use = prefix_mark(&p, FOR_STORE, 0);
    if (use.present < start) {
        counted(client, value_count ? SHMC_NO_PARENT : SHMC_OK);
        return (int64_t)use.present;
    }
    /* Chunks being written cannot be evicted, so a batch stays a small share of the pool. */
    uint64_t limit = (uint64_t)client->pool->capacity * SHMC_PAGE / 8;
    size_t most = 1 + MIN(client->pool->capacity, client->pool->entry_count) / 8;
    for (size_t done = 0, size; done < value_count; done += size) {
        size = copy_batch_size(values + done, MIN(value_count - done, most), limit);
        if (!store_batch(&p, start + done, values + done, size, use.request))
            break;
    }
    if (p.epoch != atomic_load(&client->space->epoch))
        return 0;
    return (int64_t)prefix_find(&p, start, key_count, FIND_LIVE_OR_WRITING, NULL);
}

int shmc_delete(shmc_client *client, const char *bytes, size_t length) {
    full_key key;
    int status = key_open(&key, client, bytes, length, SHMC_ANY_EPOCH);
    if (status != SHMC_OK)
        return status;
    found_entry found = index_find(client->pool, &key, FIND_LIVE);
    if (!found.number ||
        !entry_move(entry_at(client->pool, found.number), found.word, LIVE, HIDDEN))
        return SHMC_MISS;
    sweep_hidden(client, found);
    return SHMC_OK;
}
