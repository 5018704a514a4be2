/* What engines report about their devices and their requests, for stats to show. */
#include <string.h>

#include "api/prefix.h"
#include "evict/ghosts.h"
#include "sync/liveness.h"

int shmc_note_device(shmc_client *client, uint64_t registered_bytes, uint64_t failures,
                     const char *method) {
    int status = shmc_usable(client);
    if (status != SHMC_OK)
        return status;
    client_slot *slot = client->slot;
    if (strcmp(method, "host") != 0)
        atomic_store(&slot->uses_dma, 1);
    uint64_t packed = 0;
    memcpy(&packed, method, strnlen(method, sizeof packed));
    STORE(slot->device_registered_bytes, registered_bytes);
    STORE(slot->device_failures, failures);
    STORE(slot->copy_method, packed);
    atomic_store(&slot->listed, client->id);
    return SHMC_OK;
}

int shmc_report_tokens(shmc_client *client, const shmc_tokens *tokens) {
    int status = client_ready(client);
    if (status != SHMC_OK)
        return status;
    uint64_t counts[sizeof *tokens / 8];
    memcpy(counts, tokens, sizeof counts);
    /* The header keeps its own totals, because a namespace's end when its slot is reused. */
    for (size_t i = 0; i < TOKEN_COUNTERS; i++) {
        ADD(client->pool->header->tokens[i], counts[i]);
        ADD(client->stripe->tokens[i], counts[i]);
    }
    for (size_t i = 0; i < LATER_TOKEN_COUNTERS; i++) {
        ADD(client->pool->header->later_tokens[i], counts[TOKEN_COUNTERS + i]);
        ADD(client->ns->later_tokens[i], counts[TOKEN_COUNTERS + i]);
    }
    return SHMC_OK;
}

int64_t shmc_share_speed(shmc_client *client, uint32_t nanoseconds) {
    int status = client_ready(client);
    if (status != SHMC_OK)
        return status;
    if (nanoseconds)
        STORE(client->ns->token_nanoseconds, nanoseconds);
    return LOAD(client->ns->token_nanoseconds);
}

/* The namespace's name takes the place of its epoch. So a sighting outlasts a clear, does not pass
 * to the slot's next name, and is not taken for a chunk's ghost. */
static int open_sightings(prefix *p, shmc_client *client, const char *keys, size_t count) {
    int status = client_ready(client);
    return status != SHMC_OK ? status
                             : prefix_open(p, client, keys, count, LOAD(client->ns->later_name));
}

int shmc_note_seen(shmc_client *client, const char *keys, size_t count) {
    prefix p;
    int status = open_sightings(&p, client, keys, count);
    for (size_t i = 0; status == SHMC_OK && i < count; i++) {
        full_key key = prefix_key(&p, i);
        sighting_add(client->pool, &key);
    }
    return status;
}

int64_t shmc_find_last_seen(shmc_client *client, const char *keys, size_t count) {
    prefix p;
    int status = open_sightings(&p, client, keys, count);
    if (status != SHMC_OK)
        return status;
    for (; count; count--) {
        full_key key = prefix_key(&p, count - 1);
        if (sighting_find(client->pool, &key))
            break;
    }
    return (int64_t)count;
}

int64_t shmc_count_evicted(shmc_client *client, const char *keys, size_t count) {
    prefix p;
    int status = prefix_open(&p, client, keys, count, SHMC_ANY_EPOCH);
    if (status != SHMC_OK)
        return status;
    /* Ghosts get overwritten, but a chunk is only ever stored after its parent. So one ghost shows
     * that every earlier key was once present. A chunk behind it is out of reach for that reason.
     */
    size_t evicted = 0;
    for (size_t i = 0; i < count; i++) {
        full_key key = prefix_key(&p, i);
        ghost g;
        if (ghost_find(client->pool, &key, &g) ||
            (evicted && index_find(client->pool, &key, FIND_LIVE).number))
            evicted = i + 1;
    }
    return (int64_t)evicted;
}
