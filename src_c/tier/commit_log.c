/* The ring of commits, which each tier follows at its own pace, and reading chunks for it.
 *
 *   bits   63..57   56        55..32       31..0
 *          cycle    fetched   generation   entry
 *                             '----- handle -----'
 *
 * A store never waits: it overwrites what a slow tier has not reached. The cycle counts the times
 * that the ring has wrapped, and so tells a slot that is filled from one that still holds an older
 * commit. A handle is only a hint, because the entry's generation validates all that is read
 * through it. */
#include <string.h>

#include "table/index.h"
#include "table/origin.h"
#include "tier/handle.h"
#include "tier/hooks.h"

enum { FETCHED_SHIFT = HANDLE_BITS, CYCLE_SHIFT = HANDLE_BITS + 1, CYCLES = 127 };

static uint64_t cycle_of(uint64_t position) { return position / TIER_RING % CYCLES + 1; }

void tier_committed(shmc_client *client, uint32_t number, uint64_t word) {
    tier_area *area = client->pool->tier;
    uint64_t position = ADD(area->ring_head, 1);
    uint64_t slot = cycle_of(position) << CYCLE_SHIFT |
                    (uint64_t)client->loads_from_tier << FETCHED_SHIFT | handle_of(number, word);
    atomic_store_explicit(&area->ring[position % TIER_RING], slot, memory_order_release);
    if (LOAD(area->writer_sleeps) && atomic_exchange(&area->writer_sleeps, 0))
        shmc_tier_ring_doorbell(client->pool, SHMC_TIER_CLEARED);
}

void shmc_tier_become_loader(shmc_client *client) { client->loads_from_tier = true; }

uint64_t shmc_tier_backlog(const shmc_pool *pool, unsigned tier) {
    uint64_t cursor = atomic_load(&pool->tier->tiers[tier].cursor);
    return atomic_load(&pool->tier->ring_head) - cursor;
}

size_t shmc_tier_commits(const shmc_pool *pool, unsigned tier, shmc_tier_commit *commits,
                         size_t capacity, uint64_t *lost) {
    uint64_t backlog = shmc_tier_backlog(pool, tier);
    /* After an overrun, skip an eighth of the ring more. Otherwise the clients would go on
     * overwriting each slot just before it is read. */
    *lost = backlog > TIER_RING ? backlog - TIER_RING * 7 / 8 : 0;
    uint64_t position = atomic_load(&pool->tier->tiers[tier].cursor) + *lost;
    size_t count = 0;
    for (; count < MIN(capacity, backlog - *lost); count++, position++) {
        uint64_t word = atomic_load(&pool->tier->ring[position % TIER_RING]);
        if (word >> CYCLE_SHIFT != cycle_of(position))
            break;
        commits[count] = (shmc_tier_commit){word & HANDLE_MASK, word >> FETCHED_SHIFT & 1};
    }
    return count;
}

/* Clients before version 0.3 can share the pool, and their commits wake nobody. Like a wake-up that
 * is missed, that only delays the writer by up to `ms`. */
void shmc_tier_wait_for_commits(shmc_pool *pool, unsigned tier, uint32_t ms) {
    uint32_t seen = shmc_tier_doorbell(pool, SHMC_TIER_CLEARED);
    atomic_store(&pool->tier->writer_sleeps, 1);
    if (!shmc_tier_backlog(pool, tier))
        shmc_tier_wait(pool, SHMC_TIER_CLEARED, seen, ms);
}

void shmc_tier_advance(shmc_pool *pool, unsigned tier, uint64_t count) {
    atomic_fetch_add(&pool->tier->tiers[tier].cursor, count);
}

/* Is the chunk there for readers? `word` can then validate what is read next. */
static bool is_current(const shmc_pool *pool, uint64_t handle, uint64_t *word) {
    entry *e = entry_at(pool, (uint32_t)handle);
    *word = entry_word(e);
    return state_of(*word) == LIVE && handle_of((uint32_t)handle, *word) == handle &&
           !entry_is_cleared(pool, e) &&
           !(pool_limits_age(pool) && origin_expire(pool, e, *word, pool_now(pool)));
}

static shmc_key key_of(const shmc_pool *pool, const entry *e) {
    full_key full = key_of_entry(pool, e);
    shmc_key key = {.length = full.length};
    memcpy(key.bytes, full.words, SHMC_KEY);
    return key;
}

static void find_parent(const shmc_pool *pool, const entry *child, shmc_tier_chunk *chunk) {
    /* These are read without the lock, so they may not belong together. Then the generation is
     * wrong, or the namespace, and the chunk goes without a parent. */
    uint32_t number = __atomic_load_n(&child->parent, __ATOMIC_RELAXED);
    uint32_t generation = __atomic_load_n(&child->parent_generation, __ATOMIC_RELAXED);
    const entry *e = entry_at(pool, number);
    uint64_t word = entry_word(e);
    shmc_key key = key_of(pool, e);
    if (number && holds_chunk(word) && (uint32_t)generation_of(word) == generation &&
        LOAD(e->namespace_id) == LOAD(child->namespace_id) && entry_is_unchanged(e, word)) {
        chunk->parent = key;
        chunk->parent_handle = handle_of(number, word);
    }
}

int shmc_tier_find(const shmc_pool *pool, uint64_t handle, shmc_tier_chunk *chunk) {
    const entry *e = entry_at(pool, (uint32_t)handle);
    uint64_t word;
    if (!is_current(pool, handle, &word))
        return SHMC_MISS;
    *chunk = (shmc_tier_chunk){.key = key_of(pool, e), .nbytes = LOAD(e->nbytes)};
    chunk->origin = origin_of(pool, e);
    find_parent(pool, e, chunk);
    text_load(chunk->namespace_name, namespace_of(pool, e)->name, sizeof chunk->namespace_name);
    /* A namespace slot's epoch rises before it gets another name, so this checks the name too. */
    return entry_is_unchanged(e, word) && is_current(pool, handle, &word) ? SHMC_OK : SHMC_MISS;
}

uint64_t shmc_tier_ancestor(const shmc_pool *pool, uint64_t handle, uint32_t distance) {
    uint64_t word;
    for (; distance && handle && is_current(pool, handle, &word); distance--) {
        shmc_tier_chunk chunk;
        chunk.parent_handle = 0;
        find_parent(pool, entry_at(pool, (uint32_t)handle), &chunk);
        handle = chunk.parent_handle;
    }
    return distance ? 0 : handle;
}

int shmc_tier_pin(shmc_client *client, uint64_t handle, shmc_hold *pin) {
    uint64_t word;
    if (!is_current(client->pool, handle, &word) ||
        !entry_pin(client->pool, (uint32_t)handle, word, 0, pin))
        return SHMC_MISS;
    ADD(client->slot->pins, 1);
    return SHMC_OK;
}

int shmc_tier_is_current(const shmc_pool *pool, uint64_t handle) {
    uint64_t word;
    return is_current(pool, handle, &word);
}
