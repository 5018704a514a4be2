/* How far to trust what has been learned, over plain LRU. Needs the writer lock. */
#ifndef SHMC_EVICT_LRU_DUEL_H
#define SHMC_EVICT_LRU_DUEL_H

#include "pool.h"

/* A chunk came back after `age` ticks, and the pool had kept it or had not. */
void lru_duel_record(policy_state *policy, uint32_t age, bool was_kept);
/* Sets policy->trust, for a pool of this many chunks. */
void lru_duel_review(policy_state *policy, uint32_t period, double chunks);

#endif
