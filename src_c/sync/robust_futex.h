/* A client's will: a word that the kernel marks at once if the thread that has signed it dies. */
#ifndef SHMC_SYNC_ROBUST_FUTEX_H
#define SHMC_SYNC_ROBUST_FUTEX_H

#include "pool.h"

/* False if another of the client's threads has signed it, whether that one lives or not. */
bool robust_futex_arm(shmc_client *client);
void robust_futex_disarm(shmc_client *client);
/* Did a thread of this client die with the will signed? Then none can sign it again. */
bool robust_futex_owner_died(const shmc_pool *pool, uint64_t id);

#endif
