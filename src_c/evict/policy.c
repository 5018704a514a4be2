/* Classifying requests, recording their hits, and scoring chunks. */
#include "evict/policy.h"

#include "evict/ghosts.h"
#include "evict/hit_density.h"
#include "evict/lru_duel.h"
#include "table/entry.h"
#include "table/origin.h"

enum {
    SIZES = 4, /* a kind is turn * SIZES + size */
    TURNS = KINDS / SIZES,
    TOOL_CALL_TURN = TURNS - 1, /* stands for every turn that ended in a tool call */
    FINE_BITS = 24,             /* the fraction of a tick that fine_ticks keeps */
};

/* The share of its value that a chunk keeps while an engine holds a copy of it. */
#define IN_USE_WEIGHT 0.3
/* An engine's save costs a copy, so it is valued a little below a chunk that is there already. */
#define NEWCOMER_WEIGHT 0.8
/* This is far below any hit density. */
#define WARMED_VALUE 1e-12

void policy_format(const shmc_pool *pool) { hit_density_update(pool); }

uint8_t policy_request_hash(const full_key *last_key) { return (uint8_t)(last_key->hash >> 32); }

static uint8_t next_turn(uint8_t kind) { return (uint8_t)MIN(kind / SIZES + 1, TURNS - 1); }

request_info policy_classify(size_t length, size_t known, request_info last, uint8_t request_hash) {
    size_t fresh = length - known;
    /* A request keeps its kind through its lookup and all of its stores. */
    if (known && fresh && last.request_hash == request_hash)
        return last;
    int turn = 2 * known > length ? next_turn(last.kind) : 0;
    int size = (fresh >= 2) + (fresh >= 8) + (fresh >= 32);
    return (request_info){(uint8_t)(turn * SIZES + size), request_hash, SHMC_PLAIN};
}

request_info policy_with_usage(request_info request, shmc_usage usage) {
    int turn = request.kind / SIZES;
    if (usage == SHMC_ENDED_IN_TOOL_CALL)
        turn = TOOL_CALL_TURN;
    else if (usage == SHMC_ENDED)
        turn = MIN(turn, TOOL_CALL_TURN - 1);
    request.kind = (uint8_t)(turn * SIZES + request.kind % SIZES);
    request.usage = (uint8_t)usage;
    return request;
}

static bool is_marked_in_use(const entry *e) { return LOAD(e->kind) >= KINDS; }

request_info policy_request_of(const entry *e) {
    uint8_t kind = LOAD(e->kind);
    return (request_info){kind % KINDS, LOAD(e->request_hash),
                          kind >= KINDS ? SHMC_IN_USE : SHMC_PLAIN};
}

static void set_request(entry *e, request_info request) {
    ASSERT(request.kind < KINDS);
    STORE(e->kind, (uint8_t)(request.kind + (request.usage == SHMC_IN_USE ? KINDS : 0)));
    STORE(e->request_hash, request.request_hash);
}

void policy_continue(const shmc_pool *pool, entry *e, request_info request) {
    set_request(e, request);
    policy_refresh(pool, e);
}

void policy_mark(const shmc_pool *pool, entry *e, request_info request) {
    STORE(e->used, current_tick(pool));
    set_request(e, request);
    STORE(e->mark, MARK_REQUEST);
}

void policy_mark_read(const shmc_pool *pool, entry *e) {
    STORE(e->used, current_tick(pool));
    /* A read of a chunk in use is its request's load, and so no second hit. */
    if (LOAD(e->mark) != MARK_REQUEST && !is_marked_in_use(e))
        STORE(e->mark, MARK_READ);
}

void policy_refresh(const shmc_pool *pool, entry *e) {
    STORE(e->used, current_tick(pool));
    if (LOAD(e->mark) >= MARK_STRANDED)
        STORE(e->mark, MARK_NONE);
}

uint32_t policy_age(const shmc_pool *pool, const entry *e) {
    return ticks_between(LOAD(e->used), current_tick(pool));
}

bool policy_was_reused(const entry *e) {
    uint8_t mark = LOAD(e->mark);
    return mark == MARK_READ || mark == MARK_REQUEST || LOAD(e->kind) % KINDS >= SIZES;
}

bool policy_is_useless(const shmc_pool *pool, const entry *e, uint64_t word) {
    return LOAD(e->mark) == MARK_STRANDED || entry_is_garbage(pool, e, word);
}

static void pass_time(const shmc_pool *pool, uint32_t pages, uint32_t room) {
    policy_state *policy = pool->policy;
    uint64_t turnover = (uint64_t)TICKS_PER_TURNOVER << FINE_BITS;
    /* A value below min_chunk still takes an entry, and the entries turn over too. */
    uint64_t share = turnover / MAX(room ? room : pool->capacity, 1) * pages;
    share = MAX(share, turnover / pool->entry_count);
    uint32_t before = current_tick(pool);
    policy->fine_ticks = policy->fine_ticks % (UINT64_C(1) << FINE_BITS) + MIN(share, turnover);
    uint32_t after = before + (uint32_t)(policy->fine_ticks >> FINE_BITS);
    if (after != before)
        STORE(policy->tick, after);
    hit_density_time_passed(pool, before, after);
}

/* If the key has a ghost, learns from its return and removes it. */
static void learn_from_ghost(const shmc_pool *pool, const full_key *key, request_info request,
                             uint32_t room) {
    ghost g;
    if (!ghost_find(pool, key, &g))
        return;
    /* A request that stores a chunk which was evicted while it ran is not returning to it. */
    if (!g.was_in_use || request.usage == SHMC_PLAIN) {
        uint32_t age = ticks_between(g.used, current_tick(pool));
        hit_density_reuse(pool, g.kind, age);
        /* LRU's reach is that of the whole pool, so it is no rival for a chunk under a small quota.
         */
        if (!room || room >= pool->header->used_pages)
            lru_duel_record(pool->policy, age, false);
    }
    ghost_remove(pool, key);
}

void policy_admit(const shmc_pool *pool, entry *e, const full_key *key, request_info request,
                  uint32_t room) {
    ASSERT(writer_lock_is_taken(pool));
    uint32_t now = current_tick(pool);
    learn_from_ghost(pool, key, request, room);
    policy_mark(pool, e, request);
    STORE(e->mark, MARK_NONE);
    if (request.usage == SHMC_IN_USE)
        STORE(e->lease, pool_now(pool)); /* see is_in_use */
    e->seen_kind = request.kind;
    e->seen_used = now;
    hit_density_track(pool, request.kind, now);
    pass_time(pool, pages_of(e), room);
}

/* Filling a pool takes one turnover. So if this goes back by the share of it that is in use, it
 * comes before each chunk that was stored, and each that was admitted in this way. */
void policy_admit_as_oldest(const shmc_pool *pool, entry *e, const full_key *key) {
    ASSERT(writer_lock_is_taken(pool));
    uint64_t by_pages = (uint64_t)pool->header->used_pages * TICKS_PER_TURNOVER / pool->capacity;
    uint64_t by_entries = (uint64_t)entries_used(pool) * TICKS_PER_TURNOVER / pool->entry_count;
    ghost g;
    if (ghost_find(pool, key, &g))
        ghost_remove(pool, key);
    set_request(e, (request_info){.request_hash = policy_request_hash(key)});
    STORE(e->mark, MARK_WARMED);
    e->seen_kind = 0;
    e->seen_used = current_tick(pool) - TICKS_PER_PERIOD - (uint32_t)MAX(by_pages, by_entries);
    STORE(e->used, e->seen_used);
    hit_density_track(pool, e->seen_kind, e->seen_used);
}

void policy_ignore(const shmc_pool *pool, entry *e) {
    hit_density_forget(pool, e->seen_kind % KINDS, e->seen_used);
    e->seen_used -= PERIODS * TICKS_PER_PERIOD;
    STORE(e->used, e->seen_used);
}

void policy_decline(const shmc_pool *pool, const full_key *key, request_info request,
                    uint32_t pages, uint32_t room) {
    learn_from_ghost(pool, key, request, room);
    ghost_add(pool, key, (ghost){current_tick(pool), request.kind, false});
    hit_density_track(pool, request.kind, current_tick(pool));
    pass_time(pool, pages, room);
}

void policy_observe(const shmc_pool *pool, entry *e) {
    ASSERT(writer_lock_is_taken(pool));
    uint8_t mark = LOAD(e->mark), before = e->seen_kind % KINDS;
    bool was_hit = mark == MARK_READ || mark == MARK_REQUEST;
    if (!was_hit && LOAD(e->kind) % KINDS == before && LOAD(e->used) == e->seen_used)
        return;
    uint32_t used = LOAD(e->used);
    if (was_hit) {
        STORE(e->mark, MARK_NONE);
        hit_density_reuse(pool, before, ticks_between(e->seen_used, used));
        lru_duel_record(pool->policy, ticks_between(e->seen_used, used), true);
    }
    hit_density_forget(pool, before, e->seen_used);
    /* A read tells nothing about its request, so the number of reads is taken for the turn. */
    if (mark == MARK_READ)
        STORE(e->kind, (uint8_t)(next_turn(before) * SIZES + before % SIZES));
    e->seen_kind = LOAD(e->kind) % KINDS;
    e->seen_used = used;
    hit_density_track(pool, e->seen_kind, used);
}

void policy_strand(const shmc_pool *pool, entry *e) {
    policy_observe(pool, e);
    STORE(e->mark, MARK_STRANDED);
}

void policy_forget(const shmc_pool *pool, entry *e, bool was_evicted) {
    policy_observe(pool, e);
    uint8_t kind = e->seen_kind % KINDS;
    if (!was_evicted) {
        hit_density_forget(pool, kind, e->seen_used);
        return;
    }
    full_key key = key_of_entry(pool, e);
    ghost_add(pool, &key, (ghost){e->seen_used, kind, is_marked_in_use(e)});
}

/* A chunk stops being in use one pin timeout after its lease, in case its client has died or has
 * forgotten it. Whoever says that it is in use therefore gives it a lease, however short. */
static bool is_in_use(const shmc_pool *pool, const entry *e, uint64_t now) {
    return is_marked_in_use(e) && is_running(pool, LOAD(e->lease) + pool_hold_time(pool, 0), now);
}

double policy_score(const shmc_pool *pool, entry *e, double stretch, uint64_t now) {
    policy_observe(pool, e);
    double age = MIN(policy_age(pool, e) * stretch, UINT32_MAX);
    double value = hit_density_value(pool, e->seen_kind % KINDS, (uint32_t)age);
    if (retention_left(e, now))
        return RETAINED_SCORE + value;
    if (LOAD(e->mark) == MARK_WARMED)
        return WARMED_VALUE / (age + 1);
    return is_in_use(pool, e, now) ? IN_USE_WEIGHT * value : value;
}

bool policy_declines(const shmc_pool *pool, request_info request, entry *victim, double stretch,
                     uint64_t now) {
    if (request.usage == SHMC_PLAIN || policy_is_useless(pool, victim, entry_word(victim)))
        return false;
    double value = hit_density_value(pool, request.kind, 0) * NEWCOMER_WEIGHT;
    return policy_score(pool, victim, stretch, now) >
           (request.usage == SHMC_IN_USE ? IN_USE_WEIGHT * value : value);
}
