/* Where chunks lie, and the gaps between them. */
#include "alloc/extents.h"

/* Gaps in a size's own bin may be too small for it, so only this many are tried. */
enum { OWN_BIN_TRIES = 16 };

/* There are eight bins for each power of two. */
uint32_t extent_bin(uint32_t pages) {
    if (pages < 16)
        return pages;
    uint32_t shift = 28 - (uint32_t)__builtin_clz(pages);
    return MIN(8 * shift + (pages >> shift), GAP_BINS - 1);
}

uint32_t extent_end(const shmc_pool *pool, uint32_t number) {
    const entry *e = entry_at(pool, number);
    return number == ORIGIN ? 0 : LOAD(e->page) + pages_of(e);
}

uint32_t extent_start(const shmc_pool *pool, uint32_t number) {
    uint32_t page = LOAD(entry_at(pool, number)->page);
    return number == ORIGIN ? pool->capacity : MIN(page, pool->capacity);
}

static uint32_t gap_between(const shmc_pool *pool, uint32_t left, uint32_t right) {
    uint32_t start = extent_end(pool, left), end = extent_start(pool, right);
    return end > start ? end - start : 0;
}

uint32_t extent_gap_after(const shmc_pool *pool, uint32_t number) {
    return gap_between(pool, number, entry_at(pool, number)->address.next);
}

void extent_format(const shmc_pool *pool) {
    pool->entries[ORIGIN].address = (list_links){ORIGIN, ORIGIN};
    pool->header->gap_bins[extent_bin(pool->capacity)] = ORIGIN;
    pool->header->frontier = ORIGIN;
}

uint32_t extent_find(const shmc_pool *pool, uint32_t pages) {
    if (pool->capacity - pool->header->used_pages < pages)
        return NONE;
    for (uint32_t bin = extent_bin(pages); bin < GAP_BINS; bin++) {
        uint32_t number = pool->header->gap_bins[bin];
        for (int tries = 0; number && tries < OWN_BIN_TRIES; tries++) {
            if (extent_gap_after(pool, number) >= pages)
                return number;
            number = entry_at(pool, number)->gap.next;
        }
    }
    return NONE;
}

static void list_gap(step *s, uint32_t number, uint32_t pages) {
    if (!pages)
        return;
    uint32_t *head = &s->pool->header->gap_bins[extent_bin(pages)];
    uint32_t first = step_get(s, head);
    entry *e = entry_at(s->pool, number);
    step_set(s, &e->gap.prev, NONE);
    step_set(s, &e->gap.next, first);
    if (first)
        step_set(s, &entry_at(s->pool, first)->gap.prev, number);
    step_set(s, head, number);
}

static void unlist_gap(step *s, uint32_t number, uint32_t pages) {
    if (!pages)
        return;
    entry *e = entry_at(s->pool, number);
    uint32_t prev = step_get(s, &e->gap.prev), next = step_get(s, &e->gap.next);
    uint32_t *head = &s->pool->header->gap_bins[extent_bin(pages)];
    step_set(s, prev ? &entry_at(s->pool, prev)->gap.next : head, next);
    if (next)
        step_set(s, &entry_at(s->pool, next)->gap.prev, prev);
}

void extent_insert(step *s, uint32_t number, uint32_t after) {
    const shmc_pool *pool = s->pool;
    entry *e = entry_at(pool, number), *left = entry_at(pool, after);
    uint32_t before = left->address.next;
    ASSERT(LOAD(e->page) == extent_end(pool, after));
    ASSERT(pages_of(e) <= extent_gap_after(pool, after));
    unlist_gap(s, after, gap_between(pool, after, before));
    list_gap(s, number, gap_between(pool, number, before));
    step_set(s, &e->address.prev, after);
    step_set(s, &e->address.next, before);
    step_set(s, &left->address.next, number);
    step_set(s, &entry_at(pool, before)->address.prev, number);
    step_add(s, &pool->header->used_pages, pages_of(e));
    if (pool->header->frontier == after)
        step_set(s, &pool->header->frontier, number);
}

void extent_remove(step *s, uint32_t number) {
    const shmc_pool *pool = s->pool;
    entry *e = entry_at(pool, number);
    uint32_t left = e->address.prev, right = e->address.next;
    unlist_gap(s, number, gap_between(pool, number, right));
    unlist_gap(s, left, gap_between(pool, left, number));
    list_gap(s, left, gap_between(pool, left, right));
    step_set(s, &entry_at(pool, left)->address.next, right);
    step_set(s, &entry_at(pool, right)->address.prev, left);
    step_add(s, &pool->header->used_pages, -(int64_t)pages_of(e));
    if (pool->header->frontier == number)
        step_set(s, &pool->header->frontier, left);
}

void extent_move_down(step *s, uint32_t number) {
    const shmc_pool *pool = s->pool;
    entry *e = entry_at(pool, number);
    uint32_t left = e->address.prev;
    uint32_t before = gap_between(pool, left, number), after = extent_gap_after(pool, number);
    unlist_gap(s, left, before);
    unlist_gap(s, number, after);
    list_gap(s, number, before + after);
    step_set(s, &e->page, extent_end(pool, left));
}
