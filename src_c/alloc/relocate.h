/* Moving a chunk's bytes, so that one small chunk that must stay does not keep a large one out. */
#ifndef SHMC_ALLOC_RELOCATE_H
#define SHMC_ALLOC_RELOCATE_H

#include "pool.h"

/* Is the chunk committed, and is nobody reading it? A lease does not prevent a move. */
bool relocate_is_possible(const shmc_pool *pool, const entry *e, uint64_t word);
/* Moves the chunk to the start of the gap before it. Returns false if that is no longer possible.
 * Needs the writer lock. */
bool relocate_down(const shmc_pool *pool, uint32_t number);

#endif
