/* Windows: runs of neighbouring chunks that are cleared to make room for a chunk of another size.
 * The search starts at the frontier, which moves round the pool. Needs the writer lock. */
#ifndef SHMC_ALLOC_WINDOW_H
#define SHMC_ALLOC_WINDOW_H

#include "table/chunk.h"

/* The chunks after the entry `after`, up to and including `last`, with the gaps around them. */
typedef struct {
    uint32_t after, last;
    bool usable;
    bool is_partial; /* it is one chunk, too small for the newcomer, whose eviction frees others */
    bool has_retained; /* it would evict a chunk that is retained */
    double score;      /* the mean over its pages, where a gap scores nothing */
    uint32_t youngest; /* the least age among the chunks that it would evict */
} window;

/* Looks at the window for this chunk that starts at the frontier, and moves the frontier past it.
 */
window window_next(const shmc_pool *pool, const new_chunk *chunk);
/* Evicts the window's chunks, or moves them aside, and leaves the frontier at the gap. It stops
 * early if a reader has pinned one of them since. */
void window_clear(const shmc_pool *pool, const new_chunk *chunk, const window *w);

#endif
