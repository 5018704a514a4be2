/* A client that does everything at random, and fails on the first wrong byte. */
#ifndef WORKLOAD_H
#define WORKLOAD_H

#include "harness.h"

typedef struct {
    _Atomic uint64_t operations, stores, reads, expired;
} progress;

typedef struct {
    shmc_pool *pool;
    progress *done;
    bool leaks;   /* it leaks pins and leases, and asks for half of its pins for 1 ms */
    bool dawdles; /* it sometimes reads long after it has pinned */
    bool damaged; /* the pool is, so any answer will do */
    user user;
} worker;

/* False if the pool has no place for it just now. */
bool worker_start(worker *w, uint64_t seed);
void worker_act(worker *w);

#endif
