/* Each copy loop that this CPU has, with and without helper threads, gathering and scattering
 * spans of odd lengths at odd addresses. Not a byte beside them may change. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "harness.h"

enum { ROUNDS = 24, MAX_SPANS = 9, ARENA = 4 << 20, PAGES = 2048 };

static uint8_t source[ARENA], target[ARENA], expected[ARENA], row[ARENA];

/* Cuts `nbytes` into spans of the arena, with gaps between them. Returns how many. */
static size_t cut(uint64_t *random, uint8_t *arena, size_t nbytes, shmc_span *spans) {
    size_t count = 1 + random_below(random, MAX_SPANS);
    for (size_t i = 0; i < count; i++) {
        size_t length = i + 1 == count ? nbytes : random_below(random, nbytes + 1);
        arena += random_below(random, 130);
        spans[i] = (shmc_span){(uintptr_t)arena, length};
        arena += length;
        nbytes -= length;
    }
    return count;
}

static void round_trip(user *u, size_t nbytes) {
    shmc_span spans[MAX_SPANS];
    size_t count = cut(&u->random, source, nbytes, spans), at = 0;
    for (size_t i = 0; i < count; at += spans[i++].length)
        memcpy(row + at, (void *)spans[i].address, spans[i].length);
    REQUIRE(shmc_put(u->client, "k", 1, NULL, 0, spans, nbytes, count, NULL) == SHMC_OK);

    shmc_hold hold;
    REQUIRE(shmc_pin(u->client, "k", 1, 0, &hold) == SHMC_OK && hold.nbytes == nbytes);
    REQUIRE(memcmp(bytes_of(u, &hold), row, nbytes) == 0);
    REQUIRE(shmc_release(u->client, &hold) == SHMC_OK);

    size_t reach = nbytes + SHMC_PAGE;
    memset(target, 0xa5, reach);
    memset(expected, 0xa5, reach);
    count = cut(&u->random, target, nbytes, spans);
    at = 0;
    for (size_t i = 0; i < count; at += spans[i++].length)
        memcpy(expected + ((uint8_t *)spans[i].address - target), row + at, spans[i].length);
    REQUIRE(shmc_get(u->client, "k", 1, spans, nbytes, count, NULL) == SHMC_OK);
    REQUIRE(memcmp(target, expected, reach) == 0);
    REQUIRE(shmc_delete(u->client, "k", 1) == SHMC_OK);
}

int main(void) {
    shmc_pool *pool = new_pool(PAGES, 3600000);
    user u;
    REQUIRE(join(&u, pool, "copies", 1) == SHMC_OK);
    for (size_t i = 0; i < ARENA; i++)
        source[i] = (uint8_t)random_below(&u.random, 256);

    const char *loops[] = {NULL, "portable", "avx2", "avx512"};
    const size_t limits[] = {200, 70 << 10, 3 << 20};
    uint64_t copies = 0;
    for (size_t loop = 0; loop < COUNT(loops); loop++) {
        if (shmc_force_copy_loop(loops[loop]) != SHMC_OK)
            continue;
        for (unsigned i = 0; i < ROUNDS; i++, copies++) {
            shmc_set_copy_threads(i % 2 ? 3 : 1);
            round_trip(&u, random_below(&u.random, limits[i % COUNT(limits)]));
        }
    }
    require_no_byte_is_lost(&u);
    leave(&u);
    shmc_close(pool);
    printf("{\"copies\": %lu}\n", copies);
    return 0;
}
