/* Which parts of the data area may hold bytes that no chunk owns any more. Erasure (api/erase.c)
 * visits only those, so its cost follows what was freed and not the size of the pool.
 *
 * The data area is cut into at most REGIONS regions of equal size, and each has a bit. The bit is
 * set before the bytes are given up, so a crash can only leave too many bits set. */
#ifndef SHMC_ALLOC_DIRT_H
#define SHMC_ALLOC_DIRT_H

#include "pool.h"

static inline uint32_t region_of(const shmc_pool *pool, uint32_t page) {
    return page >> pool->region_shift;
}

/* The first page of the region, or the end of the pool if that comes first. */
static inline uint32_t region_start(const shmc_pool *pool, uint32_t region) {
    return (uint32_t)MIN((uint64_t)region << pool->region_shift, pool->capacity);
}

static inline bool region_is_in(const region_set *set, uint32_t region) {
    return LOAD(set->words[region / 64]) >> region % 64 & 1;
}

static inline void region_add(region_set *set, uint32_t region) {
    if (!region_is_in(set, region))
        atomic_fetch_or(&set->words[region / 64], UINT64_C(1) << region % 64);
}

static inline void region_remove(region_set *set, uint32_t region) {
    atomic_fetch_and(&set->words[region / 64], ~(UINT64_C(1) << region % 64));
}

/* Marks the regions that these pages touch. Takes no lock. */
static inline void dirt_mark(const shmc_pool *pool, uint32_t page, uint32_t pages) {
    uint32_t end = (uint32_t)MIN((uint64_t)page + pages, pool->capacity);
    for (uint32_t region = region_of(pool, page); region_start(pool, region) < end; region++)
        region_add(&pool->header->erasure.dirty, region);
}

/* Each holder of the writer lock calls this with its turn. Clients before version 0.3 mark
 * nothing, and do not record their turns. So after a turn that is not recorded, everything counts
 * as dirty. This is fooled only if such clients take a multiple of 2^LOCK_TURN_BITS turns in a row.
 * Returns whether one of them has had the lock. */
static inline bool dirt_note_turn(const shmc_pool *pool, uint32_t turn) {
    pool_header *header = pool->header;
    bool was_missed = (LOAD(header->marking_turn) + 1) % (1u << LOCK_TURN_BITS) != turn;
    if (was_missed) {
        uint32_t last = region_of(pool, pool->capacity - 1);
        for (uint32_t word = 0; word <= last / 64; word++) {
            uint64_t all = word < last / 64 ? UINT64_MAX : UINT64_MAX >> (63 - last % 64);
            if (LOAD(header->erasure.dirty.words[word]) != all)
                atomic_store(&header->erasure.dirty.words[word], all);
        }
    }
    atomic_store_explicit(&header->marking_turn, turn, memory_order_release);
    return was_missed;
}

#endif
