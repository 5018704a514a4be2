/* Learning how soon each kind of request comes back.
 *
 * For each kind and age there are two sums: reuses, and exposure (chunks times laps spent at that
 * age). Their ratio is the rate of reuse. From the rates follows a chunk's hit density, as in LHD
 * (Beckmann, Chen and Cidon, 2018): the most hits per lap that keeping it can be expected to earn.
 * Where data is thin the rates lean on a prior that falls with age, which is LRU. The values
 * lean towards LRU as well, as far as evict/lru_duel.c doubts them. */
#include "evict/hit_density.h"

#include <math.h>
#include <string.h>

#include "evict/lru_duel.h"
#include "evict/policy.h"

/* A pool of few chunks passes a lap with almost every store. */
enum { MIN_STORES_BETWEEN_LESSONS = 8 };

/* How much evidence each prior is worth: the first in pools of chunks, the others in reuses. */
#define AGE_PRIOR_WEIGHT 0.05
#define KIND_PRIOR_WEIGHT 100.0
#define CELL_PRIOR_WEIGHT 1000.0
/* Without this floor, a long run of prompts that never return teaches the policy to evict the
 * newest chunks, and an immediate repeat misses. */
#define RECENCY_FLOOR 0.01
#define HALF_LIFE_LAPS 512.0

/* Ages in laps: one bucket each up to 3, then two for each power of two. */
static const uint16_t BUCKET_END[AGES] = {1,  2,  3,  4,  6,   8,   12,  16,  24,
                                          32, 48, 64, 96, 128, 192, 256, 384, LAPS};

static uint32_t bucket_for(uint32_t laps) {
    if (laps < 4)
        return laps;
    uint32_t shift = 30 - (uint32_t)__builtin_clz(laps);
    return MIN(2 * shift + (laps >> shift), AGES - 1);
}

static double start(size_t bucket) { return bucket ? BUCKET_END[bucket - 1] : 0; }
static double width(size_t bucket) { return BUCKET_END[bucket] - start(bucket); }

/* What LRU thinks of a chunk of this age, in laps. */
static double recency(double age) { return 1 / (age + 8); }

static uint32_t lap_of(uint32_t tick) { return tick / TICKS_PER_LAP; }

static uint32_t laps_between(uint32_t earlier_lap, uint32_t later_lap) {
    return (later_lap - earlier_lap) & (UINT32_MAX / TICKS_PER_LAP);
}

static uint32_t *census_cell(const shmc_pool *pool, uint8_t kind, uint32_t used) {
    uint32_t age = laps_between(lap_of(used), lap_of(LOAD(pool->policy->tick)));
    return age < LAPS ? &pool->policy->census[lap_of(used) % LAPS][kind] : NULL;
}

void hit_density_track(const shmc_pool *pool, uint8_t kind, uint32_t used) {
    uint32_t *cell = census_cell(pool, kind, used);
    if (cell)
        ++*cell;
}

void hit_density_forget(const shmc_pool *pool, uint8_t kind, uint32_t used) {
    uint32_t *cell = census_cell(pool, kind, used);
    if (cell && *cell)
        --*cell;
}

void hit_density_reuse(const shmc_pool *pool, uint8_t kind, uint32_t age, bool was_kept) {
    lru_duel_record(pool->policy, age, was_kept);
    if (age < LAPS * TICKS_PER_LAP)
        pool->policy->reuses[kind][bucket_for(age / TICKS_PER_LAP)] += 1;
}

static float decayed(float sum, float factor) {
    return sum > 1e-6f && sum < 1e18f ? sum * factor : 0; /* also drops what damage left */
}

static void add_exposure(policy_state *policy, uint32_t lap, uint32_t laps_passed) {
    float factor = (float)exp2(-(double)laps_passed / HALF_LIFE_LAPS);
    policy->wins = decayed(policy->wins, factor);
    policy->losses = decayed(policy->losses, factor);
    for (uint32_t bucket = 0, age = 0; bucket < AGES; bucket++) {
        uint32_t watched[KINDS] = {0};
        for (; age < BUCKET_END[bucket]; age++)
            for (size_t kind = 0; kind < KINDS; kind++)
                watched[kind] += policy->census[(lap - 1 - age) % LAPS][kind];
        for (size_t kind = 0; kind < KINDS; kind++) {
            float *exposure = &policy->exposure[kind][bucket];
            *exposure = decayed(*exposure, factor) + (float)watched[kind] * (float)laps_passed;
            policy->reuses[kind][bucket] = decayed(policy->reuses[kind][bucket], factor);
        }
    }
}

void hit_density_time_passed(const shmc_pool *pool, uint32_t before, uint32_t after) {
    policy_state *policy = pool->policy;
    uint32_t lap = lap_of(after);
    for (uint32_t i = 0; i < laps_between(lap_of(before), lap); i++)
        memset(policy->census[(lap - i) % LAPS], 0, sizeof *policy->census);
    uint32_t laps_passed = laps_between(policy->learned_lap, lap);
    if (++policy->stores_since_learning < MIN_STORES_BETWEEN_LESSONS || !laps_passed)
        return;
    policy->stores_since_learning = 0;
    policy->learned_lap = lap;
    add_exposure(policy, lap, MIN(laps_passed, LAPS));
    hit_density_update(pool);
}

static void overall_rates(const policy_state *policy, double chunks, double rates[AGES]) {
    for (size_t bucket = 0; bucket < AGES; bucket++) {
        double exposure = AGE_PRIOR_WEIGHT * chunks * width(bucket);
        double reuses = exposure * recency(BUCKET_END[bucket]) / 4;
        for (size_t kind = 0; kind < KINDS; kind++) {
            reuses += policy->reuses[kind][bucket];
            exposure += policy->exposure[kind][bucket];
        }
        rates[bucket] = reuses / exposure;
    }
}

static void kind_rates(const policy_state *policy, size_t kind, const double overall[AGES],
                       double rates[AGES]) {
    const float *reuses = policy->reuses[kind], *exposure = policy->exposure[kind];
    double seen = KIND_PRIOR_WEIGHT, expected = KIND_PRIOR_WEIGHT;
    for (size_t bucket = 0; bucket < AGES; bucket++) {
        seen += reuses[bucket];
        expected += exposure[bucket] * overall[bucket];
    }
    for (size_t bucket = 0; bucket < AGES; bucket++)
        rates[bucket] = (reuses[bucket] + CELL_PRIOR_WEIGHT * seen / expected) /
                        (exposure[bucket] + CELL_PRIOR_WEIGHT / overall[bucket]);
}

static void hit_densities(const double rates[AGES], double values[AGES]) {
    double chance[AGES], stay[AGES];
    for (size_t bucket = 0; bucket < AGES; bucket++) {
        chance[bucket] = -expm1(-rates[bucket] * width(bucket));
        stay[bucket] = chance[bucket] / rates[bucket];
    }
    for (size_t from = 0; from < AGES; from++) {
        double waiting = 1, hits = 0, laps = 0, best = 0;
        for (size_t until = from; until < AGES && waiting > 1e-6; until++) {
            hits += waiting * chance[until];
            laps += waiting * stay[until];
            waiting *= 1 - chance[until];
            if (hits > best * laps)
                best = hits / laps;
        }
        values[from] = best + RECENCY_FLOOR * recency(BUCKET_END[from]);
    }
}

void hit_density_update(const shmc_pool *pool) {
    policy_state *policy = pool->policy;
    double chunks = 1, overall[AGES], rates[AGES], densities[AGES];
    for (size_t slab = 0; slab < SHMC_MAX_SLABS; slab++)
        chunks += pool->header->slabs[slab].chunks;
    lru_duel_review(policy, policy->learned_lap, chunks);
    overall_rates(policy, chunks, overall);
    for (size_t kind = 0; kind < KINDS; kind++) {
        kind_rates(policy, kind, overall, rates);
        hit_densities(rates, densities);
        for (size_t bucket = 0; bucket < AGES; bucket++) {
            double lru = recency(start(bucket));
            policy->value[kind][bucket] =
                (float)(lru * pow(densities[bucket] / lru, policy->trust));
        }
    }
}

double hit_density_value(const shmc_pool *pool, uint8_t kind, uint32_t age) {
    size_t bucket = bucket_for(age / TICKS_PER_LAP);
    /* LRU's share goes on falling within a bucket. A little falls even at full trust, so that the
     * older goes first: past the last bucket, this is all that tells ages apart. */
    double lateness = ((double)age / TICKS_PER_LAP - start(bucket)) * recency(start(bucket));
    double value =
        pool->policy->value[kind][bucket] / (1 + (1.01 - pool->policy->trust) * lateness);
    return value > 0 && value < 1e18 ? value : RECENCY_FLOOR;
}
