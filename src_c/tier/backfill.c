/* The backfill: one walk over the pool's entries, for a tier that is added to a pool in use.
 * The ring of commits has only the chunks that are stored while a tier is on.
 *
 *   bits   63..32        31..0
 *          chunks left   next entry        The word is 0 when no backfill is under way.
 *
 * It lies in the pool, so that `stats` can show it and the next daemon goes on with it. Only the
 * daemon writes it. The count is an estimate, because chunks come and go during the walk, so it
 * stops at 1 until the walk is over. */
#include "table/index.h"
#include "tier/handle.h"

static void set_progress(shmc_pool *pool, unsigned tier, uint64_t chunks_left,
                         uint32_t next_entry) {
    atomic_store(&pool->tier->backfill[tier], chunks_left << 32 | next_entry);
}

/* The handle of the chunk in this entry, or 0 if there is none there that a tier takes. */
static uint64_t chunk_at(const shmc_pool *pool, uint32_t number) {
    const entry *e = entry_at(pool, number);
    uint64_t handle = handle_of(number, entry_word(e));
    return shmc_tier_is_current(pool, handle) && !entry_is_tail(e) ? handle : 0;
}

void shmc_tier_begin_backfill(shmc_pool *pool, unsigned tier) {
    uint64_t chunks = 0;
    for (uint32_t number = FIRST_ENTRY; number < entries_used(pool); number++)
        chunks += chunk_at(pool, number) != 0;
    set_progress(pool, tier, chunks, chunks ? FIRST_ENTRY : 0);
}

uint64_t shmc_tier_backfill_left(const shmc_pool *pool, unsigned tier) {
    return atomic_load(&pool->tier->backfill[tier]) >> 32;
}

size_t shmc_tier_backfill_next(shmc_pool *pool, unsigned tier, uint64_t *handles, size_t capacity) {
    uint32_t number = (uint32_t)atomic_load(&pool->tier->backfill[tier]);
    if (!number)
        return 0;
    size_t count = 0;
    for (; number < entries_used(pool) && count < capacity; number++)
        if ((handles[count] = chunk_at(pool, number)))
            count++;
    if (!count)
        set_progress(pool, tier, 0, 0);
    return count;
}

void shmc_tier_backfill_advance(shmc_pool *pool, unsigned tier, const uint64_t *handles,
                                size_t count) {
    uint64_t left = shmc_tier_backfill_left(pool, tier);
    set_progress(pool, tier, left > count ? left - count : 1, (uint32_t)handles[count - 1] + 1);
}

uint64_t shmc_tier_destination(const shmc_pool *pool, unsigned tier) {
    return atomic_load(&pool->tier->destinations[tier]);
}

void shmc_tier_set_destination(shmc_pool *pool, unsigned tier, uint64_t destination) {
    atomic_store(&pool->tier->destinations[tier], destination);
}
