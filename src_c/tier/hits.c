/* Finds the chunks that were hit since the last scan, so that the tiers can keep them too.
 *
 * Readers do nothing for this. Every hit already stores the policy's tick in the entry, and the
 * daemon compares that with a private copy. The tick stands still while nothing is stored, so the
 * scan moves an entry that has the current tick back by one, and the next hit then changes it. One
 * tick is 1/4096 of the pool's turnover, which eviction does not notice.
 *
 * The private copy is one word for each entry. A hit waits there for each tier, so none is lost
 * however many there are, and however far a tier is behind.
 *
 *   bits   31..30                29    28        27      26..19       18..0
 *          waiting, by tier      hit   covered   valid   generation   tick */
#include "evict/policy.h"
#include "table/entry.h"
#include "table/index.h"
#include "tier/handle.h"

#define WAITING(tier) (UINT32_C(1) << (30 + (tier)))
#define WAITING_FOR_ALL (WAITING(0) | WAITING(1))
#define HIT (UINT32_C(1) << 29)
#define COVERED (UINT32_C(1) << 28) /* a child was hit too, and stands for its whole prefix */
#define VALID (UINT32_C(1) << 27)

enum { TICK_BITS = 19, TICK_MASK = (1 << TICK_BITS) - 1 };

static_assert(SHMC_TIERS == 2, "each tier needs a bit");

static uint32_t identity_of(uint64_t word) {
    return VALID | (uint32_t)(uint8_t)generation_of(word) << TICK_BITS;
}

static uint32_t observe(entry *e, uint32_t before, uint32_t tick) {
    uint64_t word = entry_word(e);
    if (state_of(word) != LIVE || entry_is_tail(e))
        return 0;
    uint32_t used = LOAD(e->used);
    uint8_t mark = LOAD(e->mark);
    /* A store sets the tick too, so only the mark can tell whether a new chunk was hit. */
    bool is_new = (before & ~(WAITING_FOR_ALL | HIT | COVERED | TICK_MASK)) != identity_of(word);
    bool hit = is_new ? mark == MARK_READ || mark == MARK_REQUEST
                      : (before & TICK_MASK) != (used & TICK_MASK);
    if (used == tick) {
        atomic_compare_exchange_strong(&e->used, &used, tick - 1);
        used = tick - 1;
    }
    uint32_t waiting = is_new ? 0 : before & WAITING_FOR_ALL;
    return waiting | (hit ? HIT : 0) | identity_of(word) | (used & TICK_MASK);
}

int shmc_tier_scan_hits(const shmc_pool *pool, uint32_t *seen, size_t seen_count) {
    uint32_t end = (uint32_t)MIN(entries_used(pool), seen_count), tick = LOAD(pool->policy->tick);
    uint32_t any = 0;
    for (uint32_t number = FIRST_ENTRY; number < end; number++)
        any |= seen[number] = observe(entry_at(pool, number), seen[number], tick);
    if (!(any & HIT))
        return false;
    for (uint32_t number = FIRST_ENTRY; number < end; number++) {
        if (!(seen[number] & HIT))
            continue;
        const entry *e = entry_at(pool, number);
        uint32_t parent = __atomic_load_n(&e->parent, __ATOMIC_RELAXED);
        uint32_t generation = __atomic_load_n(&e->parent_generation, __ATOMIC_RELAXED);
        if (parent < end && short_generation(entry_at(pool, parent)) == generation)
            seen[parent] |= COVERED;
    }
    for (uint32_t number = FIRST_ENTRY; number < end; number++)
        if ((seen[number] & (HIT | COVERED)) == HIT)
            seen[number] |= WAITING_FOR_ALL;
    return true;
}

size_t shmc_tier_take_hits(const shmc_pool *pool, uint32_t *seen, size_t seen_count, unsigned tier,
                           uint32_t *cursor, uint64_t *handles, size_t capacity) {
    uint32_t end = (uint32_t)MIN(entries_used(pool), seen_count);
    size_t count = 0;
    for (uint32_t steps = FIRST_ENTRY; steps < end && count < capacity; steps++) {
        uint32_t number = *cursor < FIRST_ENTRY || *cursor >= end ? FIRST_ENTRY : *cursor;
        *cursor = number + 1;
        if (seen[number] & WAITING(tier)) {
            seen[number] &= ~WAITING(tier);
            handles[count++] = handle_of(number, entry_word(entry_at(pool, number)));
        }
    }
    return count;
}
