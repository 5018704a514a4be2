/* The writer lock: one word, holding its holder's id and a count of turns.
 *
 * A robust pthread mutex will not do. It names its owner by thread id, and with equal ids in two
 * PID namespaces the death of a mere waiter hands it to a third process. */
#include "sync/lock.h"

#include <time.h>

#include "sync/journal.h"
#include "sync/liveness.h"
#include "sync/robust_futex.h"
#include "table/chunk.h"

#define TURN_MASK ((UINT64_C(1) << LOCK_TURN_BITS) - 1)
#define PATIENCE (100 * MILLISECOND)

enum { SPINS = 400, FIRST_NAP_NS = 20000, LONGEST_NAP_NS = 1000000 };

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static bool seize(shmc_client *client, uint64_t seen) {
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
        if (seen >> LOCK_TURN_BITS == 0 && seize(client, seen))
            return true;
        if (seen == LOAD(header->stuck_lock))
            break;
        relax();
    }
    return false;
}

static bool sleep_for_it(shmc_client *client) {
    pool_header *header = client->pool->header;
    uint64_t first = LOAD(header->lock);
    uint64_t give_up = pool_now(client->pool) + PATIENCE;
    for (long nap = FIRST_NAP_NS;; nap = MIN(nap * 2, LONGEST_NAP_NS)) {
        uint64_t seen = atomic_load(&header->lock);
        uint64_t holder = seen >> LOCK_TURN_BITS;
        /* Rule 3: it is taken only from the dead, never from the slow. */
        bool vacant = !holder || robust_futex_owner_died(client->pool, holder) ||
                      !client_is_alive(client->pool, holder);
        if (vacant && seize(client, seen))
            return true;
        if (!vacant && seen == LOAD(header->stuck_lock))
            return false;
        if (pool_now(client->pool) > give_up) {
            /* Spare the others this wait for as long as the same turn lasts. */
            if (!vacant && seen == first)
                STORE(header->stuck_lock, seen);
            return false;
        }
        nanosleep(&(struct timespec){.tv_nsec = nap}, NULL);
    }
}

bool lock_acquire(shmc_client *client) {
    if (!spin(client) && !sleep_for_it(client))
        return false;
    /* Rule 4. Both do nothing unless the last holder died at work. */
    journal_replay(client->pool);
    chunk_finish_removal(client->pool);
    return true;
}

void lock_release(shmc_client *client) {
    pool_header *header = client->pool->header;
    /* The count of turns wraps, and a later turn must not be taken for the stuck one. */
    if (LOAD(header->stuck_lock))
        STORE(header->stuck_lock, 0);
    atomic_store_explicit(&header->lock, LOAD(header->lock) & TURN_MASK, memory_order_release);
    robust_futex_disarm(client);
}
