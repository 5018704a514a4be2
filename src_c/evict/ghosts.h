/* Ghosts: what is remembered of evicted chunks, so that the policy also learns from requests that
 * come back too late. The table is direct-mapped, so a new ghost may overwrite another. */
#ifndef SHMC_EVICT_GHOSTS_H
#define SHMC_EVICT_GHOSTS_H

#include "table/index.h"

typedef struct {
    uint32_t used; /* the tick of the chunk's last use */
    uint8_t kind;
    bool was_in_use; /* a running request held its own copy when it was evicted */
} ghost;

/* Starts to load the key's slot into the CPU's cache. */
void ghost_prefetch(const shmc_pool *pool, const full_key *key);
/* Finds the key's ghost, unless it is too old to learn from. Takes no lock. */
bool ghost_find(const shmc_pool *pool, const full_key *key, ghost *found);

/* These need the writer lock. The caller has already counted a new ghost in the population. */
void ghost_add(const shmc_pool *pool, const full_key *key, ghost added);
/* Removes whichever ghost is in the key's slot, and takes it out of the population. */
void ghost_remove(const shmc_pool *pool, const full_key *key);

/* A sighting says that a request has had a key, so that stats can tell new tokens from others. It
 * lasts as long as a ghost, in a slot that no ghost needs. Neither call takes the lock. */
void sighting_add(const shmc_pool *pool, const full_key *key);
bool sighting_find(const shmc_pool *pool, const full_key *key);

#endif
