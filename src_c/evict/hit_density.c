/* Learning how soon each kind of request comes back.
 *
 * For each kind and age there are two sums: reuses, and exposure (chunks times periods spent at
 * that age). Their ratio is the rate of reuse. From the rates follows a chunk's hit density, as in
 * LHD (Beckmann, Chen and Cidon, 2018): the most hits per period that keeping it can be expected to
 * earn. Where data is thin the rates follow a prior that falls with age, which gives LRU's order.
 * The final values are also blended with LRU's, by a weight that evict/lru_duel.c sets. */
#include "evict/hit_density.h"

#include <math.h>
#include <string.h>

#include "evict/lru_duel.h"
#include "evict/ticks.h"
#include "table/entry.h"
#include "table/index.h"

/* In a pool of few chunks almost every store ends a period, and an update is costly. */
enum { MIN_STORES_BETWEEN_UPDATES = 8 };

/* How much evidence each prior is worth. The first is a share of the pool's chunks, and the others
 * are numbers of reuses. */
#define AGE_PRIOR_WEIGHT 0.05
#define KIND_PRIOR_WEIGHT 100.0
#define CELL_PRIOR_WEIGHT 1000.0
/* Without this floor, a long run of prompts that never return teaches the policy to evict the
 * newest chunks, and an immediate repeat misses. */
#define RECENCY_FLOOR 0.01
#define HALF_LIFE_PERIODS 512.0

/* Each age up to 3 periods has a bucket of its own. After that, each power of two has two. */
static const uint16_t BUCKET_END[AGES] = {1,  2,  3,  4,  6,   8,   12,  16,  24,
                                          32, 48, 64, 96, 128, 192, 256, 384, PERIODS};

static uint32_t bucket_for(uint32_t periods) {
    if (periods < 4)
        return periods;
    uint32_t shift = 30 - (uint32_t)__builtin_clz(periods);
    return MIN(2 * shift + (periods >> shift), AGES - 1);
}

static double start(size_t bucket) { return bucket ? BUCKET_END[bucket - 1] : 0; }
static double width(size_t bucket) { return BUCKET_END[bucket] - start(bucket); }

/* A score that gives LRU's order, for an age in periods. */
static double recency(double age) { return 1 / (age + 8); }

static uint32_t period_of(uint32_t tick) { return tick / TICKS_PER_PERIOD; }

static uint32_t periods_between(uint32_t earlier_period, uint32_t later_period) {
    return (later_period - earlier_period) & (UINT32_MAX / TICKS_PER_PERIOD);
}

static uint32_t *population_cell(const shmc_pool *pool, uint8_t kind, uint32_t used) {
    ASSERT(kind < KINDS);
    uint32_t age = periods_between(period_of(used), period_of(current_tick(pool)));
    return age < PERIODS ? &pool->policy->population[period_of(used) % PERIODS][kind] : NULL;
}

void hit_density_track(const shmc_pool *pool, uint8_t kind, uint32_t used) {
    uint32_t *cell = population_cell(pool, kind, used);
    if (cell)
        ++*cell;
}

void hit_density_forget(const shmc_pool *pool, uint8_t kind, uint32_t used) {
    uint32_t *cell = population_cell(pool, kind, used);
    if (cell && *cell)
        --*cell;
}

void hit_density_reuse(const shmc_pool *pool, uint8_t kind, uint32_t age) {
    if (age < PERIODS * TICKS_PER_PERIOD)
        pool->policy->reuses[kind][bucket_for(age / TICKS_PER_PERIOD)] += 1;
}

static float decayed(float sum, float factor) {
    return sum > 1e-6f && sum < 1e18f ? sum * factor : 0; /* a damaged sum starts again */
}

static void add_exposure(policy_state *policy, uint32_t period, uint32_t periods_passed) {
    float factor = (float)exp2(-(double)periods_passed / HALF_LIFE_PERIODS);
    policy->wins = decayed(policy->wins, factor);
    policy->losses = decayed(policy->losses, factor);
    for (uint32_t bucket = 0, age = 0; bucket < AGES; bucket++) {
        uint32_t tracked[KINDS] = {0};
        for (; age < BUCKET_END[bucket]; age++)
            for (size_t kind = 0; kind < KINDS; kind++)
                tracked[kind] += policy->population[(period - 1 - age) % PERIODS][kind];
        for (size_t kind = 0; kind < KINDS; kind++) {
            float *exposure = &policy->exposure[kind][bucket];
            *exposure = decayed(*exposure, factor) + (float)tracked[kind] * (float)periods_passed;
            policy->reuses[kind][bucket] = decayed(policy->reuses[kind][bucket], factor);
        }
    }
}

void hit_density_time_passed(const shmc_pool *pool, uint32_t before, uint32_t after) {
    policy_state *policy = pool->policy;
    uint32_t period = period_of(after);
    for (uint32_t i = 0; i < periods_between(period_of(before), period); i++)
        memset(policy->population[(period - i) % PERIODS], 0, sizeof *policy->population);
    uint32_t periods_passed = periods_between(policy->learned_period, period);
    if (++policy->stores_since_learning < MIN_STORES_BETWEEN_UPDATES || !periods_passed)
        return;
    policy->stores_since_learning = 0;
    policy->learned_period = period;
    add_exposure(policy, period, MIN(periods_passed, PERIODS));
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
        double waiting = 1, hits = 0, periods = 0, best = 0;
        for (size_t until = from; until < AGES && waiting > 1e-6; until++) {
            hits += waiting * chance[until];
            periods += waiting * stay[until];
            waiting *= 1 - chance[until];
            if (hits > best * periods)
                best = hits / periods;
        }
        values[from] = best + RECENCY_FLOOR * recency(BUCKET_END[from]);
    }
}

/* Transcripts are not tracked. They have slab classes of their own, which any leaf gives away. */
static double tracked_chunks(const shmc_pool *pool) {
    double chunks = 0;
    for (size_t slab = 0; slab < SHMC_MAX_SLABS; slab++) {
        const chunk_group *group = &pool->header->slabs[slab];
        if (group->chunks && !entry_is_transcript(entry_at(pool, group->ring.hand)))
            chunks += group->chunks;
    }
    return chunks;
}

void hit_density_update(const shmc_pool *pool) {
    policy_state *policy = pool->policy;
    double chunks = 1 + tracked_chunks(pool), overall[AGES], rates[AGES], densities[AGES];
    lru_duel_review(policy, policy->learned_period, chunks);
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
    size_t bucket = bucket_for(age / TICKS_PER_PERIOD);
    /* LRU's part of the value goes on falling within a bucket. It falls a little even at full
     * trust, so that the older of two chunks goes first. Past the last bucket nothing else tells
     * them apart. */
    double lateness = ((double)age / TICKS_PER_PERIOD - start(bucket)) * recency(start(bucket));
    double value =
        pool->policy->value[kind][bucket] / (1 + (1.01 - pool->policy->trust) * lateness);
    return value > 0 && value < 1e18 ? value : RECENCY_FLOOR;
}
