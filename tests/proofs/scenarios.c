/* The operations that are stepped, each from a pool that makes it take a certain path. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "stepping.h"

/* A full pool has three prompts of four one-page chunks: 0 to 3, 4 to 7 and 8 to 11. */
#define SMALL(number) (1u << 24 | (number))
enum { PROMPT = 4, NEW = SMALL(12), NEW_AND_LARGE = 3u << 24 };

/* ---- Pools ---- */

static void store_prompts(user *u, uint32_t chunks) {
    for (uint32_t i = 0; i < chunks; i++)
        REQUIRE(put(u, SMALL(i), i % PROMPT ? SMALL(i - 1) : NO_KEY) == SHMC_OK);
}

static void roomy(user *u) { store_prompts(u, 5); }
static void full(user *u) { store_prompts(u, PAGES); }

static void full_of_leaked_pins(user *u) {
    full(u);
    shmc_hold leak;
    for (uint32_t i = 0; i < PAGES; i++)
        REQUIRE(pin(u, SMALL(i), 0, &leak) == SHMC_OK);
    pass_timeouts();
}

/* Every third chunk is leased, so a chunk of three pages fits only if one of them is moved. */
static void full_with_leases(user *u) {
    full(u);
    for (uint32_t i = 1; i < PAGES; i += 3) {
        shmc_key leased = packed(SMALL(i));
        REQUIRE(shmc_lookup(u->client, (char *)&leased, 1, TIMEOUT_MS) == 1);
    }
}

static void at_quota(user *u) {
    roomy(u);
    REQUIRE(shmc_set_quotas(u->client, &(shmc_quota){5 * SHMC_PAGE, "main"}, 1) == SHMC_OK);
}

static void tenant_at_quota(user *u) {
    shmc_set_tenancy(u->client->pool, 5 * SHMC_PAGE, 0);
    u->tenant = TENANT;
    roomy(u);
}

/* Chunk 3 is deleted, but a pin keeps its bytes and its place in the index. */
static void deleted_but_pinned(user *u) {
    roomy(u);
    shmc_hold leak;
    REQUIRE(pin(u, SMALL(3), 0, &leak) == SHMC_OK && erase(u, SMALL(3)) == SHMC_OK);
}

static void missing_a_head(user *u) {
    roomy(u);
    REQUIRE(erase(u, SMALL(0)) == SHMC_OK);
}

/* Deleted bytes lie in a gap, behind a newer chunk and under a pin, between chunks that stay. */
static void due_to_erase(user *u) {
    deleted_but_pinned(u);
    REQUIRE(put(u, NEW_AND_LARGE, NO_KEY) == SHMC_OK && erase(u, NEW_AND_LARGE) == SHMC_OK);
    REQUIRE(put(u, NEW, NO_KEY) == SHMC_OK);
}

static void let_a_client_die(user *u, bool uses_device) {
    roomy(u);
    pid_t child = fork();
    if (!child) {
        user dead;
        shmc_hold hold;
        REQUIRE(join(&dead, u->client->pool, "main", 7) == SHMC_OK);
        REQUIRE(!uses_device || shmc_note_device(dead.client, 1, 0, "batch") == SHMC_OK);
        REQUIRE(reserve(&dead, NEW, SMALL(4), &hold) == SHMC_OK);
        _exit(pin(&dead, SMALL(1), 1, &hold));
    }
    int status;
    REQUIRE(waitpid(child, &status, 0) == child && status == 0);
    timeline->now += SECOND;
}

static void left_by_the_dead(user *u) { let_a_client_die(u, false); }
/* Its bytes are kept for a while, but its key is not. */
static void left_by_a_dead_device(user *u) { let_a_client_die(u, true); }

static void due_to_learn(user *u) {
    full(u);
    u->client->pool->policy->stores_since_learning = 1 << 20;
}

/* "idle" is the namespace that a new name will displace. */
static void out_of_namespaces(user *u) {
    shmc_pool *pool = u->client->pool;
    roomy(u);
    for (uint32_t i = 1; i < pool->namespace_count; i++) {
        char name[16];
        snprintf(name, sizeof name, i == 1 ? "idle" : "%u", i);
        user passing;
        REQUIRE(join(&passing, pool, name, i) == SHMC_OK);
        leave(&passing);
    }
}

/* ---- Operations. Whatever can be done before or after the stepping is. ---- */

enum { BATCH = 3 };
static test_key key;
static shmc_key keys[BATCH];
static uint64_t buffers[BATCH][SIZES_USED * SHMC_PAGE / 8];
static shmc_value values[BATCH];
static int64_t loaded;
static bool expired;
static user guest;

void before_act(user *victim, const scenario *s) {
    key = s->key;
    for (uint32_t i = 0; i < BATCH; i++) {
        keys[i] = packed(key + i);
        values[i] = (shmc_value){.data = buffers[i], .nbytes = size_of(key)};
        fill(victim, key + i, buffers[i]);
    }
}

bool after_act(user *victim) {
    for (uint32_t i = 0; i < loaded; i++)
        REQUIRE(is_payload(victim, key + i, buffers[i]));
    if (guest.client) {
        get(&guest, key);
        REQUIRE(put(&guest, key + 1, NO_KEY) >= SHMC_OK);
        leave(&guest);
    }
    return expired;
}

static void store_under(user *u, test_key parent) {
    REQUIRE(shmc_put(u->client, (char *)&key, sizeof key, (char *)&parent,
                     parent ? sizeof parent : 0, buffers[0], size_of(key), 0, NULL) >= SHMC_OK);
}

static void store(user *u) { store_under(u, NO_KEY); }
static void store_child(user *u) { store_under(u, SMALL(2)); }

static void store_from_device(user *u) {
    REQUIRE(shmc_note_device(u->client, 1, 0, "batch") == SHMC_OK);
    store_child(u);
}

static void store_for_tenant(user *u) {
    REQUIRE(shmc_put_in_epoch(u->client, (char *)&key, sizeof key, NULL, 0, buffers[0],
                              size_of(key), 0, NULL, SHMC_ANY_EPOCH,
                              &(shmc_origin){.tenant = TENANT}) >= SHMC_OK);
}

static void store_prefix(user *u) {
    REQUIRE(shmc_put_prefix(u->client, (char *)keys, 2, 0, values, 2, SHMC_ANY_EPOCH) >= 0);
}

static void reserve_and_abort(user *u) {
    shmc_hold hold;
    if (reserve(u, key, SMALL(4), &hold) != SHMC_OK)
        return;
    memset(bytes_of(u, &hold), 0xee, hold.nbytes);
    shmc_abort(u->client, &hold);
}

static void delete_chunk(user *u) { REQUIRE(erase(u, key) >= SHMC_OK); }

static void clear(user *u) {
    REQUIRE(shmc_clear(u->client) == SHMC_OK);
    sweep(u);
}

static void erase_once(user *u) { REQUIRE(erase_bytes(u) >= SHMC_OK); }

static void look_up(user *u) { REQUIRE(shmc_lookup(u->client, (char *)keys, BATCH, 1000) >= 0); }

static void copy_out(user *u) {
    size_t culprit;
    loaded = shmc_get_prefix(u->client, (char *)keys, values, BATCH, &culprit);
    REQUIRE(loaded >= 0);
}

static void read_in_place(user *u) {
    shmc_hold hold;
    if (pin(u, key, 0, &hold) != SHMC_OK)
        return;
    memcpy(buffers[0], bytes_of(u, &hold), size_of(key));
    bool renewed = shmc_renew(u->client, &hold) == SHMC_OK;
    loaded = shmc_release(u->client, &hold) == SHMC_OK;
    REQUIRE(renewed || !loaded);
    REQUIRE(shmc_release(u->client, &hold) == SHMC_OK);
    expired = !loaded;
}

static void leak_a_short_pin(user *u) {
    shmc_hold hold;
    pin(u, key, SHORT_MS, &hold);
}

static void attach_to(user *u, const char *name) {
    int status = join(&guest, u->client->pool, name, 9);
    REQUIRE(status == SHMC_OK || status == SHMC_BUSY);
}

static void attach_to_idle(user *u) { attach_to(u, "idle"); }
static void attach_to_new(user *u) { attach_to(u, "new"); }

static void attach_and_detach(user *u) {
    attach_to_new(u);
    if (guest.client)
        leave(&guest);
}

/* A store that is refused once it has the lock does little but recover. */
static void take_the_lock(user *u) {
    shmc_hold hold;
    int status =
        shmc_reserve(u->client, "big", 3, NULL, 0, SHMC_MAX_CHUNK + 1, NULL, SHMC_ANY_EPOCH, &hold);
    REQUIRE(status == SHMC_FULL || status == SHMC_BUSY);
}

const scenario RECOVERY = {"recovery", NULL, take_the_lock, .key = NEW};

static const scenario SCENARIOS[] = {
    {"store", roomy, store_from_device, .key = NEW},
    {"evict", full, store_child, .key = NEW, .step_recovery = true},
    {"evict-leaked", full_of_leaked_pins, store, .key = NEW},
    {"evict-for-quota", at_quota, store, .key = NEW},
    {"evict-for-tenant", tenant_at_quota, store_for_tenant, .key = NEW},
    {"grow-slab", full, store, .key = NEW_AND_LARGE},
    {"move", full_with_leases, store, .key = NEW_AND_LARGE, .moves = true},
    {"learn", due_to_learn, store, .key = NEW, .learns = true},
    {"store-prefix", full, store_prefix, .key = NEW},
    {"store-again", deleted_but_pinned, store_child, .key = SMALL(3)},
    {"adopt", missing_a_head, store_prefix, .key = SMALL(0)},
    {"take-over-key", left_by_a_dead_device, store, .key = NEW},
    {"abort", roomy, reserve_and_abort, .key = NEW},
    {"delete", full, delete_chunk, .key = SMALL(5)},
    {"clear", roomy, clear, .key = SMALL(0)},
    {"erase", due_to_erase, erase_once, .key = NEW, .erases = true},
    {"sweep", left_by_the_dead, sweep, .key = NEW},
    {"lookup", full, look_up, .key = SMALL(1), .reads_only = true},
    {"get", full, copy_out, .key = SMALL(1), .reads_only = true},
    {"get-moving", full_with_leases, copy_out, .key = SMALL(1), .reads_only = true},
    {"pin", full, read_in_place, .key = SMALL(3), .reads_only = true},
    {"short-pin", full, leak_a_short_pin, .key = SMALL(3), .reads_only = true},
    {"pin-leaked", full_of_leaked_pins, read_in_place, .key = SMALL(3), .reads_only = true},
    {"attach", roomy, attach_and_detach, .key = SMALL(0)},
    {"attach-contested", out_of_namespaces, attach_to_idle, .key = SMALL(0)},
    {"attach-renaming", out_of_namespaces, attach_to_new, .key = SMALL(0)},
};

const scenario *find_scenario(const char *name) {
    for (size_t i = 0; i < COUNT(SCENARIOS); i++)
        if (strcmp(SCENARIOS[i].name, name) == 0)
            return &SCENARIOS[i];
    fail(__FILE__, __LINE__, "no such scenario");
}
