/* What the policy has learned: the worth of a chunk, by its kind and age. Needs the writer lock.
 * Times and ages are in ticks. */
#ifndef SHMC_EVICT_HIT_DENSITY_H
#define SHMC_EVICT_HIT_DENSITY_H

#include "pool.h"

/* These add a chunk or ghost that was last used at `used` to the population, and take it out. */
void hit_density_track(const shmc_pool *pool, uint8_t kind, uint32_t used);
void hit_density_forget(const shmc_pool *pool, uint8_t kind, uint32_t used);
/* Records that a chunk or a ghost was used again after `age`. */
void hit_density_reuse(const shmc_pool *pool, uint8_t kind, uint32_t age);
/* Must be called for each store. It recomputes the values about once a period. */
void hit_density_time_passed(const shmc_pool *pool, uint32_t before, uint32_t after);
void hit_density_update(const shmc_pool *pool);
double hit_density_value(const shmc_pool *pool, uint8_t kind, uint32_t age);

#endif
