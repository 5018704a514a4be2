/* The sweep expires leaked pins, reservations and old chunks, frees garbage, finds chunks whose
 * parent has gone, shows the eviction policy which chunks were hit, and repairs the ledger. */
#include "api/sweep.h"

#include "alloc/dirt.h"
#include "evict/clock.h"
#include "evict/ledger.h"
#include "sync/liveness.h"
#include "sync/lock.h"
#include "table/chunk.h"
#include "table/entry.h"
#include "table/origin.h"

enum {
    STEPS_PER_STORE = 32,
    REMOVALS_PER_TURN = 64, /* so that maintenance never holds the lock for long */
};

/* A reservation is committed without the lock, so its word is final only once its owner is dead. */
static bool is_garbage(const shmc_pool *pool, const entry *e, uint64_t now) {
    uint64_t word = entry_word(e);
    return holds_chunk(word) && entry_is_garbage(pool, e, word) &&
           entry_is_evictable(pool, e, word, now) && (!is_reserved(word) || entry_word(e) == word);
}

static bool collect(const shmc_pool *pool, uint32_t number, uint64_t now) {
    return is_garbage(pool, entry_at(pool, number), now) && chunk_evict(pool, number, now);
}

/* Does the pool have chunks that time alone can change? */
static bool has_timers(const shmc_pool *pool) {
    return pool_limits_age(pool) || LOAD(pool->header->tenancy.retained_pages);
}

static void run_timers(const shmc_pool *pool, entry *e, uint64_t now) {
    uint64_t word = entry_word(e);
    if (state_of(word) != LIVE)
        return;
    retention_tidy(pool, e, now);
    if (pool_limits_age(pool))
        origin_expire(pool, e, word, now);
}

void sweep_a_little(const shmc_pool *pool, uint64_t now) {
    ASSERT(writer_lock_is_taken(pool));
    pool_header *header = pool->header;
    uint32_t used = entries_used(pool), number = header->sweep_cursor;
    for (uint32_t i = FIRST_ENTRY; i < MIN(used, FIRST_ENTRY + STEPS_PER_STORE); i++, number++) {
        if (number < FIRST_ENTRY || number >= used)
            number = FIRST_ENTRY;
        entry *e = entry_at(pool, number);
        if (header->orphan_watch) {
            header->orphan_watch--;
            clock_note_if_stranded(pool, number, now);
        }
        uint64_t word = LOAD(e->word);
        if (pins_of(word) || state_of(word) == WRITING)
            entry_expire(pool, e, now);
        if (!holds_chunk(word))
            continue;
        if (!entry_is_garbage(pool, e, word))
            policy_observe(pool, e);
        else if (!collect(pool, number, now) && state_of(word) != WRITING)
            chunk_disown(pool, number); /* a stopped writer keeps its bytes, but not its prefix */
    }
    header->sweep_cursor = number;
    /* Times are not urgent, and are on other cache lines. So only one entry in a turn is looked at,
     * and which one varies from round to round. */
    if (has_timers(pool))
        run_timers(pool, entry_at(pool, number - 1 - (uint32_t)now % STEPS_PER_STORE), now);
    /* These entries then arrive during the copy, in time for the next store. */
    for (uint32_t i = 0; i < STEPS_PER_STORE; i++)
        __builtin_prefetch(entry_at(pool, number + i));
}

void sweep_hidden(shmc_client *client, found_entry hidden) {
    const shmc_pool *pool = client->pool;
    if (!lock_acquire(client))
        return;
    if (entry_is_unchanged(entry_at(pool, hidden.number), hidden.word))
        chunk_evict(pool, hidden.number, pool_now(pool));
    lock_release(client);
}

static bool clean_up(shmc_client *client, const uint32_t *numbers, size_t count) {
    const shmc_pool *pool = client->pool;
    if (!lock_acquire(client))
        return false;
    uint64_t now = pool_now(pool);
    for (size_t i = 0; i < count; i++)
        if (!collect(pool, numbers[i], now))
            ledger_review(pool, numbers[i]);
    lock_release(client);
    lock_give_way(pool);
    return true;
}

/* Looks without the lock, and takes it only when there is something to change. */
int shmc_sweep(shmc_client *client, uint32_t *cursor, uint32_t count) {
    int status = shmc_usable(client);
    if (status != SHMC_OK)
        return status;
    const shmc_pool *pool = client->pool;
    if (!*cursor) {
        client_reap(pool, SHMC_MAX_CLIENTS);
        if (count)
            ledger_begin_review(pool);
        /* A holder that died in mid-step may have left an entry that only recovery frees. */
        if ((LOAD(pool->header->removing) || LOAD(pool->header->journal_count)) &&
            lock_acquire(client))
            lock_release(client);
    }
    uint64_t now = pool_now(pool);
    uint32_t used = entries_used(pool), garbage[REMOVALS_PER_TURN];
    uint32_t end = (uint32_t)MIN((uint64_t)*cursor + count, used);
    size_t found = 0;
    bool is_timed = has_timers(pool), has_ledger = ledger_exists(pool);
    for (uint32_t number = MAX(*cursor, FIRST_ENTRY); number < end; number++) {
        entry *e = entry_at(pool, number);
        entry_expire(pool, e, now);
        if (is_timed)
            run_timers(pool, e, now);
        uint64_t word = entry_word(e);
        if (holds_chunk(word) && entry_is_unwanted(pool, e, word))
            dirt_mark(pool, LOAD(e->page), pages_of(e)); /* even if it is held: see api/erase.c */
        if (is_garbage(pool, e, now) || (has_ledger && ledger_is_behind(pool, number)))
            garbage[found++] = number;
        if (found == REMOVALS_PER_TURN || (found && number + 1 == end)) {
            if (!clean_up(client, garbage, found))
                status = SHMC_BUSY;
            found = 0;
        }
    }
    *cursor = end < used ? end : 0;
    return status;
}
