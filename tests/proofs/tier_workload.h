/* Requests that check themselves, and the daemon's side of the ring, for the tiers' proofs. */
#ifndef TIER_WORKLOAD_H
#define TIER_WORKLOAD_H

#include "harness.h"

/* Every part of the request follows from `seed`. Returns its ticket, or 0 if the queue is full. */
uint64_t ask(user *u, uint32_t seed);
/* Takes the oldest request, and fails unless it is whole. Returns its ticket, or 0. */
uint64_t take(shmc_pool *pool);

/* Copies the chunk out as the daemon does, and fails on a wrong byte. Returns its key, or NO_KEY
 * if it has gone. */
test_key write_behind(user *u, uint64_t handle);
/* Deals with up to `most` of the disk tier's commits, and returns how many chunks it copied. It
 * passes over a slot that is not filled only with `skip_unfilled`. */
size_t follow_ring(user *u, size_t most, bool skip_unfilled, test_key *last);

#endif
