/* The clock, which chooses the next chunk to evict. All of it needs the writer lock.
 *
 * A request can use only a leading run of its chunks, so only leaves, which are chunks with no
 * child, are evicted. The rings hold nothing but leaves, which bounds the search however long the
 * prefixes are. A ring's hand offers each leaf that it passes to a short list of candidates, and
 * the lowest score there is evicted. Stores use their slab class's ring; a namespace or a tenant
 * over its quota uses its own. */
#ifndef SHMC_EVICT_CLOCK_H
#define SHMC_EVICT_CLOCK_H

#include "sync/journal.h"

void clock_list_leaf(step *s, uint32_t number);
void clock_unlist_leaf(step *s, uint32_t number);
/* The ring of the entry's slab class, of its namespace or of its tenant, which may be NULL. */
leaf_ring *clock_ring_of(const shmc_pool *pool, const entry *e, ring_id id);

/* Moves the hand on without choosing a victim. A store that finds room calls this. */
void clock_advance(const shmc_pool *pool, leaf_ring *ring, ring_id id);
/* The ring's best victim other than `spared`, or NONE. `stretch` is as for policy_score. */
uint32_t clock_victim(const shmc_pool *pool, leaf_ring *ring, ring_id id, uint32_t spared,
                      double stretch, uint64_t now);

/* The victims that one batch of stores has taken in a row from the end of one prefix. */
typedef struct {
    uint32_t next; /* the parent of the last victim */
    uint32_t length;
    double score; /* of the last victim */
} victim_run;

/* As clock_victim for a slab class's ring, but goes on along the run without a search for as long
 * as its chunks are no more valuable. A run starts as zeros. */
uint32_t clock_next_victim(const shmc_pool *pool, leaf_ring *ring, victim_run *run, uint32_t spared,
                           uint64_t now);
/* Makes a chunk a candidate ahead of the hand, if it may be evicted. */
void clock_offer(const shmc_pool *pool, uint32_t number, uint64_t now);
/* If the chunk's parent has gone, makes it the first to be evicted, until it is used again. */
void clock_note_if_stranded(const shmc_pool *pool, uint32_t number, uint64_t now);

#endif
