/* A running comparison with LRU, in the manner of set dueling, which sets how far the learned
 * values are trusted.
 *
 * Where no kind of request is better than another, learning finds only noise, and acting on noise
 * loses hits. The population tells how far back LRU would reach with the same room. So each return
 * is a win if only the pool kept the chunk, and a loss if only LRU would have. */
#include "evict/lru_duel.h"

#include "evict/ticks.h"

/* Trust is full while wins lead losses by this ratio, and least when they do not lead at all. */
#define CLEAR_LEAD 1.5
/* With no trust at all the policy would be LRU, and could never score another win. */
#define LEAST_TRUST 0.3
/* A new pool starts with a clear lead, worth this share of its chunks. */
#define HEAD_START 0.02

void lru_duel_record(policy_state *policy, uint32_t age, bool was_kept) {
    bool lru_kept = age < policy->lru_reach;
    policy->wins += was_kept && !lru_kept;
    policy->losses += lru_kept && !was_kept;
}

static uint32_t lru_reach(const policy_state *policy, uint32_t period, double room) {
    for (uint32_t age = 0; age < PERIODS; age++) {
        uint32_t tracked = 0;
        for (size_t kind = 0; kind < KINDS; kind++)
            tracked += policy->population[(period - age) % PERIODS][kind];
        /* The present period has only just begun, so it adds no time. */
        if (tracked >= room)
            return age ? (uint32_t)((age - 1 + room / tracked) * TICKS_PER_PERIOD) : 0;
        room -= tracked;
    }
    return UINT32_MAX;
}

void lru_duel_review(policy_state *policy, uint32_t period, double chunks) {
    policy->lru_reach = lru_reach(policy, period, chunks);
    double start = HEAD_START * chunks;
    double lead = (policy->wins + CLEAR_LEAD * start) / (policy->losses + start);
    double share = lead > 1 ? MIN((lead - 1) / (CLEAR_LEAD - 1), 1) : 0;
    policy->trust = (float)(LEAST_TRUST + (1 - LEAST_TRUST) * share);
}
