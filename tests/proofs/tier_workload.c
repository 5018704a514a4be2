#include "tier_workload.h"

#include <string.h>

enum { MAX_KEYS = 4, BATCH = 8 };

static size_t count_for(uint32_t seed) { return 1 + seed % MAX_KEYS; }
static unsigned options_for(uint32_t seed) { return seed % 16; }

uint64_t ask(user *u, uint32_t seed) {
    shmc_key keys[MAX_KEYS];
    for (uint32_t i = 0; i < MAX_KEYS; i++)
        keys[i] = packed(seed + i);
    int64_t ticket = shmc_tier_ask(u->client, (char *)keys, count_for(seed), options_for(seed));
    REQUIRE(ticket >= 0);
    return (uint64_t)ticket;
}

static test_key key_in(const shmc_key *key) {
    test_key result;
    REQUIRE(key->length == sizeof result);
    memcpy(&result, key->bytes, sizeof result);
    return result;
}

uint64_t take(shmc_pool *pool) {
    shmc_tier_request request;
    unsigned options;
    uint64_t ticket = shmc_tier_take(pool, &request, &options);
    if (!ticket)
        return 0;
    uint32_t seed = key_in(&request.keys[0]);
    REQUIRE(request.count == count_for(seed) && options == options_for(seed));
    REQUIRE(request.is_delete == !!(options & SHMC_TIER_DELETE));
    REQUIRE(strcmp(request.namespace_name, "main") == 0);
    for (uint32_t i = 0; i < request.count; i++)
        REQUIRE(key_in(&request.keys[i]) == seed + i);
    return ticket;
}

test_key write_behind(user *u, uint64_t handle) {
    const shmc_pool *pool = u->client->pool;
    shmc_tier_chunk chunk;
    shmc_hold hold;
    if (shmc_tier_find(pool, handle, &chunk) != SHMC_OK ||
        shmc_tier_pin(u->client, handle, &hold) != SHMC_OK)
        return NO_KEY;
    test_key key = key_in(&chunk.key);
    REQUIRE(hold.nbytes == size_of(key) && strcmp(chunk.namespace_name, "main") == 0);
    memcpy(u->buffer, bytes_of(u, &hold), hold.nbytes);
    bool wanted = shmc_tier_is_current(pool, handle);
    if (shmc_release(u->client, &hold) != SHMC_OK || !wanted)
        return NO_KEY;
    REQUIRE(is_payload(u, key, u->buffer));
    return key;
}

size_t follow_ring(user *u, size_t most, bool skip_unfilled, test_key *last) {
    shmc_pool *pool = u->client->pool;
    size_t copied = 0;
    while (most && shmc_tier_backlog(pool, 0)) {
        shmc_tier_commit commits[BATCH];
        uint64_t lost;
        size_t count = shmc_tier_commits(pool, 0, commits, MIN(most, BATCH), &lost);
        if (!count && !lost && !skip_unfilled)
            break;
        for (size_t i = 0; i < count; i++) {
            test_key key = write_behind(u, commits[i].handle);
            copied += key != NO_KEY;
            *last = key ? key : *last;
        }
        REQUIRE(lost + count <= shmc_tier_backlog(pool, 0));
        shmc_tier_advance(pool, 0, MAX(lost + count, 1));
        most -= count;
    }
    return copied;
}
