/* A running duel with LRU.
 *
 * Where no kind of request is better than another, learning finds only noise, and acting on noise
 * loses hits. The census tells how far back LRU would reach with the same room. So each return
 * is a win if only the pool kept the chunk, and a loss if only LRU would have. */
#include "evict/lru_duel.h"

#include "evict/policy.h"

/* Trust is full while wins lead losses by this ratio, and least when they do not lead at all. */
#define CLEAR_LEAD 1.5
/* With none, the pool would be LRU, and could never score another win. */
#define LEAST_TRUST 0.3
/* A new pool starts with a clear lead, worth this share of its chunks. */
#define HEAD_START 0.02

void lru_duel_record(policy_state *policy, uint32_t age, bool was_kept) {
    bool lru_kept = age < policy->lru_reach;
    policy->wins += was_kept && !lru_kept;
    policy->losses += lru_kept && !was_kept;
}

static uint32_t lru_reach(const policy_state *policy, uint32_t lap, double room) {
    for (uint32_t age = 0; age < LAPS; age++) {
        uint32_t watched = 0;
        for (size_t kind = 0; kind < KINDS; kind++)
            watched += policy->census[(lap - age) % LAPS][kind];
        /* The present lap has only just begun, so it adds no time. */
        if (watched >= room)
            return age ? (uint32_t)((age - 1 + room / watched) * TICKS_PER_LAP) : 0;
        room -= watched;
    }
    return UINT32_MAX;
}

void lru_duel_review(policy_state *policy, uint32_t lap, double chunks) {
    policy->lru_reach = lru_reach(policy, lap, chunks);
    double start = HEAD_START * chunks;
    double lead = (policy->wins + CLEAR_LEAD * start) / (policy->losses + start);
    double share = lead > 1 ? MIN((lead - 1) / (CLEAR_LEAD - 1), 1) : 0;
    policy->trust = (float)(LEAST_TRUST + (1 - LEAST_TRUST) * share);
}
