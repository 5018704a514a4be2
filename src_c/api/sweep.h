/* The sweep is a cursor over the entries. It cleans up what no client will come back for. */
#ifndef SHMC_API_SWEEP_H
#define SHMC_API_SWEEP_H

#include "table/index.h"

/* Visits a few entries, and needs the lock. Each store calls it, so that a pool needs no daemon. */
void sweep_a_little(const shmc_pool *pool, uint64_t now);
/* Takes the lock and frees a chunk that the caller has just hidden. If the chunk is pinned or the
 * lock is stuck, a later sweep frees it. */
void sweep_hidden(shmc_client *client, found_entry hidden);

#endif
