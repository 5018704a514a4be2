/* A trace's requests, sent to a real pool as an engine's connector sends them. Chunks are empty. */
#include <stdlib.h>
#include <string.h>

#include "pool.h"
#include "replay/replay.h"

/* Returns how many blocks hit, or an error. */
static int64_t send_event(shmc_client *client, const char *keys, const shmc_value *values,
                          size_t length, shmc_usage usage) {
    int64_t found = 0;
    if (usage < SHMC_ENDED) {
        found = shmc_mark_prefix(client, keys, length, 0, usage);
        if (found < 0 || (size_t)found == length)
            return found;
        if (usage == SHMC_IN_USE && !shmc_has_room(client, (length - (size_t)found) * SHMC_PAGE))
            return found;
    }
    shmc_prefix_store store;
    int status = shmc_store_begin(client, keys, length, 0, SHMC_ANY_EPOCH, usage, &store);
    if (status != SHMC_OK)
        return status;
    store.start = store.present;
    int64_t stored = shmc_store_values(client, &store, values, length - store.start);
    return stored < 0 ? stored : found;
}

int64_t shmc_replay_pool(const shmc_trace *trace, shmc_client *client) {
    size_t longest = 1;
    for (size_t i = 0; i < trace->event_count; i++)
        longest = MAX(longest, trace->events[i].length);
    shmc_key *keys = calloc(longest, sizeof *keys);
    shmc_value *empty_values = calloc(longest, sizeof *empty_values);
    int64_t hits = keys && empty_values ? 0 : SHMC_SYSTEM;
    for (size_t i = 0; hits >= 0 && i < trace->event_count; i++) {
        shmc_replay_event event = trace->events[i];
        for (size_t depth = 0; depth < event.length; depth++) {
            uint64_t block = trace->blocks[event.start + depth];
            keys[depth].length = sizeof block;
            memcpy(keys[depth].bytes, &block, sizeof block);
        }
        int64_t found =
            send_event(client, (const char *)keys, empty_values, event.length, event.usage);
        hits = found < 0 ? found : hits + found;
    }
    free(keys);
    free(empty_values);
    return hits;
}
