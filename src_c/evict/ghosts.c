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

static bool is_recent(const shmc_pool *pool, uint32_t tick) {
    return ticks_between(tick, current_tick(pool)) < PERIODS * TICKS_PER_PERIOD;
}

void ghost_prefetch(const shmc_pool *pool, const full_key *key) {
    __builtin_prefetch(slot_of(pool, key));
}

bool ghost_find(const shmc_pool *pool, const full_key *key, ghost *found) {
    uint64_t word = LOAD(*slot_of(pool, key));
    *found = unpack(word);
    return word && word >> FINGERPRINT_SHIFT == fingerprint(key) && is_recent(pool, found->used);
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

/* A sighting's tick has this bit flipped. To the policy of any release it is then a ghost that is
 * too old to count. */
#define SIGHTING_BIT (UINT32_C(1) << 31)

/* Sightings are written without the lock, so they keep to the half that holds nothing but ghosts.
 * Each may lie in any of a few neighbouring slots. */
enum { SIGHTING_SLOTS = GHOSTS_PER_ENTRY / 2 };

static _Atomic uint64_t *sighting_slots(const shmc_pool *pool, const full_key *key) {
    return &pool->ghosts[scale((uint32_t)(key->hash >> 32), pool->entry_count) * SIGHTING_SLOTS];
}

static bool is_sighting_of(uint64_t word, const full_key *key) {
    return word && word >> FINGERPRINT_SHIFT == fingerprint(key);
}

void sighting_add(const shmc_pool *pool, const full_key *key) {
    _Atomic uint64_t *slots = sighting_slots(pool, key), *chosen = NULL;
    uint32_t tick = current_tick(pool) ^ SIGHTING_BIT;
    uint64_t replaced = 0, best = 0;
    /* It takes its own earlier slot, or an empty one, or the oldest that has no recent ghost. */
    for (size_t i = 0; i < SIGHTING_SLOTS; i++) {
        uint64_t word = LOAD(slots[i]);
        uint64_t rank = is_sighting_of(word, key) ? UINT64_MAX
                        : !word                   ? UINT64_MAX - 1
                        : is_recent(pool, (uint32_t)word)
                            ? 0
                            : ticks_between((uint32_t)word, tick) + UINT64_C(1);
        if (rank > best)
            chosen = &slots[i], replaced = word, best = rank;
    }
    if (chosen)
        atomic_compare_exchange_strong(chosen, &replaced,
                                       fingerprint(key) << FINGERPRINT_SHIFT | tick);
}

bool sighting_find(const shmc_pool *pool, const full_key *key) {
    _Atomic uint64_t *slots = sighting_slots(pool, key);
    for (size_t i = 0; i < SIGHTING_SLOTS; i++) {
        uint64_t word = LOAD(slots[i]);
        if (is_sighting_of(word, key) && is_recent(pool, (uint32_t)word ^ SIGHTING_BIT))
            return true;
    }
    return false;
}
