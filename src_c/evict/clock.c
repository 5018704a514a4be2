/* The rings of leaves, with their hands and their candidates for eviction. */
#include "evict/clock.h"

#include <math.h>

#include "evict/ledger.h"
#include "evict/pace.h"
#include "evict/policy.h"
#include "table/chunk.h"
#include "table/entry.h"
#include "table/origin.h"

/* The hand passes STEPS leaves for each store, and up to MAX_STEPS while all are pinned,
 * leased or retained. */
enum { STEPS = 16, MAX_STEPS = 4096 };

/* The most victims that are taken from one prefix before the ring is searched again. */
enum { MAX_RUN = 16 };

#define INELIGIBLE ((double)INFINITY)

leaf_ring *clock_ring_of(const shmc_pool *pool, const entry *e, ring_id id) {
    if (id == TENANT_RING)
        return ledger_ring_of(pool, (uint32_t)(e - pool->entries));
    return id == SLAB_RING ? &slab_of(pool, e)->ring : &namespace_of(pool, e)->group.ring;
}

static list_links *links(const shmc_pool *pool, uint32_t number, ring_id id) {
    return id == TENANT_RING ? ledger_links(pool, number) : &entry_at(pool, number)->ring[id];
}

/* A new leaf goes just behind the hand. As the hand moves on between stores, every stretch of
 * the ring comes to hold leaves of all ages, and any stretch is a fair sample. */
void clock_list_leaf(step *s, uint32_t number) {
    for (ring_id id = 0; id < RINGS; id++) {
        leaf_ring *ring = clock_ring_of(s->pool, entry_at(s->pool, number), id);
        uint32_t next = step_get(s, &ring->hand), prev = number;
        if (next) {
            prev = step_get(s, &links(s->pool, next, id)->prev);
            step_set(s, &links(s->pool, prev, id)->next, number);
            step_set(s, &links(s->pool, next, id)->prev, number);
        } else {
            next = number;
            step_set(s, &ring->hand, number);
        }
        step_set(s, &links(s->pool, number, id)->prev, prev);
        step_set(s, &links(s->pool, number, id)->next, next);
        step_add(s, &ring->leaves, 1);
    }
}

void clock_unlist_leaf(step *s, uint32_t number) {
    for (ring_id id = 0; id < RINGS; id++) {
        leaf_ring *ring = clock_ring_of(s->pool, entry_at(s->pool, number), id);
        uint32_t prev = step_get(s, &links(s->pool, number, id)->prev);
        uint32_t next = step_get(s, &links(s->pool, number, id)->next);
        step_set(s, &links(s->pool, prev, id)->next, next);
        step_set(s, &links(s->pool, next, id)->prev, prev);
        if (step_get(s, &ring->hand) == number)
            step_set(s, &ring->hand, next == number ? NONE : next);
        step_add(s, &ring->leaves, -1);
    }
}

/* A ring's candidates with their present scores, for the length of one call. */
typedef struct {
    const shmc_pool *pool;
    leaf_ring *ring;
    ring_id id;
    uint32_t spared;
    double stretch;
    uint64_t now;
    double scores[CANDIDATES];
    size_t worst;
} shortlist;

static double score_of(const shortlist *list, uint32_t number) {
    const shmc_pool *pool = list->pool;
    entry *e = entry_at(pool, number);
    uint64_t word = entry_word(e);
    if (!number || number == list->spared || clock_ring_of(pool, e, list->id) != list->ring ||
        !entry_is_evictable(pool, e, word, list->now))
        return INELIGIBLE;
    if (policy_is_useless(pool, e, word))
        return 0;
    return e->children ? INELIGIBLE : policy_score(pool, e, list->stretch, list->now);
}

static void find_worst(shortlist *list) {
    list->worst = 0;
    for (size_t i = 1; i < CANDIDATES; i++)
        if (list->scores[i] > list->scores[list->worst])
            list->worst = i;
}

static void score_candidates(shortlist *list) {
    for (size_t i = 0; i < CANDIDATES; i++) {
        list->scores[i] = score_of(list, list->ring->candidates[i]);
        if (list->scores[i] == INELIGIBLE)
            list->ring->candidates[i] = NONE;
    }
    find_worst(list);
}

static bool is_candidate(const leaf_ring *ring, uint32_t number) {
    bool found = false;
    for (size_t i = 0; i < CANDIDATES; i++)
        found |= ring->candidates[i] == number;
    return found;
}

static void consider(shortlist *list, uint32_t number) {
    double score = score_of(list, number);
    if (!(score < list->scores[list->worst]) || is_candidate(list->ring, number))
        return;
    list->ring->candidates[list->worst] = number;
    list->scores[list->worst] = score;
    find_worst(list);
}

static size_t find_best(const shortlist *list) {
    size_t best = 0;
    for (size_t i = 1; i < CANDIDATES; i++)
        if (list->scores[i] < list->scores[best])
            best = i;
    return best;
}

/* The hand may rest on any leaf of its ring, so moving it needs no redo record. */
static uint32_t move_hand(const shmc_pool *pool, leaf_ring *ring, ring_id id) {
    uint32_t passed = ring->hand;
    ring->hand = links(pool, passed, id)->next;
    return passed;
}

void clock_advance(const shmc_pool *pool, leaf_ring *ring, ring_id id) {
    for (uint32_t i = 0; i < STEPS && ring->leaves > STEPS; i++)
        move_hand(pool, ring, id);
}

uint32_t clock_victim(const shmc_pool *pool, leaf_ring *ring, ring_id id, uint32_t spared,
                      double stretch, uint64_t now) {
    ASSERT(writer_lock_is_taken(pool));
    shortlist list = {
        .pool = pool, .ring = ring, .id = id, .spared = spared, .stretch = stretch, .now = now};
    score_candidates(&list);
    for (uint32_t i = 0; i < MIN(ring->leaves, MAX_STEPS); i++) {
        if (i && i % STEPS == 0 && list.scores[find_best(&list)] < RETAINED_SCORE)
            break;
        consider(&list, move_hand(pool, ring, id));
    }
    return ring->candidates[find_best(&list)];
}

uint32_t clock_next_victim(const shmc_pool *pool, leaf_ring *ring, victim_run *run, uint32_t spared,
                           uint64_t now) {
    shortlist list = {
        .pool = pool, .ring = ring, .id = SLAB_RING, .spared = spared, .stretch = 1, .now = now};
    uint32_t victim = run->next, length = run->length + 1;
    double score = score_of(&list, victim);
    if (score >= RETAINED_SCORE || score > run->score || length > MAX_RUN) {
        victim = clock_victim(pool, ring, SLAB_RING, spared, 1, now);
        score = score_of(&list, victim);
        length = 1;
    }
    *run = (victim_run){chunk_parent(pool, entry_at(pool, victim)), length, score};
    return victim;
}

static void offer_to(const shmc_pool *pool, uint32_t number, ring_id id, double stretch,
                     uint64_t now) {
    leaf_ring *ring = clock_ring_of(pool, entry_at(pool, number), id);
    shortlist list = {.pool = pool, .ring = ring, .id = id, .stretch = stretch, .now = now};
    if (!ring || score_of(&list, number) == INELIGIBLE || is_candidate(ring, number))
        return;
    /* Most offers follow an eviction, and can take the victim's place on the list. */
    while (list.worst < CANDIDATES &&
           holds_chunk(LOAD(entry_at(pool, ring->candidates[list.worst])->word)))
        list.worst++;
    if (list.worst < CANDIDATES) {
        ring->candidates[list.worst] = number;
    } else {
        score_candidates(&list);
        consider(&list, number);
    }
}

void clock_offer(const shmc_pool *pool, uint32_t number, uint64_t now) {
    entry *e = entry_at(pool, number);
    offer_to(pool, number, SLAB_RING, 1, now);
    namespace_slot *ns = namespace_of(pool, e);
    uint32_t quota = LOAD(ns->quota_pages);
    if (quota)
        offer_to(pool, number, NAMESPACE_RING, pace_stretch(pool, &ns->pace, quota), now);
    quota = LOAD(pool->header->tenancy.quota_pages);
    const tenant_account *a = quota ? ledger_find(pool, entry_tenant(e)) : NULL;
    if (a)
        offer_to(pool, number, TENANT_RING, pace_stretch(pool, &a->pace, quota), now);
}

void clock_note_if_stranded(const shmc_pool *pool, uint32_t number, uint64_t now) {
    entry *e = entry_at(pool, number);
    if (!holds_chunk(LOAD(e->word)))
        return;
    if (e->parent && !chunk_parent(pool, e)) {
        /* A link that no longer holds is the same as none, so this needs no redo record. */
        e->parent = NONE;
        policy_strand(pool, e);
    }
    if (LOAD(e->mark) == MARK_STRANDED)
        clock_offer(pool, number, now);
}
