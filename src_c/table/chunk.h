/* The structural changes: a chunk is added, removed, or given a new parent. Each is one step of
 * the redo record, and needs the writer lock. */
#ifndef SHMC_TABLE_CHUNK_H
#define SHMC_TABLE_CHUNK_H

#include "evict/policy.h"
#include "table/index.h"

/* A chunk that is to be stored. */
typedef struct {
    full_key key;
    uint32_t nbytes;
    const char *label;
    uint32_t parent;
    uint32_t slab;
    request_info request;
    uint64_t now;
    uint64_t tenant;
    uint32_t born;
    uint32_t room; /* the pages within which it competes, which slab_make_room sets */
} new_chunk;

bool chunk_has_spare_entry(const shmc_pool *pool);
/* Adds the chunk as WRITING, in the gap that follows the entry `after`, and in this free slot of
 * the index. */
found_entry chunk_add(shmc_client *client, const new_chunk *chunk, uint32_t after, uint32_t slot);
/* Removes the chunk, or returns false if it is not evictable. */
bool chunk_evict(const shmc_pool *pool, uint32_t number, uint64_t now);
/* Finishes a removal whose author died. */
void chunk_finish_removal(const shmc_pool *pool);

/* Links a chunk whose parent was evicted to that parent, which has been stored again. */
void chunk_adopt(const shmc_pool *pool, uint32_t number, uint32_t parent);
/* Cuts the link to its parent, if it has one, so that it no longer keeps its prefix alive. */
void chunk_disown(const shmc_pool *pool, uint32_t number);

#endif
