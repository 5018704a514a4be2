/* The writer lock is one word, which holds its holder's client id and a count of acquisitions, or
 * turns. A waiter spins, then sleeps, and then gives up. It takes the lock over only from a holder
 * that is dead. tests/proofs/lock.pml models the takeover.
 *
 * A robust pthread mutex would not do. It names its owner by thread id, so with equal ids in two
 * PID namespaces, the death of a mere waiter would hand it to a third process. */
#include "sync/lock.h"

#include <time.h>

#include "alloc/dirt.h"
#include "sync/journal.h"
#include "sync/liveness.h"
#include "sync/robust_futex.h"
#include "table/chunk.h"

#define TURN_MASK ((UINT64_C(1) << LOCK_TURN_BITS) - 1)
#define LOCK_TIMEOUT (100 * MILLISECOND)

enum { SPINS = 400, FIRST_SLEEP_NS = 20000, LONGEST_SLEEP_NS = 1000000 };

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static bool try_lock(shmc_client *client, uint64_t seen) {
    uint64_t mine = client->id << LOCK_TURN_BITS | ((seen + 1) & TURN_MASK);
    if (!robust_futex_arm(client))
        return false;
    if (atomic_compare_exchange_strong(&client->pool->header->lock, &seen, mine))
        return true;
    robust_futex_disarm(client);
    return false;
}

static bool spin(shmc_client *client) {
    pool_header *header = client->pool->header;
    for (int i = 0; i < SPINS; i++) {
        uint64_t seen = LOAD(header->lock);
        if (seen >> LOCK_TURN_BITS == 0 && try_lock(client, seen))
            return true;
        if (seen == LOAD(header->stuck_lock))
            break;
        relax();
    }
    return false;
}

static bool wait_for_lock(shmc_client *client) {
    pool_header *header = client->pool->header;
    uint64_t first = LOAD(header->lock);
    uint64_t give_up = pool_now(client->pool) + LOCK_TIMEOUT;
    for (long sleep_ns = FIRST_SLEEP_NS;; sleep_ns = MIN(sleep_ns * 2, LONGEST_SLEEP_NS)) {
        uint64_t seen = atomic_load(&header->lock);
        uint64_t holder = seen >> LOCK_TURN_BITS;
        /* Rule 3: the lock is taken from a holder that is dead, but never from one that is slow. */
        bool vacant = !holder || robust_futex_owner_died(client->pool, holder) ||
                      !client_is_alive(client->pool, holder);
        if (vacant && try_lock(client, seen))
            return true;
        if (!vacant && seen == LOAD(header->stuck_lock))
            return false;
        if (pool_now(client->pool) > give_up) {
            /* While this holder still has the lock, other writers give up without waiting. */
            if (!vacant && seen == first)
                STORE(header->stuck_lock, seen);
            return false;
        }
        STORE(header->lock_is_wanted, true);
        nanosleep(&(struct timespec){.tv_nsec = sleep_ns}, NULL);
    }
}

bool lock_acquire(shmc_client *client) {
    if (!spin(client) && !wait_for_lock(client))
        return false;
    if (dirt_note_turn(client->pool, lock_turn(client->pool)))
        STORE(client->pool->header->tenancy.ledger_is_doubted, true);
    /* Rule 4: these do nothing unless the last holder died in the middle of a change. */
    journal_replay(client->pool);
    chunk_finish_removal(client->pool);
    return true;
}

void lock_release(shmc_client *client) {
    pool_header *header = client->pool->header;
    ASSERT(LOAD(header->lock) >> LOCK_TURN_BITS == client->id);
    ASSERT(!LOAD(header->journal_count));
    /* The count of turns wraps, and a later turn must not be taken for the stuck one. */
    if (LOAD(header->stuck_lock))
        STORE(header->stuck_lock, 0);
    atomic_store_explicit(&header->lock, LOAD(header->lock) & TURN_MASK, memory_order_release);
    robust_futex_disarm(client);
}

void lock_give_way(const shmc_pool *pool) {
    if (!LOAD(pool->header->lock_is_wanted) ||
        !atomic_exchange(&pool->header->lock_is_wanted, false))
        return;
    uint32_t turn = lock_turn(pool);
    uint64_t give_up = pool_now(pool) + LONGEST_SLEEP_NS;
    while (lock_turn(pool) == turn && pool_now(pool) < give_up)
        nanosleep(&(struct timespec){.tv_nsec = FIRST_SLEEP_NS}, NULL);
}

uint32_t lock_turn(const shmc_pool *pool) { return LOAD(pool->header->lock) & TURN_MASK; }
