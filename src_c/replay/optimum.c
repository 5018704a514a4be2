/* Belady's rule: evict the block whose next use is furthest off, and of those the deepest. The
 * cache must store each request on arrival, even one that it knows will never return.
 *
 * Each request has a queue of the cached blocks that it will be the next to use, and a heap orders
 * the requests. A block that joins a queue later is nearer the start of the prompt. */
#include <stdlib.h>

#include "pool.h"
#include "replay/replay.h"

/* Blocks are given by their number plus one, so that 0 means none. */
typedef struct {
    uint32_t front, back;
} block_queue;

/* Neighbouring blocks of one event that are next used by the same event. A conversation's turn is
 * one run, however long its history is. */
typedef struct {
    uint32_t length, next_use;
} block_run;

typedef struct {
    block_run *runs; /* a stack, with the first event's last blocks on top */
    size_t run_count, run_room;
    uint32_t *behind;    /* for each block, the next in its queue */
    block_queue *queues; /* one for each event */
    uint32_t *heap;      /* the events whose queues are not empty, latest first */
    bool *is_cached;
    size_t heap_size;
} belady;

static void heap_push(belady *cache, uint32_t event) {
    size_t hole = cache->heap_size++;
    for (; hole && cache->heap[(hole - 1) / 2] < event; hole = (hole - 1) / 2)
        cache->heap[hole] = cache->heap[(hole - 1) / 2];
    cache->heap[hole] = event;
}

static void heap_pop(belady *cache) {
    uint32_t *heap = cache->heap, last = heap[--cache->heap_size];
    size_t hole = 0;
    for (size_t child = 1; child < cache->heap_size; hole = child, child = 2 * hole + 1) {
        child += child + 1 < cache->heap_size && heap[child + 1] > heap[child];
        if (heap[child] <= last)
            break;
        heap[hole] = heap[child];
    }
    heap[hole] = last;
}

static void keep(belady *cache, uint32_t block, uint32_t next_use) {
    block_queue *queue = &cache->queues[next_use];
    if (queue->front) {
        cache->behind[queue->back - 1] = block + 1;
    } else {
        queue->front = block + 1;
        heap_push(cache, next_use);
    }
    queue->back = block + 1;
    cache->behind[block] = 0;
    cache->is_cached[block] = true;
}

/* Events that are past stay in the heap, but below every event that has a cached block. */
static void evict(belady *cache) {
    block_queue *queue = &cache->queues[cache->heap[0]];
    cache->is_cached[queue->front - 1] = false;
    queue->front = cache->behind[queue->front - 1];
    if (!queue->front)
        heap_pop(cache);
}

static bool push_run(belady *cache, uint32_t next_use) {
    if (cache->run_count == cache->run_room) {
        cache->run_room = 2 * cache->run_room + 1024;
        block_run *larger = realloc(cache->runs, cache->run_room * sizeof *larger);
        if (!larger)
            return false;
        cache->runs = larger;
    }
    cache->runs[cache->run_count++] = (block_run){0, next_use};
    return true;
}

/* A block that is never used again gets the event after the last. */
static bool find_next_uses(belady *cache, const shmc_trace *trace) {
    uint32_t *upcoming = cache->behind; /* borrowed, as no queue exists yet */
    for (uint32_t block = 0; block < trace->unique_blocks; block++)
        upcoming[block] = (uint32_t)trace->event_count;
    for (size_t i = trace->event_count; i-- > 0;) {
        shmc_replay_event event = trace->events[i];
        for (uint32_t depth = 0; depth < event.length; depth++) {
            uint32_t *next_use = &upcoming[trace->blocks[event.start + depth]];
            bool continues = depth && cache->runs[cache->run_count - 1].next_use == *next_use;
            if (!continues && !push_run(cache, *next_use))
                return false;
            cache->runs[cache->run_count - 1].length++;
            *next_use = (uint32_t)i;
        }
    }
    return true;
}

static int64_t simulate(belady *cache, const shmc_trace *trace, uint32_t capacity) {
    if (!find_next_uses(cache, trace))
        return SHMC_SYSTEM;
    int64_t hits = 0;
    uint32_t cached = 0;
    for (size_t i = 0; i < trace->event_count; i++) {
        shmc_replay_event event = trace->events[i];
        const uint32_t *request = trace->blocks + event.start;
        uint32_t found = 0, stored = MIN(event.length, capacity);
        while (found < stored && cache->is_cached[request[found]])
            found++;
        hits += MIN(found, event.prompt);
        for (cached += stored - found; cached > capacity; cached--)
            evict(cache);
        for (uint32_t depth = event.length; depth;)
            for (block_run run = cache->runs[--cache->run_count]; run.length; run.length--)
                if (--depth < stored)
                    keep(cache, request[depth], run.next_use);
    }
    return hits;
}

int64_t shmc_replay_optimum(const shmc_trace *trace, uint32_t capacity) {
    belady cache = {.behind = calloc(trace->unique_blocks, sizeof(uint32_t)),
                    .queues = calloc(trace->event_count + 1, sizeof(block_queue)),
                    .heap = calloc(trace->event_count + 1, sizeof(uint32_t)),
                    .is_cached = calloc(trace->unique_blocks, sizeof(bool))};
    bool allocated = cache.behind && cache.queues && cache.heap && cache.is_cached;
    int64_t hits = allocated ? simulate(&cache, trace, capacity) : SHMC_SYSTEM;
    free(cache.runs);
    free(cache.behind);
    free(cache.queues);
    free(cache.heap);
    free(cache.is_cached);
    return hits;
}
