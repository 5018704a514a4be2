/* The sweep: a hand over the entries that finds what nobody else will come back for. */
#ifndef SHMC_API_SWEEP_H
#define SHMC_API_SWEEP_H

#include "table/index.h"

/* Under the lock. Each store does a little, so that a pool needs no daemon. */
void sweep_a_little(const shmc_pool *pool, uint64_t now);
/* Without the lock. Frees a chunk that the caller has just hidden. If it is pinned or the lock
 * is stuck, a later sweep does. */
void sweep_hidden(shmc_client *client, found_entry hidden);

#endif
