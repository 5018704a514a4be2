/* The lower tiers' switches, and the doorbells by which processes wake each other. */
#include "tier/tier.h"

#include <limits.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "sync/liveness.h"

int shmc_tier_claim(shmc_client *client) {
    tier_area *area = client->pool->tier;
    uint64_t server = atomic_load(&area->server);
    if ((server && client_is_alive(client->pool, server)) ||
        !atomic_compare_exchange_strong(&area->server, &server, client->id))
        return SHMC_EXISTS;
    /* What the last daemon was serving is asked again. */
    for (size_t i = 0; i < TIER_REQUESTS; i++) {
        uint64_t word = atomic_load(&area->requests[i].word);
        if (word % 4 == REQUEST_SERVING)
            atomic_compare_exchange_strong(&area->requests[i].word, &word,
                                           word - REQUEST_SERVING + REQUEST_ASKED);
    }
    return SHMC_OK;
}

void shmc_tier_switch(shmc_pool *pool, unsigned tiers, const char *folder) {
    tier_area *area = pool->tier;
    for (unsigned tier = 0; tier < SHMC_TIERS; tier++)
        if (!(shmc_tier_enabled(pool) >> tier & 1))
            atomic_store(&area->tiers[tier].cursor, atomic_load(&area->ring_head));
    /* A disk that is switched off may come back, so clears must still know where it is. */
    if (*folder)
        text_store(area->folder, folder, SHMC_TIER_PATH);
    atomic_store(&area->enabled, tiers);
}

unsigned shmc_tier_enabled(const shmc_pool *pool) { return atomic_load(&pool->tier->enabled); }

void shmc_tier_folder(const shmc_pool *pool, char folder[SHMC_TIER_PATH]) {
    text_load(folder, pool->tier->folder, SHMC_TIER_PATH);
}

int shmc_tier_is_served(const shmc_pool *pool) {
    return shmc_tier_enabled(pool) && client_is_alive(pool, atomic_load(&pool->tier->server));
}

uint32_t shmc_tier_doorbell(const shmc_pool *pool, unsigned doorbell) {
    return atomic_load(&pool->tier->doorbells[doorbell]);
}

/* A futex in a shared file is known by the file, so it works across containers. It keeps no
 * state in the pool, so a death leaves nothing to repair. */
void shmc_tier_wait(const shmc_pool *pool, unsigned doorbell, uint32_t seen, uint32_t ms) {
    struct timespec timeout = {ms / 1000, (long)(ms % 1000 * MILLISECOND)};
    syscall(SYS_futex, &pool->tier->doorbells[doorbell], FUTEX_WAIT, seen, &timeout, NULL, 0);
}

void shmc_tier_ring_doorbell(const shmc_pool *pool, unsigned doorbell) {
    atomic_fetch_add(&pool->tier->doorbells[doorbell], 1);
    syscall(SYS_futex, &pool->tier->doorbells[doorbell], FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}
