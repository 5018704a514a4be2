/* Slab classes whose shares of the pool follow the traffic.
 *
 * Each exact size has a class with its own clock, so a new chunk fits its victim's place exactly. A
 * class owns no region, though. It grows by clearing a window of other classes' chunks (window.h),
 * whenever that loses less than evicting its own best victim would. */
#include "alloc/slab.h"

#include "alloc/extents.h"
#include "alloc/window.h"
#include "evict/ledger.h"
#include "evict/pace.h"
#include "table/entry.h"
#include "table/origin.h"

enum {
    ATTEMPTS = 8,      /* an eviction fails if a reader pins the victim at the last moment */
    WINDOW_PROBES = 4, /* windows looked at by a store that has a victim of its own */
    CHOICES = 8,       /* usable windows compared by a store that has none */
    MAX_WINDOWS = 4096 /* and how many it may look at to find them */
};

/* Clearing a window leaves a small gap and strands the ends of prefixes, which no score counts. So
 * a window must be this much cheaper than a victim, or two busy sizes would trade places for ever.
 */
#define REBALANCE_RATIO 0.6

uint32_t slab_for(const shmc_pool *pool, uint32_t pages) {
    const pool_header *header = pool->header;
    for (uint32_t slab = 1; slab < SHMC_MAX_SLABS; slab++)
        if (LOAD(header->slab_chunk_pages[slab]) == pages)
            return slab;
    for (uint32_t slab = 1; slab < SHMC_MAX_SLABS; slab++)
        if (!header->slabs[slab].chunks)
            return slab;
    return MIXED_SLAB;
}

static bool is_retained(const shmc_pool *pool, uint32_t number, uint64_t now) {
    const entry *e = entry_at(pool, number);
    return retention_left(e, now) && !policy_is_useless(pool, e, entry_word(e));
}

/* What the policy has learned may overrate a size that is no longer used. So a window is also
 * cheaper if it has been idle for a whole turnover, and for longer than the victim. */
static bool is_cheaper(const shmc_pool *pool, const window *w, entry *victim, uint64_t now) {
    if (policy_is_useless(pool, victim, entry_word(victim)))
        return w->score == 0;
    if (w->has_retained)
        return false;
    return w->score < REBALANCE_RATIO * policy_score(pool, victim, 1, now) ||
           w->youngest > MAX(TICKS_PER_TURNOVER, policy_age(pool, victim));
}

static bool grow_if_cheaper(const shmc_pool *pool, const new_chunk *chunk, uint32_t victim) {
    if (pool->header->slabs[chunk->slab].pages == pool->header->used_pages)
        return false;
    bool must_spare = is_retained(pool, victim, chunk->now);
    for (int i = 0, wraps = 0; must_spare ? i < MAX_WINDOWS && wraps < 2 : i < WINDOW_PROBES; i++) {
        window w = window_next(pool, chunk);
        wraps += pool->header->frontier == ORIGIN;
        if (w.usable && is_cheaper(pool, &w, entry_at(pool, victim), chunk->now)) {
            window_clear(pool, chunk, &w);
            return !w.is_partial || must_spare;
        }
    }
    return false;
}

static bool grow_anyway(const shmc_pool *pool, const new_chunk *chunk) {
    window best = {0};
    /* A frontier that has passed ORIGIN twice has been round the whole pool. */
    for (int i = 0, choices = 0, wraps = 0; i < MAX_WINDOWS && choices < CHOICES && wraps < 2;
         i++) {
        window w = window_next(pool, chunk);
        wraps += pool->header->frontier == ORIGIN;
        choices += w.usable && !w.has_retained;
        /* The first window leaves no gap after the last chunk placed, so it is preferred. */
        if (w.usable && (!best.usable || 2 * w.score < best.score))
            best = w;
    }
    if (best.usable)
        window_clear(pool, chunk, &best);
    return best.usable;
}

/* A lower tier is fed from the pool, so a save that is declined would be lost to it as well. */
static bool declines(const shmc_pool *pool, const new_chunk *chunk, uint32_t victim,
                     double stretch) {
    return policy_declines(pool, chunk->request, entry_at(pool, victim), stretch, chunk->now) &&
           !LOAD(pool->tier->enabled);
}

/* An engine that stores whole prompts as they end evicts whole prefixes, so it skips most searches.
 * Plain stores would lose up to a point of hit ratio by doing so. */
static uint32_t own_victim(const shmc_pool *pool, const new_chunk *chunk, victim_run *run) {
    leaf_ring *ring = &pool->header->slabs[chunk->slab].ring;
    if (chunk->slab == MIXED_SLAB)
        return NONE;
    if (chunk->request.usage == SHMC_PLAIN)
        return clock_victim(pool, ring, SLAB_RING, chunk->parent, 1, chunk->now);
    return clock_next_victim(pool, ring, run, chunk->parent, chunk->now);
}

static int free_pages(const shmc_pool *pool, const new_chunk *chunk, victim_run *run) {
    uint32_t victim = own_victim(pool, chunk, run);
    if (!victim)
        return grow_anyway(pool, chunk) ? SHMC_OK : SHMC_FULL;
    if (grow_if_cheaper(pool, chunk, victim))
        return SHMC_OK;
    if (declines(pool, chunk, victim, 1))
        return SHMC_DECLINED;
    chunk_evict(pool, victim, chunk->now);
    return SHMC_OK;
}

static uint32_t idleness(const shmc_pool *pool, uint32_t number, uint64_t now) {
    uint32_t age = policy_age(pool, entry_at(pool, number));
    return is_retained(pool, number, now) ? 0 : age + (age < UINT32_MAX);
}

/* Values below min_chunk use up the entries before the pages. A victim of any class frees one. */
static int free_entry(const shmc_pool *pool, const new_chunk *chunk) {
    uint32_t oldest = NONE;
    for (uint32_t slab = 0; slab < SHMC_MAX_SLABS; slab++) {
        leaf_ring *ring = &pool->header->slabs[slab].ring;
        uint32_t victim =
            ring->leaves ? clock_victim(pool, ring, SLAB_RING, chunk->parent, 1, chunk->now) : NONE;
        if (victim &&
            (!oldest || idleness(pool, victim, chunk->now) > idleness(pool, oldest, chunk->now)))
            oldest = victim;
    }
    if (oldest)
        chunk_evict(pool, oldest, chunk->now);
    return oldest ? SHMC_OK : SHMC_FULL;
}

/* The chunks of a tenant or of a namespace, and how many pages they may take. */
typedef struct {
    uint32_t quota;
    const uint32_t *pages;
    quota_pace *pace;
    leaf_ring *ring;
    ring_id id;
} limited_group;

static int fit_quota(const shmc_pool *pool, new_chunk *chunk, limited_group group) {
    uint32_t quota = group.quota, pages = pages_for(chunk->nbytes), held = *group.pages;
    if (pages > quota)
        return SHMC_QUOTA;
    if (held <= quota - pages) {
        clock_advance(pool, group.ring, group.id);
        return SHMC_OK;
    }
    chunk->room = pace_store(pool, group.pace, quota, pages);
    double stretch = pace_stretch(pool, group.pace, quota);
    /* If a quota was just lowered far below the use, a store frees twice its size and goes ahead.
     */
    uint32_t goal = MAX(quota - pages, held - MIN(held, 2 * pages));
    for (uint32_t tries = 0; *group.pages > goal; tries++) {
        uint32_t victim =
            clock_victim(pool, group.ring, group.id, chunk->parent, stretch, chunk->now);
        if (!victim || tries > 2 * pages + ATTEMPTS)
            return SHMC_QUOTA;
        if (!tries && declines(pool, chunk, victim, stretch))
            return SHMC_DECLINED;
        chunk_evict(pool, victim, chunk->now);
    }
    return SHMC_OK;
}

/* The tenant's quota comes first, so that its own chunks make room in the namespace too. */
static int fit_quotas(shmc_client *client, new_chunk *chunk) {
    const shmc_pool *pool = client->pool;
    int status = SHMC_OK;
    uint32_t quota = chunk->tenant ? LOAD(pool->header->tenancy.quota_pages) : 0;
    if (quota) {
        tenant_account *a = ledger_open(pool, chunk->tenant);
        /* Only the lock's holder writes the count. */
        const uint32_t *pages = (const uint32_t *)&a->pages;
        status =
            fit_quota(pool, chunk, (limited_group){quota, pages, &a->pace, &a->ring, TENANT_RING});
    }
    namespace_slot *ns = client->ns;
    quota = LOAD(ns->quota_pages);
    if (!quota || status != SHMC_OK)
        return status;
    return fit_quota(
        pool, chunk,
        (limited_group){quota, &ns->group.pages, &ns->pace, &ns->group.ring, NAMESPACE_RING});
}

int slab_make_room(shmc_client *client, new_chunk *chunk, victim_run *run, uint32_t *after) {
    const shmc_pool *pool = client->pool;
    uint32_t pages = pages_for(chunk->nbytes);
    if (pages > pool->capacity)
        return SHMC_FULL;
    ASSERT(writer_lock_is_taken(pool));
    int status = fit_quotas(client, chunk);
    if (!chunk->room && status == SHMC_OK)
        pace_store_freely(pool);
    for (int attempt = 0; attempt < ATTEMPTS && status == SHMC_OK; attempt++) {
        *after = extent_find(pool, pages);
        if (!*after && attempt && extent_gap_after(pool, pool->header->frontier) >= pages)
            *after = pool->header->frontier;
        if (*after && chunk_has_spare_entry(pool)) {
            if (!attempt)
                clock_advance(pool, &pool->header->slabs[chunk->slab].ring, SLAB_RING);
            return SHMC_OK;
        }
        status = *after ? free_entry(pool, chunk) : free_pages(pool, chunk, run);
    }
    return status == SHMC_OK ? SHMC_FULL : status;
}
