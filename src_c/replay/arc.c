/* A simulated adaptive replacement cache (Megiddo and Modha, 2003). As LRU does, it uses a
 * request's blocks from last to first. */
#include <stdlib.h>

#include "pool.h"
#include "replay/block_list.h"
#include "replay/replay.h"

typedef struct {
    block_list once, often, once_ghosts, often_ghosts;
    double target; /* for the length of `once` */
    uint32_t capacity;
} arc_cache;

static bool holds(const arc_cache *cache, const block_node *block) {
    return block->list == &cache->once || block->list == &cache->often;
}

static void evict(arc_cache *cache, bool favour_often) {
    uint32_t once = cache->once.length, often = cache->often.length;
    if (once + often < cache->capacity)
        return;
    bool over = once > cache->target || (favour_often && once == cache->target);
    if (once && (over || !often))
        block_make_newest(&cache->once_ghosts, cache->once.oldest);
    else
        block_make_newest(&cache->often_ghosts, cache->often.oldest);
}

static void admit(arc_cache *cache, block_node *block) {
    uint32_t seen_once = cache->once.length + cache->once_ghosts.length;
    if (seen_once == cache->capacity)
        block_remove(cache->once_ghosts.length ? cache->once_ghosts.oldest : cache->once.oldest);
    else if (seen_once + cache->often.length + cache->often_ghosts.length == 2 * cache->capacity)
        block_remove(cache->often_ghosts.oldest);
    evict(cache, false);
    block_make_newest(&cache->once, block);
}

static void use(arc_cache *cache, block_node *block) {
    double once_ghosts = cache->once_ghosts.length, often_ghosts = cache->often_ghosts.length;
    if (!block->list) {
        admit(cache, block);
        return;
    }
    if (block->list == &cache->once_ghosts) {
        cache->target = MIN(cache->target + MAX(often_ghosts / once_ghosts, 1), cache->capacity);
        evict(cache, false);
    } else if (block->list == &cache->often_ghosts) {
        cache->target = MAX(cache->target - MAX(once_ghosts / often_ghosts, 1), 0);
        evict(cache, true);
    }
    block_make_newest(&cache->often, block);
}

int64_t shmc_replay_arc(const shmc_trace *trace, uint32_t capacity) {
    arc_cache cache = {.capacity = capacity};
    block_node *blocks = calloc(trace->unique_blocks, sizeof *blocks);
    if (!blocks)
        return SHMC_SYSTEM;
    int64_t hits = 0;
    for (size_t i = 0; i < trace->event_count; i++) {
        const uint32_t *request = trace->blocks + trace->events[i].start;
        uint32_t length = trace->events[i].length, prompt = trace->events[i].prompt;
        for (uint32_t depth = 0; depth < prompt && holds(&cache, &blocks[request[depth]]); depth++)
            hits++;
        while (length--)
            use(&cache, &blocks[request[length]]);
    }
    free(blocks);
    return hits;
}
