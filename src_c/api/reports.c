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
    uint64_t counts[TOKEN_COUNTERS];
    memcpy(counts, tokens, sizeof counts);
    /* The header keeps its own totals, because a namespace's end when its slot is reused. */
    for (size_t i = 0; i < TOKEN_COUNTERS; i++) {
        ADD(client->pool->header->tokens[i], counts[i]);
        ADD(client->stripe->tokens[i], counts[i]);
    }
    return SHMC_OK;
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
