/* Erasure. The pool does not know whose bytes lie in its free space: a namespace's chunks may have
 * been evicted or moved long before it is cleared. So a pass zeroes every byte that no live chunk
 * owns, which means the gaps and the padding at the end of each chunk. It has three steps:
 *
 *   1. The caller reads the demand, a number that every clear and delete raises, and sweeps once.
 *      That frees what was cleared or deleted, and marks the regions of it as dirty (alloc/dirt.h),
 *      even if a reader still holds it.
 *   2. shmc_erase_begin makes the dirty regions owed, and records the demand as accepted.
 *   3. shmc_erase walks the owed regions in the order of their addresses. A region stays owed if it
 *      has a chunk that is not live, since a reader or a writer may still use those bytes.
 *
 * Bytes are zeroed under the writer lock, a slice at a time, so no store can be given them
 * meanwhile. That changes no structure and needs no redo record. Each slice is first read without
 * the lock, which takes the page faults and cache misses and leaves the lock mostly free.
 *
 * All progress is in the pool, and moves only after the zeroing. So any client can go on with the
 * work of one that died, and several can share a pass. */
#include "api/erase.h"

#include <string.h>

#include "alloc/dirt.h"
#include "alloc/extents.h"
#include "move/seal.h"
#include "sync/liveness.h"
#include "sync/lock.h"
#include "table/entry.h"

enum {
    SLICE_PAGES = 64, /* these fit in any processor's second-level cache */
    SLICE_STEPS = 64,
    SEEK_STEPS = 4096,
    STEPS_BACK = 16,
};

/* ---- What is left to do ---- */

/* Clears are counted through the epochs, which clients of every release and other machines' clears
 * raise alike. A slot's first epoch stands for no clear. */
uint64_t shmc_erasure_demand(const shmc_pool *pool) {
    uint64_t demand = atomic_load(&pool->header->erasure.requests);
    for (uint32_t i = 0; i < pool->namespace_count; i++) {
        uint32_t epoch = atomic_load(&pool->namespaces[i].epoch);
        demand += epoch ? epoch - 1 : 0;
    }
    return demand;
}

void shmc_request_erasure(shmc_pool *pool) { erase_request(pool); }

/* The region in which the cursor has stopped part of the way, or REGIONS. It counts as owed. */
static uint32_t region_under_way(const shmc_pool *pool) {
    uint32_t page = atomic_load(&pool->header->erasure.cursor);
    bool is_inside = page < pool->capacity && region_start(pool, region_of(pool, page)) != page;
    return is_inside ? region_of(pool, page) : REGIONS;
}

/* The first page from `page` on that is in an owed region, or the end of the pool. */
static uint32_t next_owed(const shmc_pool *pool, uint32_t page) {
    while (page < pool->capacity &&
           !region_is_in(&pool->header->erasure.owed, region_of(pool, page)))
        page = region_start(pool, region_of(pool, page) + 1);
    return MIN(page, pool->capacity);
}

static bool has_new_demand(const shmc_pool *pool) {
    return shmc_erasure_demand(pool) != atomic_load(&pool->header->erasure.accepted);
}

int shmc_erasure_is_due(const shmc_pool *pool) {
    if (pool_may_lack_pages(pool))
        return false;
    return has_new_demand(pool) || next_owed(pool, 0) < pool->capacity ||
           region_under_way(pool) < REGIONS;
}

int shmc_daemon_erases(const shmc_pool *pool) {
    uint64_t daemon = atomic_load(&pool->header->erasure.daemon);
    return daemon && client_is_alive(pool, daemon);
}

/* How many of the data area's bytes from `start` to `end` lie in these regions. */
static uint64_t bytes_in(const shmc_pool *pool, const region_set *set, uint64_t start,
                         uint64_t end) {
    uint64_t bytes = 0;
    for (end = MIN(end, (uint64_t)pool->capacity * SHMC_PAGE); start < end;) {
        uint32_t region = region_of(pool, (uint32_t)(start / SHMC_PAGE));
        uint64_t stop = MIN(end, (uint64_t)region_start(pool, region + 1) * SHMC_PAGE);
        bytes += region_is_in(set, region) ? stop - start : 0;
        start = stop;
    }
    return bytes;
}

uint64_t erase_bytes_left(const shmc_pool *pool) {
    if (!shmc_erasure_is_due(pool))
        return 0;
    const erasure_state *state = &pool->header->erasure;
    bool is_new = has_new_demand(pool);
    bool is_unmarked = LOAD(pool->header->marking_turn) != lock_turn(pool);
    region_set due;
    for (size_t i = 0; i < REGIONS / 64; i++) {
        uint64_t dirty = is_unmarked ? UINT64_MAX : LOAD(state->dirty.words[i]);
        STORE(due.words[i], LOAD(state->owed.words[i]) | (is_new ? dirty : 0));
    }
    uint32_t under_way = region_under_way(pool);
    if (under_way < REGIONS)
        region_add(&due, under_way);

    uint64_t left = bytes_in(pool, &due, 0, UINT64_MAX), live = 0;
    for (uint32_t number = FIRST_ENTRY, used = entries_used(pool); number < used; number++) {
        const entry *e = entry_at(pool, number);
        uint64_t word = entry_word(e), start = (uint64_t)LOAD(e->page) * SHMC_PAGE;
        uint64_t nbytes = LOAD(e->nbytes);
        if (holds_chunk(word) && entry_is_unwanted(pool, e, word))
            left += nbytes - bytes_in(pool, &due, start, start + nbytes);
        else if (state_of(word) == LIVE)
            live += bytes_in(pool, &due, start, start + nbytes);
    }
    return left - MIN(live, left);
}

/* ---- Walking the addresses. Without the lock, what this finds is only a hint. ---- */

typedef struct {
    uint32_t page;
    uint32_t chunk; /* ORIGIN, or a chunk that starts at or before `page` */
    bool is_held;   /* it has passed bytes that cannot be erased yet */
    bool is_lost;   /* the order of addresses is broken here */
} walk;

typedef void (*visitor)(uint8_t *bytes, size_t length);

static uint32_t follow(const uint32_t *link) { return __atomic_load_n(link, __ATOMIC_RELAXED); }

static bool is_chunk(const shmc_pool *pool, uint32_t number) {
    return number >= FIRST_ENTRY && holds_chunk(entry_word(entry_at(pool, number)));
}

/* Starts from `hint`. An entry that has been freed still names the chunk that came before it. */
static walk walk_from(const shmc_pool *pool, uint32_t page, uint32_t hint) {
    for (int i = 0; i < STEPS_BACK && hint >= FIRST_ENTRY; i++) {
        if (is_chunk(pool, hint) && extent_start(pool, hint) <= page)
            return (walk){.page = page, .chunk = hint};
        hint = follow(&entry_at(pool, hint)->address.prev);
    }
    return (walk){.page = page, .chunk = ORIGIN};
}

/* Moves on to the next chunk if the walk has reached it. Returns the page at which that starts. */
static uint32_t catch_up(const shmc_pool *pool, walk *w) {
    uint32_t next = follow(&entry_at(pool, w->chunk)->address.next);
    uint32_t start = extent_start(pool, next);
    if ((next != ORIGIN && !is_chunk(pool, next)) || start < extent_end(pool, w->chunk))
        w->is_lost = true;
    else if (start <= w->page)
        w->chunk = next;
    return start;
}

/* Visits the gaps and the padding of one slice, which ends at the end of its region or sooner. */
static void walk_slice(const shmc_pool *pool, walk *w, visitor visit) {
    uint8_t *data = pool->base + pool->data_offset;
    uint32_t limit = region_start(pool, region_of(pool, w->page) + 1), budget = SLICE_PAGES;
    for (int steps = 0; steps < SLICE_STEPS && budget && w->page < limit; steps++) {
        uint32_t gap_end = catch_up(pool, w);
        if (w->is_lost)
            return;
        if (gap_end <= w->page)
            continue;
        const entry *e = entry_at(pool, w->chunk);
        uint32_t end = extent_end(pool, w->chunk);
        if (w->page < end) {
            uint32_t nbytes = LOAD(e->nbytes);
            size_t padding = nbytes ? -nbytes % SHMC_PAGE : SHMC_PAGE;
            w->is_held |= entry_is_garbage(pool, e, entry_word(e));
            if (end <= limit && padding) {
                visit(data + (size_t)end * SHMC_PAGE - padding, padding);
                budget--;
            }
            w->page = MIN(end, limit);
        } else {
            uint32_t pages = MIN(MIN(gap_end, limit) - w->page, budget);
            visit(data + (size_t)w->page * SHMC_PAGE, (size_t)pages * SHMC_PAGE);
            budget -= pages;
            w->page += pages;
        }
    }
}

/* A store may be writing these bytes. What is read here is never used. */
__attribute__((no_sanitize("thread"))) static void warm(uint8_t *bytes, size_t length) {
    for (size_t i = 0; i < length; i += CACHE_LINE)
        (void)((const volatile uint8_t *)bytes)[i];
}

static void zero(uint8_t *bytes, size_t length) { memset(bytes, 0, length); }

/* ---- A pass ---- */

static uint32_t next_page(const shmc_pool *pool) {
    uint32_t page = atomic_load(&pool->header->erasure.cursor);
    return region_under_way(pool) < REGIONS ? page : next_owed(pool, page);
}

/* Reads the next slice without the lock. False if `hint` is still too far behind it. */
static bool rehearse(const shmc_pool *pool, uint32_t page, uint32_t *hint) {
    walk w = walk_from(pool, page, *hint);
    int steps = 0;
    while (steps < SEEK_STEPS && catch_up(pool, &w) <= page && !w.is_lost)
        steps++;
    *hint = w.chunk;
    if (steps < SEEK_STEPS)
        walk_slice(pool, &w, warm);
    return steps < SEEK_STEPS;
}

/* Needs the lock. A region is owed or under way at every instruction, until it is all zeroed. */
static int erase_slice(const shmc_pool *pool, uint32_t *hint) {
    erasure_state *state = &pool->header->erasure;
    uint32_t page = next_page(pool), region = region_of(pool, page);
    if (page >= pool->capacity)
        return SHMC_OK;
    walk w = walk_from(pool, page, *hint);
    walk_slice(pool, &w, zero);
    *hint = w.chunk;
    if (w.is_lost)
        return SHMC_DAMAGED;
    if (w.page == page)
        return SHMC_MORE;
    bool is_first = page == region_start(pool, region);
    if (w.is_held)
        region_add(&state->owed, region);
    if (is_first)
        region_remove(&state->dirty, region);
    atomic_store(&state->cursor, w.page);
    if (is_first && !w.is_held)
        region_remove(&state->owed, region);
    return SHMC_MORE;
}

int shmc_erase_begin(shmc_client *client, uint64_t demand) {
    int status = shmc_usable(client);
    if (status != SHMC_OK)
        return status;
    if (!lock_acquire(client))
        return SHMC_BUSY;
    erasure_state *state = &client->pool->header->erasure;
    uint32_t under_way = region_under_way(client->pool);
    if (under_way < REGIONS)
        region_add(&state->owed, under_way);
    atomic_store(&state->cursor, 0);
    for (size_t i = 0; i < REGIONS / 64 && demand != LOAD(state->accepted); i++)
        atomic_fetch_or(&state->owed.words[i], atomic_load(&state->dirty.words[i]));
    atomic_store(&state->accepted, demand);
    lock_release(client);
    return SHMC_OK;
}

int shmc_erase(shmc_client *client, uint32_t *hint, uint32_t slices) {
    int status = shmc_usable(client);
    if (status != SHMC_OK)
        return status;
    const shmc_pool *pool = client->pool;
    for (status = SHMC_MORE; slices && status == SHMC_MORE; slices--) {
        if (pool_may_lack_pages(pool))
            return SHMC_OK;
        uint32_t page = next_page(pool);
        if (page < pool->capacity && !rehearse(pool, page, hint))
            continue;
        if (!lock_acquire(client))
            return SHMC_BUSY;
        status = erase_slice(pool, hint);
        lock_release(client);
        lock_give_way(pool);
    }
    return status;
}
