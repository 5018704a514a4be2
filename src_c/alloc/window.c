/* Finding and clearing a window. */
#include "alloc/window.h"

#include "alloc/extents.h"
#include "alloc/relocate.h"
#include "table/entry.h"
#include "table/origin.h"

/* Chunks are moved under the lock, so one window moves at most this much: a few milliseconds. */
enum { MAX_MOVED_PAGES = (32 << 20) / SHMC_PAGE };

static bool is_own_size(const new_chunk *chunk, const entry *e) {
    return chunk->slab != MIXED_SLAB && LOAD(e->slab) == chunk->slab;
}

/* A window evicts chunks of other sizes even if they are not leaves, or a new size could never
 * gain room in a pool full of prefixes. It spares the newcomer's own prefix. */
static bool may_evict(const shmc_pool *pool, const new_chunk *chunk, uint32_t number) {
    const entry *e = entry_at(pool, number);
    uint64_t word = entry_word(e);
    if (number == chunk->parent || !entry_is_evictable(pool, e, word, chunk->now))
        return false;
    if (!e->children || policy_is_useless(pool, e, word))
        return true;
    bool maybe_ancestor = chunk->parent && LOAD(e->request_hash) == chunk->request.request_hash &&
                          LOAD(e->namespace_id) == chunk->key.namespace_id;
    return !is_own_size(chunk, e) && !maybe_ancestor;
}

/* May the window move this chunk aside, after `moved` pages of others? Only chunks that are small
 * beside the newcomer are worth a copy. */
static bool may_move(const shmc_pool *pool, const new_chunk *chunk, const entry *e,
                     uint32_t moved) {
    uint32_t budget = MIN(pages_for(chunk->nbytes) / 2, MAX_MOVED_PAGES);
    return moved + pages_of(e) <= budget && relocate_is_possible(pool, e, entry_word(e));
}

static void weigh(const shmc_pool *pool, window *w, entry *e, uint64_t now) {
    if (!policy_is_useless(pool, e, entry_word(e))) {
        w->score += policy_score(pool, e, 1, now) * pages_of(e);
        w->has_retained |= retention_left(e, now) != 0;
        w->youngest = MIN(w->youngest, policy_age(pool, e));
    }
}

/* A prompt may end in a shorter chunk. If every prompt does, the newcomer's class has no leaf, and
 * its chunks block every window. So a blocked window offers the chunk at which a prefix changes
 * size, if it has one. Evicting that frees too little, but makes its parent a leaf. */
static window partial_window(const shmc_pool *pool, const new_chunk *chunk, const window *blocked) {
    uint32_t after = blocked->after;
    for (uint32_t steps = 0; steps < pages_for(chunk->nbytes); steps++) {
        uint32_t number = entry_at(pool, after)->address.next;
        if (number == blocked->last)
            break;
        entry *e = entry_at(pool, number);
        uint32_t parent = chunk_parent(pool, e);
        if (parent && !is_own_size(chunk, e) && is_own_size(chunk, entry_at(pool, parent)) &&
            may_evict(pool, chunk, number)) {
            window w = {after, number, .usable = true, .is_partial = true, .youngest = UINT32_MAX};
            weigh(pool, &w, e, chunk->now);
            w.score /= pages_of(e);
            return w;
        }
        after = number;
    }
    return (window){0};
}

window window_next(const shmc_pool *pool, const new_chunk *chunk) {
    window w = {.after = pool->header->frontier, .youngest = UINT32_MAX};
    uint32_t pages = pages_for(chunk->nbytes), start = extent_end(pool, w.after), moved = 0;
    w.last = w.after;
    for (uint32_t steps = 0; steps <= MIN(pages + moved, pool->entry_count); steps++) {
        uint32_t next = entry_at(pool, w.last)->address.next;
        uint32_t span = extent_start(pool, next) - start - moved;
        if (span >= pages) {
            /* Gaps alone may be enough: one that extent_find passed over, or several that merge. */
            w.usable |= w.last == w.after || moved;
            w.score /= span;
            pool->header->frontier = w.last;
            return w;
        }
        w.last = next;
        entry *e = entry_at(pool, next);
        if (next == ORIGIN)
            break;
        if (may_evict(pool, chunk, next)) {
            w.usable |= !is_own_size(chunk, e);
            weigh(pool, &w, e, chunk->now);
        } else if (may_move(pool, chunk, e, moved)) {
            moved += pages_of(e);
        } else {
            break;
        }
    }
    /* The frontier may rest on any chunk, so moving it needs no redo record. */
    pool->header->frontier = w.last;
    return partial_window(pool, chunk, &w);
}

void window_clear(const shmc_pool *pool, const new_chunk *chunk, const window *w) {
    pool_header *header = pool->header;
    header->frontier = w->after;
    uint32_t moved = 0;
    for (uint32_t number = w->after; number != w->last;) {
        number = entry_at(pool, header->frontier)->address.next;
        if (may_evict(pool, chunk, number) && chunk_evict(pool, number, chunk->now))
            continue;
        entry *e = entry_at(pool, number);
        if (!may_move(pool, chunk, e, moved) || !relocate_down(pool, number))
            return;
        moved += pages_of(e);
        header->frontier = number;
    }
}
