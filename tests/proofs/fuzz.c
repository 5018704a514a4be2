/* Damages a busy pool at random, and then opens it, reads its stats, checks it and uses it. No
 * answer is wrong for a damaged pool, but a crash is, or a hang, or a write outside the file.
 * And a pool that the checker passes must stay sound when it is used.
 *
 * usage: fuzz FIRST_SEED CASES */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "stepping.h"
#include "workload.h"

enum { ROOM = 160, CASES_PER_POOL = 50, OPERATIONS = 60, CASE_SECONDS = 60 };

static uint64_t seed;
static progress done;
static struct {
    uint64_t refused, damaged, passed;
} outcomes;

static uint64_t pick(uint64_t limit) { return random_below(&seed, limit); }

typedef struct {
    void *start;
    size_t size;
} region;

/* Most of the file is unused, so damage is aimed at the parts that are not. */
static region pick_region(const shmc_pool *pool) {
    pool_header *header = pool->header;
    const region regions[] = {
        {header, offsetof(pool_header, journal) + 4 * sizeof(journal_write)},
        {&header->entries_used,
         offsetof(pool_header, gap_bins[64]) - offsetof(pool_header, entries_used)},
        {header->slab_chunk_pages, 8 * sizeof(uint32_t)},
        {header->slabs, 8 * sizeof(chunk_group)},
        {&header->sweep_cursor,
         offsetof(pool_header, quotas[1]) - offsetof(pool_header, sweep_cursor)},
        {pool->clients, 3 * sizeof(client_slot)},
        {&pool->namespaces[pick(3)], offsetof(namespace_slot, stripes)},
        {pool->namespaces[pick(3)].name, 16},
        {pool->policy, 2 * CACHE_LINE + 64},
        {pool->policy, sizeof(policy_state)},
        {pool->tier, 2 * SHMC_PAGE},
        {pool->index, pool->bucket_count * sizeof(index_bucket)},
        {pool->ghosts, pool->ghost_count * sizeof(uint64_t)},
        {pool->entries, FIRST_ENTRY * sizeof(entry)},
        {pool->base, pool->data_offset},
    };
    return pick(2) ? regions[pick(COUNT(regions))]
                   : (region){pool->entries, entries_used(pool) * sizeof(entry)};
}

static void damage(const shmc_pool *pool) {
    region r = pick_region(pool);
    uint32_t *words = r.start, *word = &words[pick(MAX(r.size / 4, 1))];
    size_t run = pick((size_t)((uint8_t *)r.start + MAX(r.size, 4) - (uint8_t *)word)) % SHMC_PAGE;
    const uint32_t values[] = {0,
                               UINT32_MAX,
                               UINT32_MAX / 2 + 1,
                               *word + 1,
                               *word - 1,
                               *word ^ 1u << pick(32),
                               (uint32_t)pick(pool->entry_count + 2),
                               (uint32_t)pick(UINT32_MAX),
                               words[pick(MAX(r.size / 4, 1))]};
    if (pick(16))
        *word = values[pick(COUNT(values))];
    else
        memset(word, pick(2) ? 0 : (int)pick(256), run);
}

static void use(shmc_pool *pool) {
    shmc_tier_figures tiers[SHMC_TIERS];
    shmc_tier_stats(pool, tiers, SHMC_TIERS);
    const shmc_stats *stats = stats_of(pool);
    for (uint32_t i = 0; i < stats->client_count; i++)
        REQUIRE((uint32_t)(stats->clients[i].namespace_id + 1) <= pool->namespace_count);

    shmc_client *admin_client;
    char problem[200];
    if (shmc_attach(pool, NULL, "", &admin_client) != SHMC_OK) {
        outcomes.refused++;
        return;
    }
    bool passed = shmc_check(admin_client, problem, sizeof problem) == SHMC_OK;
    *(passed ? &outcomes.passed : &outcomes.damaged) += 1;
    worker w = {.pool = pool, .done = &done, .leaks = true, .damaged = true};
    if (worker_start(&w, pick(UINT64_MAX))) {
        for (int i = 0; i < OPERATIONS; i++)
            worker_act(&w);
        pass_timeouts();
        sweep(&w.user);
        leave(&w.user);
    }
    if (passed && shmc_check(admin_client, problem, sizeof problem) != SHMC_OK)
        fail(__FILE__, __LINE__, problem);
    shmc_detach(admin_client);
}

/* With pins, leases, a reservation and a dead client in it. */
static shmc_pool *busy_pool(void) {
    shmc_pool *pool = new_pool(ROOM, TIMEOUT_MS);
    for (int i = 0; i < 3; i++) {
        worker w = {.pool = pool, .done = &done, .leaks = true};
        REQUIRE(worker_start(&w, (uint64_t)i + 3 * pick(1000)));
        for (uint64_t left = pick(400); left; left--)
            worker_act(&w);
        shmc_hold hold;
        reserve(&w.user, key_for(1, 1 << 21), NO_KEY, &hold);
        client_slot *slot = w.user.client->slot;
        uint64_t id = w.user.client->id;
        leave(&w.user);
        STORE(slot->id, id);
    }
    return pool;
}

static void try_case(const shmc_pool *original, shmc_pool *scratch) {
    size_t size = original->data_offset + ROOM * SHMC_PAGE;
    memcpy(scratch->base, original->base, size);
    for (uint64_t left = pick(4) ? 1 : 1 + pick(40); left; left--)
        damage(scratch);
    bool cut = !pick(50);
    if (cut)
        REQUIRE(ftruncate(scratch->fd, (off_t)pick(pick(2) ? 100 : POOL_BYTES)) == 0);

    shmc_pool *pool;
    uint64_t found;
    if (shmc_open(scratch->fd, &pool, &found) == SHMC_OK) {
        REQUIRE(!cut);
        use(pool);
        shmc_close(pool);
    } else {
        outcomes.refused++;
    }
    REQUIRE(ftruncate(scratch->fd, POOL_BYTES) == 0);
}

static void report_signal(int signal) { fail(__FILE__, __LINE__, strsignal(signal)); }

int main(int argc, char **argv) {
    REQUIRE(argc == 3);
#ifdef SHMC_DEBUG
    assertions_enabled = false; /* they hold only for an undamaged pool */
#endif
    uint64_t first = strtoull(argv[1], NULL, 10), cases = strtoull(argv[2], NULL, 10);
    signal(SIGALRM, report_signal);
    signal(SIGABRT, report_signal);
    shmc_pool *original = NULL, *scratch = new_pool(ROOM, TIMEOUT_MS);
    for (uint64_t i = first; i < first + cases; i++) {
        snprintf(context, sizeof context, "case %lu", i);
        seed = mix(i + 1, UINT64_C(0xd1b54a32d192ed03));
        if (!original || i % CASES_PER_POOL == 0) {
            if (original)
                shmc_close(original);
            original = busy_pool();
        }
        alarm(CASE_SECONDS);
        try_case(original, scratch);
    }
    shmc_close(original);
    shmc_close(scratch);
    printf("{\"refused\": %lu, \"damaged\": %lu, \"passed\": %lu}\n", outcomes.refused,
           outcomes.damaged, outcomes.passed);
    return 0;
}
