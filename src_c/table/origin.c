/* A chunk's age. The pool counts it on its monotonic clock, and the tiers on the wall clock. */
#include "table/origin.h"

#include <time.h>

#include "api/erase.h"
#include "table/entry.h"
#include "table/index.h"

/* A birth is a whole second of the pool's clock. This allows for rounding on the way to a tier and
 * back, which would otherwise cost the chunk one more second each time. */
enum { ROUNDING_MS = 3 };

/* The wall clock's time at which the pool's clock stood at zero. */
static int64_t clock_start_ms(const shmc_pool *pool) {
    struct timespec wall;
    clock_gettime(CLOCK_REALTIME, &wall);
    int64_t wall_ms = (int64_t)wall.tv_sec * 1000 + wall.tv_nsec / (int64_t)MILLISECOND;
    return wall_ms - (int64_t)(pool_now(pool) / MILLISECOND);
}

uint32_t origin_birth(const shmc_pool *pool, uint64_t computed_ms, uint64_t now) {
    int64_t present = (int64_t)(now / SECOND);
    if (!computed_ms)
        return (uint32_t)present;
    int64_t ms = (int64_t)MIN(computed_ms, INT64_MAX / 2) + ROUNDING_MS - clock_start_ms(pool);
    int64_t second = ms / 1000 - (ms % 1000 < 0);
    return (uint32_t)MIN(MAX(second, present - UNKNOWN_AGE), present);
}

uint64_t origin_time(const shmc_pool *pool, int32_t age, uint64_t now) {
    int64_t ms = clock_start_ms(pool) + ((int64_t)(now / SECOND) - age) * 1000;
    bool is_known = age >= 0 && age < UNKNOWN_AGE && ms > SHMC_UNKNOWN_AGE;
    return is_known ? (uint64_t)ms : SHMC_UNKNOWN_AGE;
}

shmc_origin origin_of(const shmc_pool *pool, const entry *e) {
    uint64_t now = pool_now(pool);
    return (shmc_origin){entry_tenant(e), origin_time(pool, entry_age(e, now), now)};
}

bool origin_expire(const shmc_pool *pool, entry *e, uint64_t word, uint64_t now) {
    tenancy_state *tenancy = &pool->header->tenancy;
    uint32_t max_age = LOAD(tenancy->max_age);
    int32_t age = entry_age(e, now);
    if (age < 0) /* It was stored after `now`, or else in another boot. */
        age = entry_age(e, pool_now(pool));
    if (!max_age || (uint32_t)age < max_age)
        return false;
    if (entry_move(e, word, LIVE, HIDDEN)) {
        ADD(tenancy->expired, !entry_is_transcript(e));
        erase_request(pool);
    }
    return true;
}
