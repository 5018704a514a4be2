/* The pace of a group of chunks under a quota, which is a namespace or a tenant.
 *
 * The policy learns what a chunk is worth at each age, on a scale of the pool's turnover. A small
 * group replaces its chunks in a sliver of that time, so they would all look new. Three things make
 * it behave like a pool of its own size:
 *
 *   1. A store that a quota binds turns over the pages in use, and not the pool's free ones too.
 *   2. The group measures its own turnover, and its chunks' ages are stretched to the pool's scale.
 *   3. If that turnover is too short, its stores hurry the clock. They do so only enough to tell
 * ages apart, unless nothing but quotas' chunks is being replaced. Then nobody else needs the
 * scale.
 *
 * All of this needs the writer lock. */
#ifndef SHMC_EVICT_PACE_H
#define SHMC_EVICT_PACE_H

#include <math.h>

#include "evict/ticks.h"

enum { MODEST_HURRY = 64, MEASUREMENTS_PER_TURNOVER = 2 };

/* The ticks in which the group stores its quota's worth of pages. Until that has been measured, it
 * is taken to be the only one that stores. */
static inline uint32_t pace_turnover(const shmc_pool *pool, const quota_pace *pace,
                                     uint32_t quota) {
    uint64_t alone = (uint64_t)TICKS_PER_TURNOVER * quota / MAX(pool->header->used_pages, quota);
    return pace->turnover ? (uint32_t)pace->turnover : (uint32_t)MAX(alone, 1);
}

/* What the ages of the group's chunks are multiplied by. */
static inline double pace_stretch(const shmc_pool *pool, const quota_pace *pace, uint32_t quota) {
    return MAX((double)TICKS_PER_TURNOVER / pace_turnover(pool, pace, quota), 1);
}

/* Records a store that the quota binds. Returns the pages that it counts as turning over. */
static inline uint32_t pace_store(const shmc_pool *pool, quota_pace *pace, uint32_t quota,
                                  uint32_t pages) {
    if (!pace->pages)
        pace->since = current_tick(pool);
    if (pace->pages && pace->pages >= quota / MEASUREMENTS_PER_TURNOVER) {
        uint64_t ticks = ticks_between(pace->since, current_tick(pool));
        uint32_t turnover = (uint32_t)MIN(MAX(ticks * quota / pace->pages, 1), UINT16_MAX);
        /* The hurry goes half way to what would make the turnover that of a whole pool. */
        double hurry = MAX(pace->hurry, 1) * sqrt((double)TICKS_PER_TURNOVER / turnover);
        *pace = (quota_pace){.since = current_tick(pool),
                             .turnover = (uint16_t)turnover,
                             .hurry = (uint16_t)MIN(hurry, TICKS_PER_TURNOVER)};
    }
    pace->pages += pages;
    uint32_t *in_a_row = &pool->header->tenancy.bound_pages;
    *in_a_row += MIN(pages, UINT32_MAX - *in_a_row);
    pace->hurry = *in_a_row < quota ? MIN(pace->hurry, MODEST_HURRY) : pace->hurry;
    uint64_t room = MAX(pool->header->used_pages, quota);
    return (uint32_t)(pace->hurry ? MIN(room, (uint64_t)quota * TICKS_PER_TURNOVER / pace->hurry)
                                  : room);
}

/* Records a store that no quota binds. */
static inline void pace_store_freely(const shmc_pool *pool) {
    pool->header->tenancy.bound_pages = 0;
}

#endif
