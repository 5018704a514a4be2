/* The policy's time, which passes as bytes are stored. A turnover is the time in which one pool's
 * worth of bytes is stored. Statistics are kept for each period, which is a 32nd of a turnover. */
#ifndef SHMC_EVICT_TICKS_H
#define SHMC_EVICT_TICKS_H

#include "pool.h"

enum { TICKS_PER_PERIOD = 128, TICKS_PER_TURNOVER = 32 * TICKS_PER_PERIOD };

static inline uint32_t current_tick(const shmc_pool *pool) { return LOAD(pool->policy->tick); }

/* A hit takes no lock, so `earlier` may in fact be a little later. That counts as no time. */
static inline uint32_t ticks_between(uint32_t earlier, uint32_t later) {
    return later - earlier > UINT32_MAX - TICKS_PER_TURNOVER ? 0 : later - earlier;
}

#endif
