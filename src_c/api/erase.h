/* Erasure: zeroing the bytes that cleared and deleted chunks leave behind. */
#ifndef SHMC_API_ERASE_H
#define SHMC_API_ERASE_H

#include "pool.h"

/* Has the bytes of every chunk that is hidden or gone by now erased. Takes no lock. */
static inline void erase_request(const shmc_pool *pool) {
    atomic_fetch_add(&pool->header->erasure.requests, 1);
}

/* At most this many bytes are left to erase. Takes no lock. */
uint64_t erase_bytes_left(const shmc_pool *pool);

#endif
