/* A word in each client's slot that the kernel marks at once if the thread that armed it dies. */
#ifndef SHMC_SYNC_ROBUST_FUTEX_H
#define SHMC_SYNC_ROBUST_FUTEX_H

#include "pool.h"

/* Returns false if another of the client's threads has armed it, even if that thread has died. */
bool robust_futex_arm(shmc_client *client);
void robust_futex_disarm(shmc_client *client);
/* Did a thread of this client die with the futex armed? If so, no thread can arm it again. */
bool robust_futex_owner_died(const shmc_pool *pool, uint64_t id);

#endif
