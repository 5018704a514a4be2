/* The writer lock, which guards every structural change. */
#ifndef SHMC_SYNC_LOCK_H
#define SHMC_SYNC_LOCK_H

#include "pool.h"

/* Waits for 100 ms at most. On success, whatever a dead holder left half done has been finished. */
bool lock_acquire(shmc_client *client);
void lock_release(shmc_client *client);
/* How many times the lock has been taken, modulo 2^LOCK_TURN_BITS. */
uint32_t lock_turn(const shmc_pool *pool);

#endif
