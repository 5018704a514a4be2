/* An entry's word, and all that can be done to it without the lock.
 *
 *   bits   63..25       24..19   18..3   2..0
 *          generation   round    pins    state
 *
 *             reserve           commit         delete
 *   EMPTY ----------> WRITING --------> LIVE --------> HIDDEN
 *     ^                |    |             |             ^  |
 *     |        timeout |    +-------------|--- abort ---+  |
 *     |                v                  |             |  |
 *     |            ABANDONED -------------|--- abort ---+  |
 *     |                                   | evict          | no pins
 *     +------------- DYING <--------------+----------------+
 *
 * A reservation whose owner is dead also goes to DYING. Every step to DYING raises the
 * generation, before any byte or key changes (rule 1). When pins time out their count is dropped
 * and a new round begins, so that a late release cannot take away a newer pin (rule 2). */
#ifndef SHMC_TABLE_ENTRY_H
#define SHMC_TABLE_ENTRY_H

#include "pool.h"

typedef enum { EMPTY, WRITING, ABANDONED, LIVE, HIDDEN, DYING } entry_state;

enum { PINS_SHIFT = 3, ROUND_SHIFT = 19, GENERATION_SHIFT = 25, MAX_PINS = 0xffff, ROUNDS = 64 };

static inline entry_state state_of(uint64_t word) { return (entry_state)(word & 7); }
static inline uint32_t pins_of(uint64_t word) { return word >> PINS_SHIFT & MAX_PINS; }
static inline uint32_t round_of(uint64_t word) { return (word >> ROUND_SHIFT) % ROUNDS; }
static inline uint64_t generation_of(uint64_t word) { return word >> GENERATION_SHIFT; }

static inline uint64_t with_state(uint64_t word, entry_state state) {
    return (word & ~UINT64_C(7)) | state;
}

static inline bool is_reserved(uint64_t word) {
    return state_of(word) == WRITING || state_of(word) == ABANDONED;
}

static inline bool holds_chunk(uint64_t word) {
    return state_of(word) >= WRITING && state_of(word) <= HIDDEN;
}

static inline uint64_t entry_word(const entry *e) {
    return atomic_load_explicit(&e->word, memory_order_acquire);
}

/* Rule 1: true proves that all read from the entry or its chunk since `word` belongs together. */
static inline bool entry_is_unchanged(const entry *e, uint64_t word) {
    atomic_thread_fence(memory_order_acquire);
    return generation_of(LOAD(e->word)) == generation_of(word);
}

static inline bool entry_is_cleared(const shmc_pool *pool, const entry *e) {
    return LOAD(e->epoch) != LOAD(namespace_of(pool, e)->epoch);
}

static inline uint32_t short_generation(const entry *e) {
    return (uint32_t)generation_of(LOAD(e->word));
}

/* The entry of the chunk's parent, or NONE if it has none or that has gone. Needs the lock. */
static inline uint32_t chunk_parent(const shmc_pool *pool, const entry *e) {
    const entry *parent = entry_at(pool, e->parent);
    bool linked = e->parent && holds_chunk(LOAD(parent->word)) &&
                  short_generation(parent) == e->parent_generation;
    return linked ? e->parent : NONE;
}

/* Pins the chunk that was LIVE with `word`, and fills in `pin`. False if it has gone since. */
bool entry_pin(const shmc_pool *pool, uint32_t number, uint64_t word, uint32_t timeout_ms,
               shmc_hold *pin);
/* Both return false if the chunk was recycled. */
bool entry_renew(const shmc_pool *pool, uint32_t number, uint64_t *pinned_word, uint32_t ms);
bool entry_release(const shmc_pool *pool, uint32_t number, uint64_t pinned_word);
void entry_lease(const shmc_pool *pool, entry *e, uint64_t until);
/* Drops pins, or a reservation's claim on its key, if their time is up. */
void entry_expire(const shmc_pool *pool, entry *e, uint64_t now);
/* Moves the entry between two states, unless its generation is no longer that of `word`. */
bool entry_move(entry *e, uint64_t word, entry_state from, entry_state to);

/* Does an unexpired pin or lease hold it? */
bool entry_is_held(const shmc_pool *pool, const entry *e, uint64_t word, uint64_t now);
/* May its bytes be given to another chunk? */
bool entry_is_evictable(const shmc_pool *pool, const entry *e, uint64_t word, uint64_t now);
/* Is it out of every reader's reach? So is a reservation, which is evictable, and so truly
 * garbage, only when its owner is dead. */
bool entry_is_garbage(const shmc_pool *pool, const entry *e, uint64_t word);
/* Starts the next generation. Fails if the word has changed, as by a new pin. */
bool entry_kill(const shmc_pool *pool, entry *e, uint64_t word);

#endif
