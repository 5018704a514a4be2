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
} shmc_replay_event;

/* Blocks are numbered from 0, in order of first use. Equal numbers mean equal prefixes. The turns
 * of one conversation have the same `start`, so that its blocks are listed only once. */
typedef struct {
    const uint32_t *blocks;
    uint32_t unique_blocks;
    const shmc_replay_event *events;
    size_t event_count;
} shmc_trace;

/* Turns the ids of a trace file into block numbers, in the order of the requests. Returns the
 * number of unique blocks, or SHMC_SYSTEM. There must be fewer than 2^31 ids. */
int64_t shmc_replay_number(const int64_t *ids, size_t id_count, const shmc_replay_event *requests,
                           size_t request_count, uint32_t *blocks);

/* Each of these returns how many blocks hit, or an error. A request hits its longest cached prefix
 * when it arrives. ARC and the optimum take plain events only. `capacity` is at least 1. */
int64_t shmc_replay_pool(const shmc_trace *trace, shmc_client *client);
int64_t shmc_replay_lru(const shmc_trace *trace, uint32_t capacity);
int64_t shmc_replay_arc(const shmc_trace *trace, uint32_t capacity);
int64_t shmc_replay_optimum(const shmc_trace *trace, uint32_t capacity);

#endif
