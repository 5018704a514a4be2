/* A move is an eviction that is taken back. The entry goes to DYING with a new generation, so every
 * reader of the old place fails its check (rule 1). The chunk is given its new place, and the entry
 * returns to LIVE. In between, readers miss it. If the mover dies there, the next holder of the
 * lock finishes the removal as usual, so clients that know nothing of moves need no change. */
#include "alloc/relocate.h"

#include <string.h>

#include "alloc/dirt.h"
#include "alloc/extents.h"
#include "table/entry.h"

/* Children and the tiers know a chunk by the low 32 bits of its generation. A move therefore keeps
 * those, and counts in the bits above them. */
#define ONE_MOVE (UINT64_C(1) << (GENERATION_SHIFT + 32))

bool relocate_is_possible(const shmc_pool *pool, const entry *e, uint64_t word) {
    /* The count must not wrap, or a stalled reader could meet its old generation again. */
    bool count_is_full = word + ONE_MOVE < word;
    return !entry_is_garbage(pool, e, word) && !pins_of(word) && !count_is_full;
}

static uint8_t *bytes_at(const shmc_pool *pool, uint32_t page) {
    return pool->base + pool->data_offset + (uint64_t)page * SHMC_PAGE;
}

bool relocate_down(const shmc_pool *pool, uint32_t number) {
    ASSERT(writer_lock_is_taken(pool));
    entry *e = entry_at(pool, number);
    uint32_t from = LOAD(e->page), to = extent_end(pool, e->address.prev);
    uint32_t nbytes = LOAD(e->nbytes), pages = pages_for(nbytes);
    uint64_t word = atomic_load(&e->word);
    if (to >= from)
        return true;
    if (!relocate_is_possible(pool, e, word) || (uint64_t)from + pages > pool->capacity)
        return false;

    dirt_mark(pool, to, from - to + pages);
    /* A copy that leaves the old bytes intact is made first, while readers can still use them. */
    bool overlaps = from - to < pages;
    if (!overlaps)
        memcpy(bytes_at(pool, to), bytes_at(pool, from), nbytes);
    atomic_store(&pool->header->removing, number);
    if (!entry_kill(pool, e, word))
        return false;
    if (overlaps)
        memmove(bytes_at(pool, to), bytes_at(pool, from), nbytes);
    step s = {.pool = pool};
    extent_move_down(&s, number);
    step_commit(&s);
    /* Only the lock's holder changes the word of a DYING entry, so a plain store is enough. */
    atomic_store(&e->word, word + ONE_MOVE);
    atomic_store(&pool->header->removing, NONE);
    return true;
}
