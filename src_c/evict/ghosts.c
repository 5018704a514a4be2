/* A ghost is one word, and zero is an empty slot:
 *
 *   bits   63..38        37           36..32   31..0
 *          fingerprint   not in use   kind     tick of last use
 */
#include "evict/ghosts.h"

#include "evict/hit_density.h"
#include "evict/ledger.h"
#include "evict/ticks.h"

enum { KIND_SHIFT = 32, NOT_IN_USE_SHIFT = 37, FINGERPRINT_SHIFT = 38 };

static _Atomic uint64_t *slot_of(const shmc_pool *pool, const full_key *key) {
    uint32_t slot = scale((uint32_t)(key->hash >> 32), pool->ghost_count);
    uint32_t half = pool->ghost_count / 2; /* The ledger takes the upper half. */
    return &pool->ghosts[ledger_exists(pool) && slot >= half ? slot - half : slot];
}

static uint64_t fingerprint(const full_key *key) { return (uint32_t)key->hash >> 6; }

static ghost unpack(uint64_t word) {
    return (ghost){.used = (uint32_t)word,
                   .kind = (word >> KIND_SHIFT & 31) % KINDS,
                   .was_in_use = !(word >> NOT_IN_USE_SHIFT & 1)};
}

void ghost_prefetch(const shmc_pool *pool, const full_key *key) {
    __builtin_prefetch(slot_of(pool, key));
}

bool ghost_find(const shmc_pool *pool, const full_key *key, ghost *found) {
    uint64_t word = LOAD(*slot_of(pool, key));
    *found = unpack(word);
    return word && word >> FINGERPRINT_SHIFT == fingerprint(key) &&
           ticks_between(found->used, current_tick(pool)) < PERIODS * TICKS_PER_PERIOD;
}

void ghost_remove(const shmc_pool *pool, const full_key *key) {
    ASSERT(writer_lock_is_taken(pool));
    uint64_t word = LOAD(*slot_of(pool, key));
    if (!word)
        return;
    hit_density_forget(pool, unpack(word).kind, unpack(word).used);
    STORE(*slot_of(pool, key), 0);
}

void ghost_add(const shmc_pool *pool, const full_key *key, ghost added) {
    ASSERT(added.kind < KINDS);
    ghost_remove(pool, key);
    STORE(*slot_of(pool, key), fingerprint(key) << FINGERPRINT_SHIFT |
                                   (uint64_t)!added.was_in_use << NOT_IN_USE_SHIFT |
                                   (uint64_t)added.kind << KIND_SHIFT | added.used);
}
