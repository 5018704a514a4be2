/* The inner loops of `shmcache replay`, which runs a trace through a real pool and through
 * simulated caches. Like shmcache.h, this file is handed to cffi. */
#ifndef SHMC_REPLAY_REPLAY_H
#define SHMC_REPLAY_REPLAY_H

#include "api/chunks.h"

/* Something that happens to the request whose blocks are `blocks[start]` and the `length` - 1
 * that follow. SHMC_IN_USE is its arrival, and the two ended usages are its end. SHMC_PLAIN is a
 * request that arrives and is stored in the same instant. */
typedef struct {
    uint64_t start;
    uint32_t length;
    uint32_t usage;
    uint32_t prompt;  /* the leading blocks that can hit; the others are its answer's */
    uint32_t tail;    /* the tail that it leaves, as an index of `tails`, or 0 */
    uint32_t resumed; /* the earlier request's tail that its prompt holds, or 0 */
} shmc_replay_event;

/* The tokens that a request had computed after its `depth` full blocks, when it ended. */
typedef struct {
    uint32_t depth;
    uint32_t tokens;
} shmc_replay_tail;

/* Blocks are numbered from 0, in order of first use. Equal numbers mean equal prefixes. The turns
 * of one conversation have the same `start`, so that its blocks are listed only once. */
typedef struct {
    const uint32_t *blocks;
    uint32_t unique_blocks;
    const shmc_replay_event *events;
    size_t event_count;
    const shmc_replay_tail *tails;
} shmc_trace;

/* Turns the ids of a trace file into block numbers, in the order of the requests. Returns the
 * number of unique blocks, or SHMC_SYSTEM. There must be fewer than 2^31 ids. */
int64_t shmc_replay_number(const int64_t *ids, size_t id_count, const shmc_replay_event *requests,
                           size_t request_count, uint32_t *blocks);

/* Each of these returns how many blocks hit, or an error. A request hits its longest cached prefix
 * when it arrives. ARC and the optimum take plain events only. `capacity` is at least 1. Only the
 * pool keeps tails, and it adds the tokens of those that hit to `*tail_tokens`. */
int64_t shmc_replay_pool(const shmc_trace *trace, shmc_client *client, uint64_t *tail_tokens);
int64_t shmc_replay_lru(const shmc_trace *trace, uint32_t capacity);
int64_t shmc_replay_arc(const shmc_trace *trace, uint32_t capacity);
int64_t shmc_replay_optimum(const shmc_trace *trace, uint32_t capacity);

#endif
