/* Pins, leases and changes of state. Each is one compare-and-swap on the entry's word, and entry.h
 * explains why that is safe. */
#include "table/entry.h"

#include <string.h>

#include "sync/liveness.h"

#define ONE_PIN (UINT64_C(1) << PINS_SHIFT)

/* Moves the deadline to `until`, unless it is later already. */
static void extend(const shmc_pool *pool, _Atomic uint64_t *deadline, uint64_t until) {
    uint64_t seen = atomic_load(deadline);
    while (seen != until && !is_running(pool, seen, until) &&
           !atomic_compare_exchange_weak(deadline, &seen, until)) {
    }
}

/* Like extend, but always changes the value, so that the swap of another reader that is about to
 * shorten the deadline fails. */
static void extend_deadline(const shmc_pool *pool, _Atomic uint64_t *deadline, uint64_t until) {
    uint64_t seen = LOAD(*deadline);
    while (!atomic_compare_exchange_weak(deadline, &seen,
                                         is_running(pool, seen, until - 1) ? seen + 1 : until)) {
    }
}

static bool describe(const shmc_pool *pool, const entry *e, shmc_hold *hold) {
    uint64_t page = LOAD(e->page);
    hold->offset = pool->data_offset + page * SHMC_PAGE;
    hold->nbytes = LOAD(e->nbytes);
    for (size_t i = 0; i < SHMC_LABEL / 8; i++) {
        uint64_t part = LOAD(e->label[i]);
        memcpy(hold->label + 8 * i, &part, 8);
    }
    return page + pages_for(hold->nbytes) <= pool->capacity;
}

bool entry_pin(const shmc_pool *pool, uint32_t number, uint64_t word, uint32_t timeout_ms,
               shmc_hold *pin) {
    entry *e = entry_at(pool, number);
    /* The fields are read first, so that the swap below, which checks the generation, validates
     * them. */
    if (!describe(pool, e, pin))
        return false;
    uint64_t now = pool_now(pool), until = now + pool_hold_time(pool, timeout_ms);
    /* Pins share a deadline, so extending it would revive leaked pins that have timed out. */
    if (pins_of(word))
        entry_expire(pool, e, now);
    uint64_t seen, deadline;
    do {
        seen = atomic_load(&e->word);
        if (generation_of(seen) != generation_of(word) || state_of(seen) != LIVE)
            return false;
        /* The deadline is extended first. Otherwise the new pin could be expired at once. */
        extend(pool, &e->deadline, until);
        deadline = atomic_load(&e->deadline);
        /* A full count stays full until it times out, however many more pins leak. */
        pin->word = pins_of(seen) == MAX_PINS ? seen : seen + ONE_PIN;
    } while (!atomic_compare_exchange_weak(&e->word, &seen, pin->word));
    /* If this is the only pin, it may shorten the deadline, since whoever set that has released. */
    if (pins_of(seen) || deadline <= until ||
        !atomic_compare_exchange_strong(&e->deadline, &deadline, until))
        extend_deadline(pool, &e->deadline, until);
    pin->entry = number;
    pin->timeout_ms = timeout_ms;
    return true;
}

bool entry_renew(const shmc_pool *pool, uint32_t number, uint64_t *pinned_word, uint32_t ms) {
    entry *e = entry_at(pool, number);
    uint64_t until = pool_deadline(pool, ms), seen = atomic_load(&e->word);
    for (;;) {
        if (generation_of(seen) != generation_of(*pinned_word))
            return false;
        extend(pool, &e->deadline, until);
        /* A pin that timed out is no longer counted, so it joins the new round. */
        bool counted = round_of(seen) == round_of(*pinned_word) || pins_of(seen) == MAX_PINS;
        uint64_t next = counted ? seen : seen + ONE_PIN;
        if (atomic_compare_exchange_weak(&e->word, &seen, next)) {
            extend_deadline(pool, &e->deadline, until);
            *pinned_word = next;
            return true;
        }
    }
}

bool entry_release(const shmc_pool *pool, uint32_t number, uint64_t pinned_word) {
    entry *e = entry_at(pool, number);
    /* Rule 1: an unchanged generation proves that nobody reused these bytes. The fence keeps
     * the caller's reads ahead of the check. */
    atomic_thread_fence(memory_order_acquire);
    uint64_t seen = LOAD(e->word);
    for (;;) {
        if (generation_of(seen) != generation_of(pinned_word))
            return false;
        ASSERT(state_of(seen) == LIVE || state_of(seen) == HIDDEN);
        if (round_of(seen) != round_of(pinned_word) || pins_of(seen) == 0 ||
            pins_of(seen) == MAX_PINS)
            return true;
        if (atomic_compare_exchange_weak(&e->word, &seen, seen - ONE_PIN))
            return true;
    }
}

void entry_lease(const shmc_pool *pool, entry *e, uint64_t until) {
    extend(pool, &e->lease, until);
}

void entry_expire(const shmc_pool *pool, entry *e, uint64_t now) {
    uint64_t word = atomic_load(&e->word);
    if ((state_of(word) != WRITING && !pins_of(word)) ||
        is_running(pool, atomic_load(&e->deadline), now))
        return;
    if (state_of(word) == WRITING) {
        entry_move(e, word, WRITING, ABANDONED);
        return;
    }
    uint64_t round = (round_of(word) + 1) % ROUNDS;
    uint64_t next = generation_of(word) << GENERATION_SHIFT | round << ROUND_SHIFT | state_of(word);
    if (atomic_compare_exchange_strong(&e->word, &word, next))
        ADD(pool->header->expired_pins, pins_of(word));
}

bool entry_move(entry *e, uint64_t word, entry_state from, entry_state to) {
    /* Only the lock's holder moves an entry into DYING or EMPTY, or out of them. */
    ASSERT(holds_chunk(from) && holds_chunk(to) && from < to);
    uint64_t seen = LOAD(e->word);
    while (generation_of(seen) == generation_of(word) && state_of(seen) == from)
        if (atomic_compare_exchange_weak(&e->word, &seen, with_state(seen, to)))
            return true;
    return false;
}

bool entry_is_held(const shmc_pool *pool, const entry *e, uint64_t word, uint64_t now) {
    if (pins_of(word) && is_running(pool, atomic_load(&e->deadline), now))
        return true;
    /* A lease protects a later read, and no later read can find a deleted or cleared chunk. */
    return is_running(pool, atomic_load(&e->lease), now) && !entry_is_garbage(pool, e, word);
}

bool entry_is_evictable(const shmc_pool *pool, const entry *e, uint64_t word, uint64_t now) {
    if (is_reserved(word)) /* Rule 3: its owner must be dead, not merely late. */
        return client_is_gone(pool, LOAD(e->owner), now);
    return holds_chunk(word) && !entry_is_held(pool, e, word, now);
}

bool entry_is_garbage(const shmc_pool *pool, const entry *e, uint64_t word) {
    return state_of(word) != LIVE || entry_is_cleared(pool, e);
}

bool entry_kill(const shmc_pool *pool, entry *e, uint64_t word) {
    ASSERT(holds_chunk(word) && writer_lock_is_taken(pool));
    uint64_t next = (generation_of(word) + 1) << GENERATION_SHIFT | DYING;
    if (!atomic_compare_exchange_strong(&e->word, &word, next))
        return false;
    /* Rule 1: whoever sees a later write to the entry or its bytes sees the new generation. */
    atomic_thread_fence(memory_order_release);
    if (pins_of(word))
        ADD(pool->header->expired_pins, pins_of(word));
    return true;
}
