/* A client's will: a word that the kernel marks at once if the thread that has signed it dies. */
#ifndef SHMC_SYNC_ROBUST_FUTEX_H
#define SHMC_SYNC_ROBUST_FUTEX_H

#include "pool.h"

/* False if another of the client's threads has signed it, whether that one lives or not. */
bool will_sign(shmc_client *client);
void will_revoke(shmc_client *client);
/* Did a thread of this client die with the will signed? Then none can sign it again. */
bool will_is_executed(const shmc_pool *pool, uint64_t id);

#endif
