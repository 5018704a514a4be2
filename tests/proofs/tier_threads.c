/* Clients and a daemon as threads on one mapping, for the sanitizers. The clients store, hit, ask,
 * withdraw and clear. The daemon serves the queue, follows the ring, and scans for hits.
 *
 * usage: tier_threads OPERATIONS_EACH */
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>

#include "tier_workload.h"

enum { CLIENTS = 3, READERS = 2, PAGES = 200, KEYS = 400, PROMPT = 4, HOUR_MS = 3600000 };

static shmc_pool *pool;
static uint64_t operations;
static _Atomic unsigned clients_left = CLIENTS;
static _Atomic uint64_t served, written, hits;

static void read_ahead(user *u, uint32_t first) {
    shmc_key keys[PROMPT];
    shmc_hold pins[PROMPT] = {0};
    for (uint32_t i = 0; i < PROMPT; i++)
        keys[i] = packed(key_for(1, first + i));
    int64_t present = shmc_tier_pin_prefix(u->client, (char *)keys, PROMPT, pins);
    shmc_tier_renew_pins(u->client, pins, PROMPT);
    for (uint32_t i = 0; i < present; i++)
        REQUIRE(is_payload(u, key_for(1, first + i), bytes_of(u, &pins[i])));
    shmc_tier_release_pins(u->client, pins, PROMPT);
}

static void *be_a_client(void *seed) {
    user u;
    while (join(&u, pool, "main", (uintptr_t)seed) != SHMC_OK) {
    }
    for (uint64_t i = 0; i < operations; i++) {
        uint32_t number = (uint32_t)random_below(&u.random, KEYS);
        test_key key = key_for(1, number);
        if (!get(&u, key))
            REQUIRE(put(&u, key, number % PROMPT ? key - 1 : NO_KEY) >= SHMC_OK);
        read_ahead(&u, number - number % PROMPT);
        uint64_t ticket = ask(&u, number);
        sched_yield();
        shmc_tier_reply reply;
        if (ticket && shmc_tier_get_reply(pool, ticket, &reply))
            REQUIRE(reply.reached == (uint8_t)ticket && reply.before_remote == (uint8_t)~ticket);
        if (ticket && i % 2)
            shmc_tier_finish(pool, ticket);
        if (i % 64 == 0)
            shmc_tier_note_clear(pool, 2 + number);
    }
    leave(&u);
    clients_left--;
    return NULL;
}

static void *serve_requests(void *unused) {
    for (; clients_left; sched_yield())
        for (uint64_t ticket; (ticket = take(pool)); served++) {
            shmc_tier_set_reply(pool, ticket,
                                &(shmc_tier_reply){(uint8_t)~ticket, (uint8_t)ticket, 0});
            shmc_tier_finish(pool, ticket);
        }
    return unused;
}

static void write_and_maintain(user *daemon) {
    static uint32_t seen[2 * PAGES], cursor;
    static uint64_t handles[PAGES], scopes[SHMC_TIER_PENDING_CLEARS + 1];
    for (uint64_t round = 0; clients_left; round++, sched_yield()) {
        test_key last;
        written += follow_ring(daemon, 64, false, &last);
        if (round % 16)
            continue;
        shmc_tier_scan_hits(pool, seen, COUNT(seen));
        size_t count =
            shmc_tier_take_hits(pool, seen, COUNT(seen), 0, &cursor, handles, COUNT(handles));
        for (size_t i = 0; i < count; i++)
            hits += write_behind(daemon, handles[i]) != NO_KEY;
        shmc_tier_read_pending_clears(pool, scopes);
        shmc_tier_drop_read_clears(pool);
        shmc_tier_sweep(pool);
    }
}

int main(int argc, char **argv) {
    REQUIRE(argc == 2);
    operations = strtoull(argv[1], NULL, 10);
    pool = new_pool(PAGES, HOUR_MS);
    REQUIRE(shmc_force_copy_loop("portable") == SHMC_OK); /* which the sanitizers can see */
    user daemon;
    REQUIRE(join(&daemon, pool, "main", 0) == SHMC_OK && shmc_tier_claim(daemon.client) == SHMC_OK);
    shmc_tier_switch(pool, 1, "");
    pthread_t threads[CLIENTS + READERS];
    for (uintptr_t i = 0; i < COUNT(threads); i++)
        REQUIRE(!pthread_create(&threads[i], NULL, i < CLIENTS ? be_a_client : serve_requests,
                                (void *)(i + 1)));
    write_and_maintain(&daemon);
    for (size_t i = 0; i < COUNT(threads); i++)
        REQUIRE(!pthread_join(threads[i], NULL));

    printf("{\"served\": %lu, \"written\": %lu, \"hits\": %lu}\n", served, written, hits);
    REQUIRE(!stats_of(pool)->pinned_bytes);
    require_no_byte_is_lost(&daemon);
    leave(&daemon);
    shmc_close(pool);
    return 0;
}
