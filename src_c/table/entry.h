/* The lock-free protocol: how a reader gets the right bytes while other processes store, evict,
 * stall and die. The numbered rules are in shmcache.h, and tests/proofs/pins.pml models this.
 *
 * Terms
 *
 * A chunk is an immutable value in the data area. An entry is the fixed-size record that describes
 * one chunk. Entries are recycled but never unmapped, so reading a stale one is always safe. All
 * that decides whether an entry may be read or recycled lies in one atomic word:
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
 * A reservation (WRITING or ABANDONED) also goes to DYING once its owner is dead. A chunk that
 * alloc/relocate.c moves goes from LIVE to DYING and back, and ends with a new generation. Every
 * transition into or out of DYING or EMPTY needs the writer lock. Each of the others is one
 * compare-and-swap that any client may make.
 *
 * Safety comes from a seqlock
 *
 * The generation is the sequence number of a seqlock over the entry and the chunk's bytes. A reader
 * loads the word with acquire order, reads the key or the bytes, issues an acquire fence and loads
 * the word again. An evictor increments the generation and issues a release fence before it lets
 * any field or byte change. So a reader that finds the generation unchanged has read one chunk
 * whole, and a reader that does not reports a miss. It never retries or waits. Nothing else in
 * this file is needed for correct bytes (rule 1).
 *
 * A writer fills its bytes while the entry is WRITING, and the swap to LIVE publishes them. A
 * seqlock protects readers only: a stalled writer could wake and write into recycled bytes. So a
 * reservation that times out gives up its key (ABANDONED) but keeps its bytes until its owner
 * aborts or dies (rule 3).
 *
 * Progress comes from a reference count that expires
 *
 * With the seqlock alone, a long read could fail again and again. So a reader also increments the
 * pin count, and eviction skips a pinned chunk. Both swap the same word, so exactly one of a racing
 * pin and eviction wins.
 *
 * A reader may die or leak, and no other process can tell whether it has already decremented
 * (rule 2). So the pins of a chunk share a deadline, which each new pin extends before it
 * increments. After the deadline, anyone may reset the count to zero and increment the round. A
 * release decrements only if the round is still the one in which it pinned, so a late release
 * cannot cancel a newer reader's pin. A count that reaches MAX_PINS stays there until the deadline.
 *
 * A lease keeps a chunk between a lookup and the read that follows it, which another process may
 * make. It is only a second deadline, with no count, no owner and no release.
 *
 * What the design costs
 *
 *   - What is read in place is known to be good only when the release returns.
 *   - A pin writes to the entry's cache line, so readers of one hot chunk contend for it.
 *   - A leaked pin holds its chunk until the deadline of that chunk's latest pin.
 *   - The round has 6 bits. A release that is late by a multiple of 64 rounds cancels another
 *     reader's pin, which at worst costs that reader a miss.
 *   - The generation has 39 bits, of which the top 7 also count moves. A reader can be fooled only
 *     if its entry is recycled at least 2^32 times during one read. */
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

/* The seqlock's second read (rule 1). True proves that whatever was read from the entry or its
 * chunk since `word` was loaded belongs to one chunk. */
static inline bool entry_is_unchanged(const entry *e, uint64_t word) {
    atomic_thread_fence(memory_order_acquire);
    return generation_of(LOAD(e->word)) == generation_of(word);
}

static inline bool entry_is_cleared(const shmc_pool *pool, const entry *e) {
    return LOAD(e->epoch) != LOAD(namespace_of(pool, e)->epoch);
}

/* Was the chunk cleared, deleted or aborted? Its bytes are then to be erased. */
static inline bool entry_is_unwanted(const shmc_pool *pool, const entry *e, uint64_t word) {
    return state_of(word) == HIDDEN || entry_is_cleared(pool, e);
}

static inline uint32_t short_generation(const entry *e) {
    return (uint32_t)generation_of(LOAD(e->word));
}

/* The entry of the chunk's parent, or NONE if it has none or that has gone. Without the lock, it is
 * only a hint. */
static inline uint32_t chunk_parent(const shmc_pool *pool, const entry *e) {
    uint32_t number = __atomic_load_n(&e->parent, __ATOMIC_RELAXED);
    uint32_t generation = __atomic_load_n(&e->parent_generation, __ATOMIC_RELAXED);
    const entry *parent = entry_at(pool, number);
    bool linked =
        number && holds_chunk(LOAD(parent->word)) && short_generation(parent) == generation;
    return linked ? number : NONE;
}

/* Pins the chunk that was LIVE with `word`, and fills in `pin`. False if it has gone since. */
bool entry_pin(const shmc_pool *pool, uint32_t number, uint64_t word, uint32_t timeout_ms,
               shmc_hold *pin);
/* Both return false if the chunk was recycled. */
bool entry_renew(const shmc_pool *pool, uint32_t number, uint64_t *pinned_word, uint32_t ms);
bool entry_release(const shmc_pool *pool, uint32_t number, uint64_t pinned_word);
void entry_lease(const shmc_pool *pool, entry *e, uint64_t until);
/* Once the deadline has passed, drops the pins, or takes a reservation's key away from it. */
void entry_expire(const shmc_pool *pool, entry *e, uint64_t now);
/* Moves the entry between two states, unless its generation is no longer that of `word`. */
bool entry_move(entry *e, uint64_t word, entry_state from, entry_state to);

/* Does an unexpired pin or lease hold the chunk? */
bool entry_is_held(const shmc_pool *pool, const entry *e, uint64_t word, uint64_t now);
/* May the chunk's bytes be given to another chunk? */
bool entry_is_evictable(const shmc_pool *pool, const entry *e, uint64_t word, uint64_t now);
/* Is the chunk out of every reader's reach? This is also true of a reservation whose owner is
 * alive, so a caller that wants to free it must ask entry_is_evictable too. */
bool entry_is_garbage(const shmc_pool *pool, const entry *e, uint64_t word);
/* Moves the entry to DYING and starts the next generation. Fails if the word is no longer `word`,
 * for example because a reader has just pinned it. */
bool entry_kill(const shmc_pool *pool, entry *e, uint64_t word);

#endif
