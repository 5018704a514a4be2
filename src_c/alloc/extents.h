/* Where chunks lie. They are linked in address order, in a circle through ORIGIN. A gap is just
 * the distance from one chunk to the next, so freed neighbours merge by themselves. Each chunk
 * with a gap after it is listed in a bin for gaps of about that size. */
#ifndef SHMC_ALLOC_EXTENTS_H
#define SHMC_ALLOC_EXTENTS_H

#include "sync/journal.h"

void extent_format(const shmc_pool *pool);
/* The first page after the chunk. */
uint32_t extent_end(const shmc_pool *pool, uint32_t number);
/* The first page of the chunk; for ORIGIN, which closes the circle, the end of the pool. */
uint32_t extent_start(const shmc_pool *pool, uint32_t number);
uint32_t extent_gap_after(const shmc_pool *pool, uint32_t number);
uint32_t extent_bin(uint32_t pages);
/* A chunk followed by a gap of at least `pages`, and close to the smallest such; or NONE. */
uint32_t extent_find(const shmc_pool *pool, uint32_t pages);
/* The entry's page, which is extent_end(after), and its size must be set already. */
void extent_insert(step *s, uint32_t number, uint32_t after);
void extent_remove(step *s, uint32_t number);
/* Places the chunk at the start of the gap before it, which joins the gap after it. */
void extent_move_down(step *s, uint32_t number);

#endif
