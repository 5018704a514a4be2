#include "harness.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "memory.h"
#include "sync/liveness.h"

#define GOLDEN UINT64_C(0x9e3779b97f4a7c15)

char context[256];

void fail(const char *file, int line, const char *what) {
    fprintf(stderr, "%s:%d: broken: %s\n  %s\n", file, line, what, context);
    _exit(1);
}

void *shared_memory(size_t size) {
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    REQUIRE(memory != MAP_FAILED);
    return memory;
}

uint64_t random_below(uint64_t *state, uint64_t limit) {
    *state += GOLDEN;
    return mix(*state, *state ^ UINT64_C(0xe7037ed1a0b428db)) % limit;
}

shmc_pool *new_pool(uint32_t pages, uint32_t pin_timeout_ms) {
    int fd = memfd_create("pool", MFD_CLOEXEC);
    REQUIRE(fd >= 0 && shmc_begin(fd) == SHMC_OK && ftruncate(fd, POOL_BYTES) == 0);
    void *base = shmc_map(fd, POOL_BYTES);
    REQUIRE(base);
    shmc_format(base, &(shmc_config){.size = POOL_BYTES,
                                     .min_chunk = SHMC_PAGE,
                                     .capacity_limit = (uint64_t)pages * SHMC_PAGE,
                                     .seed = GOLDEN,
                                     .pin_timeout_ms = pin_timeout_ms});
    shmc_unmap(base, POOL_BYTES);
    shmc_pool *pool = open_pool(fd);
    close(fd);
    return pool;
}

shmc_pool *open_pool(int fd) {
    shmc_pool *pool;
    uint64_t found;
    REQUIRE(shmc_open(fd, &pool, &found) == SHMC_OK);
    return pool;
}

uint64_t lock_holder(const shmc_pool *pool) {
    return atomic_load(&pool->header->lock) >> (64 - CLIENT_ID_BITS);
}

const shmc_stats *stats_of(const shmc_pool *pool) {
    static _Thread_local shmc_stats stats;
    shmc_read_stats(pool, &stats);
    return &stats;
}

shmc_key packed(test_key key) {
    shmc_key result = {.length = sizeof key};
    memcpy(result.bytes, &key, sizeof key);
    return result;
}

int join(user *u, shmc_pool *pool, const char *name, uint64_t seed) {
    *u = (user){.scope = shmc_tier_scope(name), .random = mix(seed + 1, GOLDEN)};
    int status = shmc_attach(pool, name, "proof", &u->client);
    if (status == SHMC_OK)
        REQUIRE(u->buffer = malloc(MAX_VALUE));
    return status;
}

void leave(user *u) {
    shmc_detach(u->client);
    free(u->buffer);
    u->client = NULL;
}

static uint64_t stride_of(const user *u, test_key key, uint64_t nonce) {
    return mix(u->scope ^ key, nonce | 1) | 1;
}

void fill(user *u, test_key key, void *to) {
    uint64_t *words = to, nonce = random_below(&u->random, UINT64_MAX);
    uint64_t stride = stride_of(u, key, nonce);
    for (size_t i = 0; i < size_of(key) / 8; i++)
        words[i] = nonce + i * stride;
}

bool is_payload(const user *u, test_key key, const void *bytes) {
    const uint64_t *words = bytes;
    uint64_t nonce = words[0], stride = stride_of(u, key, nonce), difference = 0;
    for (size_t i = 0; i < size_of(key) / 8; i++)
        difference |= words[i] ^ (nonce + i * stride);
    return !difference;
}

int put(user *u, test_key key, test_key parent) {
    fill(u, key, u->buffer);
    return shmc_put_in_epoch(u->client, (char *)&key, sizeof key, (char *)&parent,
                             parent ? sizeof parent : 0, u->buffer, size_of(key), 0, NULL,
                             SHMC_ANY_EPOCH, &(shmc_origin){.tenant = u->tenant});
}

int reserve(user *u, test_key key, test_key parent, shmc_hold *reservation) {
    return shmc_reserve(u->client, (char *)&key, sizeof key, (char *)&parent,
                        parent ? sizeof parent : 0, size_of(key), NULL, SHMC_ANY_EPOCH,
                        reservation);
}

int pin(user *u, test_key key, uint32_t timeout_ms, shmc_hold *hold) {
    return shmc_pin(u->client, (char *)&key, sizeof key, timeout_ms, hold);
}

int erase(user *u, test_key key) { return shmc_delete(u->client, (char *)&key, sizeof key); }

bool contains(user *u, test_key key) {
    return shmc_contains(u->client, (char *)&key, sizeof key) == 1;
}

void *bytes_of(const user *u, const shmc_hold *hold) {
    return u->client->pool->base + hold->offset;
}

bool get(user *u, test_key key) {
    int status = shmc_get(u->client, (char *)&key, sizeof key, u->buffer, size_of(key), 0, NULL);
    REQUIRE(status == SHMC_MISS || (status == SHMC_OK && is_payload(u, key, u->buffer)));
    return status == SHMC_OK;
}

void sweep(user *u) {
    uint32_t cursor = 0;
    REQUIRE(shmc_sweep(u->client, &cursor, UINT32_MAX) >= SHMC_OK);
}

int erase_bytes(user *u) {
    uint64_t demand = shmc_erasure_demand(u->client->pool);
    uint32_t position = 0;
    int status = shmc_sweep(u->client, &position, UINT32_MAX);
    if (status == SHMC_OK)
        status = shmc_erase_begin(u->client, demand);
    return status == SHMC_OK ? shmc_erase(u->client, &position, 100000) : status;
}

void require_erased(user *u) {
    const shmc_pool *pool = u->client->pool;
    REQUIRE(erase_bytes(u) == SHMC_OK && !shmc_erasure_is_due(pool));
    const uint8_t *data = pool->base + pool->data_offset;
    size_t start = 0;
    for (uint32_t number = ORIGIN; start < (size_t)pool->capacity * SHMC_PAGE;) {
        number = pool->entries[number].address.next;
        const entry *e = &pool->entries[number];
        size_t end = (size_t)(number == ORIGIN ? pool->capacity : LOAD(e->page)) * SHMC_PAGE;
        REQUIRE(start == end ||
                (!data[start] && !memcmp(data + start, data + start + 1, end - start - 1)));
        start = end + LOAD(e->nbytes);
    }
}

void require_sound(user *u) {
    char problem[200] = "the checker could not run";
    if (shmc_check(u->client, problem, sizeof problem) != SHMC_OK)
        fail(__FILE__, __LINE__, problem);
}

void require_no_byte_is_lost(user *u) {
    const shmc_pool *pool = u->client->pool;
    shmc_hold everything;
    REQUIRE(shmc_set_quotas(u->client, NULL, 0) == SHMC_OK);
    REQUIRE(shmc_reserve(u->client, "all", 3, NULL, 0, (size_t)pool->capacity * SHMC_PAGE, NULL,
                         SHMC_ANY_EPOCH, &everything) == SHMC_OK);
    shmc_abort(u->client, &everything);
    REQUIRE(pool->header->used_pages == 0);
    require_sound(u);
}
