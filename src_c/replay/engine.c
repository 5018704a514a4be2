/* A trace's requests, sent to a real pool as an engine's connector sends them. Chunks are empty. */
#include <stdlib.h>
#include <string.h>

#include "pool.h"
#include "replay/replay.h"
#include "table/index.h"

/* As in the vLLM connector, a full pool takes a tail only after a chain of so many chunks. */
enum { CHAIN_FOR_TAIL_IN_FULL_POOL = 16 };

typedef struct {
    const shmc_trace *trace;
    shmc_client *client;
    shmc_key *keys; /* those of the current event's blocks, and room for its tail's */
    const shmc_value *empty_values;
    uint64_t tail_tokens;
} replayed_engine;

static shmc_key key_of_tail(uint32_t tail) {
    shmc_key key = {.length = SHMC_KEY};
    memcpy(key.bytes, TAIL_MARK, sizeof TAIL_MARK - 1);
    memcpy(key.bytes + sizeof TAIL_MARK - 1, &tail, sizeof tail);
    return key;
}

static bool has_room(const replayed_engine *engine, size_t chunks) {
    return shmc_has_room(engine->client, chunks * SHMC_PAGE);
}

/* Stores what is missing of the first `length` keys, unless one before `start` is. Returns how many
 * leading keys are then present, or an error. */
static int64_t store(const replayed_engine *engine, size_t start, size_t length, shmc_usage usage) {
    shmc_prefix_store prefix;
    int status = shmc_store_begin(engine->client, (const char *)engine->keys, length, start,
                                  SHMC_ANY_EPOCH, usage, &prefix);
    if (status != SHMC_OK)
        return status;
    prefix.start = MAX(start, prefix.present);
    return shmc_store_values(engine->client, &prefix, engine->empty_values, length - prefix.start);
}

/* Returns how many blocks hit, or an error. */
static int64_t arrive(replayed_engine *engine, shmc_replay_event event) {
    int64_t found =
        shmc_mark_prefix(engine->client, (const char *)engine->keys, event.prompt, 0, event.usage);
    if (event.resumed && found == engine->trace->tails[event.resumed].depth) {
        shmc_key key = key_of_tail(event.resumed);
        if (shmc_find_prefix(engine->client, (const char *)&key, 1) == 1) {
            shmc_mark_prefix(engine->client, (const char *)&key, 1, 0, SHMC_PLAIN);
            engine->tail_tokens += engine->trace->tails[event.resumed].tokens;
        }
    }
    return found;
}

/* Stores a request that has ended, unless it `is_stored`, and then its tail. The tail that it
 * resumed from is discarded once the pool has more. Returns an error, or 0 or more. */
static int64_t finish(replayed_engine *engine, shmc_replay_event event, bool is_stored) {
    bool tail_pays = event.tail;
    if (tail_pays && event.length < CHAIN_FOR_TAIL_IN_FULL_POOL) {
        int64_t found = shmc_find_prefix(engine->client, (const char *)engine->keys, event.length);
        tail_pays = found >= 0 && has_room(engine, event.length - (size_t)found + 1);
    }
    int64_t present = is_stored ? event.length : store(engine, 0, event.length, event.usage);
    if (tail_pays && present == event.length) {
        engine->keys[event.length] = key_of_tail(event.tail);
        present = store(engine, event.length, event.length + 1, SHMC_PLAIN);
    }
    if (event.resumed && present > engine->trace->tails[event.resumed].depth) {
        shmc_key key = key_of_tail(event.resumed);
        shmc_discard(engine->client, (const char *)key.bytes, key.length);
    }
    return present;
}

/* Returns how many blocks hit, or an error. */
static int64_t send_event(replayed_engine *engine, shmc_replay_event event) {
    int64_t found = event.usage < SHMC_ENDED ? arrive(engine, event) : 0, status = 0;
    if (found < 0)
        return found;
    size_t missing = event.length - (size_t)found;
    if (event.usage != SHMC_IN_USE)
        status = finish(engine, event, !missing);
    else if (missing && has_room(engine, missing))
        status = store(engine, 0, event.length, SHMC_IN_USE);
    return status < 0 ? status : found;
}

int64_t shmc_replay_pool(const shmc_trace *trace, shmc_client *client, uint64_t *tail_tokens) {
    size_t longest = 1;
    for (size_t i = 0; i < trace->event_count; i++)
        longest = MAX(longest, (size_t)trace->events[i].length + 1);
    shmc_key *keys = calloc(longest, sizeof *keys);
    shmc_value *empty_values = calloc(longest, sizeof *empty_values);
    replayed_engine engine = {trace, client, keys, empty_values, 0};
    int64_t hits = keys && empty_values ? 0 : SHMC_SYSTEM;
    for (size_t i = 0; hits >= 0 && i < trace->event_count; i++) {
        shmc_replay_event event = trace->events[i];
        for (size_t depth = 0; depth < event.length; depth++) {
            uint64_t block = trace->blocks[event.start + depth];
            keys[depth] = (shmc_key){.length = sizeof block};
            memcpy(keys[depth].bytes, &block, sizeof block);
        }
        int64_t found = send_event(&engine, event);
        hits = found < 0 ? found : hits + found;
    }
    *tail_tokens += engine.tail_tokens;
    free(keys);
    free(empty_values);
    return hits;
}
