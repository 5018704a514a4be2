/* The policy: marks, kinds of request, ghosts and the passing of time. */
#include "evict/policy.h"

#include "evict/hit_density.h"
#include "table/entry.h"

/* A ghost is one word: a fingerprint of 27 bits, a kind of 5, and the tick of its last use. */
enum { KIND_SHIFT = 32, FINGERPRINT_SHIFT = 37, FINE_BITS = 24 };

/* The share of its value that a chunk keeps while an engine holds a copy of it. */
#define IN_USE_WEIGHT 0.3
/* An engine's save costs a copy, so it is valued a little below a chunk that is there already. */
#define NEWCOMER_WEIGHT 0.8
/* Requests that ended in a tool call have the kinds of the last turn to themselves. */
enum { TOOL_CALL_TURN = TURNS - 1 };

static uint32_t tick(const shmc_pool *pool) { return LOAD(pool->policy->tick); }

/* A hit may stamp a tick that its observer has not seen yet. */
static uint32_t ticks_between(uint32_t earlier, uint32_t later) {
    return later - earlier > UINT32_MAX - TICKS_PER_TURNOVER ? 0 : later - earlier;
}

void policy_format(const shmc_pool *pool) { hit_density_update(pool); }

uint8_t policy_request_hash(const full_key *last_key) { return (uint8_t)(last_key->hash >> 32); }

static uint8_t next_turn(uint8_t kind) { return (uint8_t)MIN(kind / SIZES + 1, TURNS - 1); }

request_mark policy_classify(size_t length, size_t known, request_mark last, uint8_t request_hash) {
    size_t fresh = length - known;
    /* The same request again: its stores after its lookup, or its next batch. */
    if (known && fresh && last.request_hash == request_hash)
        return last;
    int turn = 2 * known > length ? next_turn(last.kind) : 0;
    int size = (fresh >= 2) + (fresh >= 8) + (fresh >= 32);
    return (request_mark){(uint8_t)(turn * SIZES + size), request_hash, SHMC_PLAIN};
}

request_mark policy_with_usage(request_mark request, shmc_usage usage) {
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

request_mark policy_mark_of(const entry *e) {
    uint8_t kind = LOAD(e->kind);
    return (request_mark){kind % KINDS, LOAD(e->request_hash),
                          kind >= KINDS ? SHMC_IN_USE : SHMC_PLAIN};
}

static _Atomic uint64_t *ghost_place(const shmc_pool *pool, const full_key *key) {
    return &pool->ghosts[scale((uint32_t)(key->hash >> 32), pool->ghost_count)];
}

static uint64_t fingerprint(const full_key *key) { return (uint32_t)key->hash >> 5 | 1; }
static uint8_t ghost_kind(uint64_t ghost) { return (ghost >> KIND_SHIFT & 31) % KINDS; }

static bool ghost_was_in_use(uint64_t ghost) { return !(ghost >> FINGERPRINT_SHIFT & 1); }

static bool is_ghost_of(const shmc_pool *pool, uint64_t ghost, const full_key *key) {
    return ghost && (ghost >> FINGERPRINT_SHIFT | 1) == fingerprint(key) &&
           ticks_between((uint32_t)ghost, tick(pool)) < LAPS * TICKS_PER_LAP;
}

bool policy_recall(const shmc_pool *pool, const full_key *key, uint8_t *kind) {
    uint64_t ghost = LOAD(*ghost_place(pool, key));
    if (!is_ghost_of(pool, ghost, key))
        return false;
    *kind = ghost_kind(ghost);
    return true;
}

bool policy_recall_mark(const shmc_pool *pool, const full_key *key, request_mark *mark) {
    uint64_t ghost = LOAD(*ghost_place(pool, key));
    if (!is_ghost_of(pool, ghost, key))
        return false;
    mark->kind = ghost_kind(ghost);
    mark->usage = ghost_was_in_use(ghost) ? SHMC_IN_USE : SHMC_PLAIN;
    return true;
}

static void set_label(entry *e, request_mark request) {
    STORE(e->kind, (uint8_t)(request.kind + (request.usage == SHMC_IN_USE ? KINDS : 0)));
    STORE(e->request_hash, request.request_hash);
}

void policy_relabel(const shmc_pool *pool, entry *e, request_mark request) {
    set_label(e, request);
    policy_refresh(pool, e);
}

void policy_mark(const shmc_pool *pool, entry *e, request_mark request) {
    STORE(e->used, tick(pool));
    set_label(e, request);
    STORE(e->mark, MARK_REQUEST);
}

void policy_mark_read(const shmc_pool *pool, entry *e) {
    STORE(e->used, tick(pool));
    if (LOAD(e->mark) != MARK_REQUEST && !is_marked_in_use(e))
        STORE(e->mark, MARK_READ);
}

void policy_refresh(const shmc_pool *pool, entry *e) {
    STORE(e->used, tick(pool));
    if (LOAD(e->mark) == MARK_STRANDED)
        STORE(e->mark, MARK_NONE);
}

uint32_t policy_age(const shmc_pool *pool, const entry *e) {
    return ticks_between(LOAD(e->used), tick(pool));
}

bool policy_is_useless(const shmc_pool *pool, const entry *e, uint64_t word) {
    return LOAD(e->mark) == MARK_STRANDED || entry_is_garbage(pool, e, word);
}

static void pass_time(const shmc_pool *pool, uint32_t pages) {
    policy_state *policy = pool->policy;
    uint64_t turnover = (uint64_t)TICKS_PER_TURNOVER << FINE_BITS;
    /* A value below min_chunk still takes an entry, and the entries turn over too. */
    uint64_t share = MAX(turnover / MAX(pool->capacity, 1) * pages, turnover / pool->entry_count);
    uint32_t before = tick(pool);
    policy->fine_ticks = policy->fine_ticks % (UINT64_C(1) << FINE_BITS) + MIN(share, turnover);
    uint32_t after = before + (uint32_t)(policy->fine_ticks >> FINE_BITS);
    if (after != before)
        STORE(policy->tick, after);
    hit_density_time_passed(pool, before, after);
}

/* Learns from the return of a key that has a ghost, and removes the ghost. */
static void take_ghost(const shmc_pool *pool, const full_key *key, request_mark request) {
    _Atomic uint64_t *place = ghost_place(pool, key);
    uint64_t ghost = LOAD(*place);
    if (!is_ghost_of(pool, ghost, key))
        return;
    /* A request that stores a chunk which was evicted while it ran is not returning to it. */
    if (!ghost_was_in_use(ghost) || request.usage == SHMC_PLAIN)
        hit_density_reuse(pool, ghost_kind(ghost), ticks_between((uint32_t)ghost, tick(pool)),
                          false);
    hit_density_forget(pool, ghost_kind(ghost), (uint32_t)ghost);
    STORE(*place, 0);
}

static void leave_ghost(const shmc_pool *pool, const full_key *key, uint64_t kind, uint32_t used,
                        bool in_use) {
    _Atomic uint64_t *place = ghost_place(pool, key);
    uint64_t older = LOAD(*place);
    if (older)
        hit_density_forget(pool, ghost_kind(older), (uint32_t)older);
    STORE(*place, (fingerprint(key) - in_use) << FINGERPRINT_SHIFT | kind << KIND_SHIFT | used);
}

void policy_admit(const shmc_pool *pool, entry *e, const full_key *key, request_mark request) {
    uint32_t now = tick(pool);
    take_ghost(pool, key, request);
    policy_mark(pool, e, request);
    STORE(e->mark, MARK_NONE);
    if (request.usage == SHMC_IN_USE)
        STORE(e->lease, pool_now(pool));
    e->seen_kind = request.kind;
    e->seen_used = now;
    hit_density_track(pool, request.kind, now);
    pass_time(pool, pages_of(e));
}

void policy_decline(const shmc_pool *pool, const full_key *key, request_mark request,
                    uint32_t pages) {
    take_ghost(pool, key, request);
    leave_ghost(pool, key, request.kind, tick(pool), false);
    hit_density_track(pool, request.kind, tick(pool));
    pass_time(pool, pages);
}

void policy_observe(const shmc_pool *pool, entry *e) {
    uint8_t mark = LOAD(e->mark), before = e->seen_kind % KINDS;
    bool was_hit = mark == MARK_READ || mark == MARK_REQUEST;
    if (!was_hit && LOAD(e->kind) % KINDS == before && LOAD(e->used) == e->seen_used)
        return;
    uint32_t used = LOAD(e->used);
    if (was_hit) {
        STORE(e->mark, MARK_NONE);
        hit_density_reuse(pool, before, ticks_between(e->seen_used, used), true);
    }
    hit_density_forget(pool, before, e->seen_used);
    /* A bare read tells nothing of a request, so the count of reads stands in for the turn. */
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

void policy_dismiss(const shmc_pool *pool, entry *e, bool was_wanted) {
    policy_observe(pool, e);
    uint8_t kind = e->seen_kind % KINDS;
    if (!was_wanted) {
        hit_density_forget(pool, kind, e->seen_used);
        return;
    }
    full_key key = key_of_entry(pool, e);
    leave_ghost(pool, &key, kind, e->seen_used, is_marked_in_use(e));
}

/* The mark lapses after the pin timeout, in case its client has died or forgotten it. */
static bool is_in_use(const shmc_pool *pool, const entry *e, uint64_t now) {
    return is_marked_in_use(e) && is_running(pool, LOAD(e->lease) + pool_hold_time(pool, 0), now);
}

double policy_score(const shmc_pool *pool, entry *e, uint64_t now) {
    policy_observe(pool, e);
    double value = hit_density_value(pool, e->seen_kind % KINDS, policy_age(pool, e));
    return is_in_use(pool, e, now) ? IN_USE_WEIGHT * value : value;
}

bool policy_declines(const shmc_pool *pool, request_mark request, entry *victim, uint64_t now) {
    if (request.usage == SHMC_PLAIN || policy_is_useless(pool, victim, entry_word(victim)))
        return false;
    double value = hit_density_value(pool, request.kind, 0) * NEWCOMER_WEIGHT;
    return policy_score(pool, victim, now) >
           (request.usage == SHMC_IN_USE ? IN_USE_WEIGHT * value : value);
}
