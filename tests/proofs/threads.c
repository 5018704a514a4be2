/* Threads on one mapping, for the sanitizers and for other architectures. Half of them have a
 * client each, and the others share one. No pin times out, so there is no race by design: every
 * read must be ordered with every write by the pool's own atomics.
 *
 * usage: threads OPERATIONS_EACH */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "workload.h"

enum { THREADS = 6, PAGES = 400, HOUR_MS = 3600000 };

static shmc_pool *pool;
static user shared;
static progress done;
static uint64_t operations;

static void *work_alone(void *seed) {
    worker w = {.pool = pool, .done = &done};
    while (!worker_start(&w, (uintptr_t)seed)) {
    }
    for (uint64_t i = 0; i < operations; i++)
        worker_act(&w);
    leave(&w.user);
    return NULL;
}

static void *share_a_client(void *seed) {
    user u = {shared.client, shared.scope, (uintptr_t)seed, malloc(MAX_VALUE), 0};
    for (uint64_t i = 0; i < operations; i++) {
        test_key key = key_for(1, (uint32_t)random_below(&u.random, 16));
        if (!get(&u, key))
            REQUIRE(put(&u, key, NO_KEY) >= SHMC_OK);
        else if (i % 4 == 0)
            REQUIRE(erase(&u, key) >= SHMC_OK);
    }
    free(u.buffer);
    return NULL;
}

int main(int argc, char **argv) {
    REQUIRE(argc == 2);
    operations = strtoull(argv[1], NULL, 10);
    pool = new_pool(PAGES, HOUR_MS);
    REQUIRE(shmc_force_copy_loop("portable") == SHMC_OK); /* which the sanitizers can see */
    REQUIRE(join(&shared, pool, "a", 0) == SHMC_OK);
    pthread_t threads[THREADS];
    for (uintptr_t i = 0; i < THREADS; i++)
        REQUIRE(!pthread_create(&threads[i], NULL, i % 2 ? share_a_client : work_alone, (void *)i));
    for (size_t i = 0; i < THREADS; i++)
        REQUIRE(!pthread_join(threads[i], NULL));

    const shmc_stats *stats = stats_of(pool);
    REQUIRE(!done.expired && !stats->pinned_bytes && !stats->writing_bytes);
    printf("{\"stores\": %lu, \"reads\": %lu, \"evictions\": %lu}\n", stats->counters.stores,
           stats->counters.read_hits, stats->evictions);
    require_no_byte_is_lost(&shared);
    leave(&shared);
    shmc_close(pool);
    return 0;
}
