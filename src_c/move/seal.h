/* Sealed pools: see move/seal.c. */
#ifndef SHMC_MOVE_SEAL_H
#define SHMC_MOVE_SEAL_H

#include "pool.h"

/* No chunk of a sealed pool gets a child, so `last_child` is free to say that it has no bytes. */
#define GIVEN_UP UINT32_MAX

static inline bool seal_has_given_up(const entry *e) {
    return __atomic_load_n(&e->last_child, __ATOMIC_RELAXED) == GIVEN_UP;
}

/* True of both pools of a move in place. Their free space must not be touched. */
static inline bool pool_may_lack_pages(const shmc_pool *pool) {
    return atomic_load(&pool->header->notes[SHMC_NOTE_STAGE]) != SHMC_STAGE_WHOLE;
}

#endif
