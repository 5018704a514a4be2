/* The writer lock, which guards every structural change. */
#ifndef SHMC_SYNC_LOCK_H
#define SHMC_SYNC_LOCK_H

#include "pool.h"

/* Waits for 100 ms at most. On success, whatever a dead holder left half done has been finished. */
bool lock_acquire(shmc_client *client);
void lock_release(shmc_client *client);
/* The lock is not fair. So work that takes it again and again calls this in between, which waits
 * for about a millisecond if a sleeping writer has yet to have its turn. */
void lock_give_way(const shmc_pool *pool);
/* How many times the lock has been taken, modulo 2^LOCK_TURN_BITS. */
uint32_t lock_turn(const shmc_pool *pool);

#endif
