/* A simulated LRU cache. It uses a request's blocks from last to first, so that a block is never
 * evicted before those that depend on it.
 *
 * Given arrivals and ends, it has the pool's advantage: what only a running request needs is
 * evicted first, and a request is stored when it ends, or on arrival if there is free room. */
#include <stdbool.h>
#include <stdlib.h>

#include "replay/block_list.h"
#include "replay/replay.h"

typedef struct lru_block {
    block_node node;
    struct lru_block *parent;
    uint32_t cached_children;
} lru_block;

typedef struct {
    lru_block *blocks;
    block_list order;
    uint32_t capacity;
} lru_cache;

static void store(lru_cache *cache, const uint32_t *request, uint32_t length) {
    while (length--) {
        lru_block *block = &cache->blocks[request[length]];
        if (!block->node.list && length) {
            block->parent = &cache->blocks[request[length - 1]];
            block->parent->cached_children++;
        }
        block_make_newest(&cache->order, &block->node);
    }
    while (cache->order.length > cache->capacity) {
        lru_block *victim = (lru_block *)cache->order.oldest;
        block_remove(&victim->node);
        if (victim->parent)
            victim->parent->cached_children--;
    }
}

/* Puts the end of a cached prefix first in line, as far back as no other prefix depends on it. */
static void demote(lru_cache *cache, const uint32_t *request, uint32_t length) {
    uint32_t shared = length;
    while (shared && cache->blocks[request[shared - 1]].cached_children == (shared < length))
        shared--;
    for (uint32_t i = shared; i < length; i++)
        block_make_oldest(&cache->order, &cache->blocks[request[i]].node);
}

int64_t shmc_replay_lru(const shmc_trace *trace, uint32_t capacity) {
    lru_cache cache = {calloc(trace->unique_blocks, sizeof(lru_block)), .capacity = capacity};
    if (!cache.blocks)
        return SHMC_SYSTEM;
    int64_t hits = 0;
    for (size_t i = 0; i < trace->event_count; i++) {
        shmc_replay_event event = trace->events[i];
        const uint32_t *request = trace->blocks + event.start;
        uint32_t found = 0;
        while (event.usage < SHMC_ENDED && found < event.length &&
               cache.blocks[request[found]].node.list)
            found++;
        hits += found < event.prompt ? found : event.prompt;
        bool has_room = cache.order.length + (event.length - found) <= capacity;
        uint32_t stored = event.usage != SHMC_IN_USE || has_room ? event.length : found;
        store(&cache, request, stored);
        if (event.usage == SHMC_IN_USE)
            demote(&cache, request, stored);
    }
    free(cache.blocks);
    return hits;
}
