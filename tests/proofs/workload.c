#include "workload.h"

#include <string.h>
#include <unistd.h>

enum { PROMPTS = 48, LONGEST_PROMPT = 8, TENANTS = 12 };

static const char *const SPACES[] = {"a", "b", "limited"};
static const uint32_t PAGE_COUNTS[] = {1, 1, 1, 2, 2, 5, 17};

static uint64_t pick(worker *w, uint64_t limit) { return random_below(&w->user.random, limit); }

bool worker_start(worker *w, uint64_t seed) {
    const char *space = SPACES[seed % COUNT(SPACES)];
    return join(&w->user, w->pool, space, seed) == SHMC_OK;
}

/* Some prompts are hot, so that clients meet on them. */
static test_key pick_prompt(worker *w) {
    uint32_t prompt = (uint32_t)pick(w, pick(w, 2) ? PROMPTS : 3);
    return key_for(PAGE_COUNTS[prompt % COUNT(PAGE_COUNTS)], prompt * LONGEST_PROMPT);
}

static test_key pick_key(worker *w) { return pick_prompt(w) + (test_key)pick(w, LONGEST_PROMPT); }

static uint64_t pick_tenant(worker *w) { return SHMC_FIRST_TENANT + pick(w, TENANTS); }

static void expect(const worker *w, bool condition) { REQUIRE(condition || w->damaged); }

static void note_read(worker *w, test_key key, const void *bytes) {
    expect(w, is_payload(&w->user, key, bytes));
    ADD(w->done->reads, 1);
}

static void note_store(worker *w, int status) {
    expect(w, status >= SHMC_OK);
    ADD(w->done->stores, status == SHMC_OK);
}

/* Now and then of any size, so that slab classes come and go. */
static void store_one(worker *w) {
    test_key key = pick(w, 8) ? pick_key(w) : key_for(1 + (uint32_t)pick(w, MAX_PAGES), 1 << 20);
    w->user.tenant = pick(w, 2) ? pick_tenant(w) : 0;
    note_store(w, put(&w->user, key, key % LONGEST_PROMPT && pick(w, 2) ? key - 1 : NO_KEY));
}

static void store_in_place(worker *w) {
    test_key key = pick_key(w);
    shmc_hold hold;
    if (reserve(&w->user, key, NO_KEY, &hold) != SHMC_OK)
        return;
    memset(bytes_of(&w->user, &hold), 0xee, hold.nbytes);
    if (pick(w, 4)) {
        fill(&w->user, key, bytes_of(&w->user, &hold));
        note_store(w, shmc_commit(w->user.client, &hold));
    }
    shmc_abort(w->user.client, &hold);
}

/* As an engine does: look up, load what is there, store the rest. */
static void serve_prompt(worker *w) {
    test_key first = pick_prompt(w);
    size_t length = 1 + pick(w, MIN(LONGEST_PROMPT, MAX_VALUE / size_of(first))), culprit;
    shmc_key keys[LONGEST_PROMPT];
    shmc_value values[LONGEST_PROMPT];
    uint8_t *places[LONGEST_PROMPT];
    for (uint32_t i = 0; i < length; i++) {
        keys[i] = packed(first + i);
        places[i] = (uint8_t *)w->user.buffer + i * size_of(first);
        values[i] = (shmc_value){.data = places[i], .nbytes = size_of(first)};
    }
    shmc_client *client = w->user.client;
    int64_t found = shmc_lookup(client, (char *)keys, length, w->leaks && !pick(w, 64));
    REQUIRE(found >= 0);
    int64_t loaded = shmc_get_prefix(client, (char *)keys, values, (size_t)found, &culprit);
    expect(w, loaded >= 0);
    size_t start = (size_t)MAX(loaded, 0);
    for (uint32_t i = 0; i < length; i++) {
        if (i < start)
            note_read(w, first + i, places[i]);
        else
            fill(&w->user, first + i, places[i]);
    }
    REQUIRE(shmc_put_prefix(client, (char *)keys, length, start, values + start, length - start,
                            SHMC_ANY_EPOCH) >= 0);
    if (!pick(w, 16))
        REQUIRE(shmc_retain(client, (char *)keys, length, 1) >= 0);
    if (!pick(w, 64))
        REQUIRE(shmc_free_unshared(client, (char *)keys, length) >= 0);
}

static void read_in_place(worker *w) {
    test_key key = pick_key(w);
    shmc_hold hold;
    if (pin(&w->user, key, w->leaks && pick(w, 2), &hold) != SHMC_OK)
        return;
    expect(w, hold.nbytes == size_of(key));
    REQUIRE(hold.offset + hold.nbytes <= w->pool->size);
    if (w->dawdles && !pick(w, 200))
        usleep(5000);
    memcpy(w->user.buffer, bytes_of(&w->user, &hold), MIN(hold.nbytes, MAX_VALUE));
    if (w->leaks && !pick(w, 1000))
        return;
    if (!pick(w, 4))
        shmc_renew(w->user.client, &hold);
    if (shmc_release(w->user.client, &hold) == SHMC_OK)
        note_read(w, key, w->user.buffer);
    else
        ADD(w->done->expired, 1);
}

static void attach_again(worker *w) {
    user old = w->user;
    if (worker_start(w, pick(w, UINT64_MAX)))
        leave(&old);
    else
        w->user = old;
}

static void keep_house(worker *w) {
    shmc_client *client = w->user.client;
    char problem[200];
    switch (pick(w, 9)) {
    case 0:
        REQUIRE(shmc_clear(client) == SHMC_OK);
        break;
    case 1:
        if (shmc_check(client, problem, sizeof problem) < SHMC_OK && !w->damaged)
            fail(__FILE__, __LINE__, problem);
        break;
    case 2:
        shmc_set_quotas(client, &(shmc_quota){(20 + pick(w, 200)) * SHMC_PAGE, "lim*"}, 1);
        break;
    case 3: {
        const shmc_stats *stats = stats_of(w->pool);
        REQUIRE(stats->evictable_bytes + stats->pinned_bytes + stats->writing_bytes <=
                stats->capacity_bytes);
        break;
    }
    case 4:
        sweep(&w->user);
        break;
    case 5:
        expect(w, erase_bytes(&w->user) >= SHMC_OK);
        break;
    case 6: {
        shmc_tenancy_stats stats;
        shmc_read_tenancy(w->pool, 0, &stats);
        shmc_set_tenancy(w->pool, pick(w, 100) * SHMC_PAGE, 0);
        REQUIRE(shmc_purge(client, pick_tenant(w)) >= SHMC_OK);
        break;
    }
    default:
        attach_again(w);
    }
}

void worker_act(worker *w) {
    uint64_t choice = pick(w, 100);
    if (choice < 25)
        store_one(w);
    else if (choice < 35)
        store_in_place(w);
    else if (choice < 60)
        serve_prompt(w);
    else if (choice < 95)
        read_in_place(w);
    else if (choice < 99)
        REQUIRE(erase(&w->user, pick_key(w)) >= SHMC_OK);
    else
        keep_house(w);
    ADD(w->done->operations, 1);
}
