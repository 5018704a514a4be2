/* The policy: marks, kinds of request, ghosts and the passing of time. */
#include "evict/policy.h"

#include "evict/hit_density.h"
#include "table/entry.h"

/* A ghost is one word: a fingerprint of 27 bits, a kind of 5, and the tick of its last use. */
enum { KIND_SHIFT = 32, FINGERPRINT_SHIFT = 37, FINE_BITS = 24 };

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
    return (request_mark){(uint8_t)(turn * SIZES + size), request_hash};
}

request_mark policy_mark_of(const entry *e) {
    return (request_mark){LOAD(e->kind) % KINDS, LOAD(e->request_hash)};
}

static _Atomic uint64_t *ghost_place(const shmc_pool *pool, const full_key *key) {
    return &pool->ghosts[scale((uint32_t)(key->hash >> 32), pool->ghost_count)];
}

static uint64_t fingerprint(const full_key *key) { return (uint32_t)key->hash >> 5 | 1; }
static uint8_t ghost_kind(uint64_t ghost) { return (ghost >> KIND_SHIFT & 31) % KINDS; }

static bool is_ghost_of(const shmc_pool *pool, uint64_t ghost, const full_key *key) {
    return ghost >> FINGERPRINT_SHIFT == fingerprint(key) &&
           ticks_between((uint32_t)ghost, tick(pool)) < LAPS * TICKS_PER_LAP;
}

bool policy_recall(const shmc_pool *pool, const full_key *key, uint8_t *kind) {
    uint64_t ghost = LOAD(*ghost_place(pool, key));
    if (!is_ghost_of(pool, ghost, key))
        return false;
    *kind = ghost_kind(ghost);
    return true;
}

void policy_mark(const shmc_pool *pool, entry *e, request_mark request) {
    STORE(e->used, tick(pool));
    STORE(e->kind, request.kind);
    STORE(e->request_hash, request.request_hash);
    STORE(e->mark, MARK_REQUEST);
}

void policy_mark_read(const shmc_pool *pool, entry *e) {
    STORE(e->used, tick(pool));
    if (LOAD(e->mark) != MARK_REQUEST)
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

void policy_admit(const shmc_pool *pool, entry *e, const full_key *key, request_mark request) {
    _Atomic uint64_t *place = ghost_place(pool, key);
    uint64_t ghost = LOAD(*place);
    uint32_t now = tick(pool);
    if (is_ghost_of(pool, ghost, key)) {
        hit_density_reuse(pool, ghost_kind(ghost), ticks_between((uint32_t)ghost, now), false);
        hit_density_forget(pool, ghost_kind(ghost), (uint32_t)ghost);
        STORE(*place, 0);
    }
    policy_mark(pool, e, request);
    STORE(e->mark, MARK_NONE);
    e->seen_kind = request.kind;
    e->seen_used = now;
    hit_density_track(pool, request.kind, now);
    pass_time(pool, pages_of(e));
}

void policy_observe(const shmc_pool *pool, entry *e) {
    uint8_t mark = LOAD(e->mark);
    if (mark != MARK_READ && mark != MARK_REQUEST)
        return;
    STORE(e->mark, MARK_NONE);
    uint8_t before = e->seen_kind % KINDS;
    uint32_t used = LOAD(e->used);
    hit_density_reuse(pool, before, ticks_between(e->seen_used, used), true);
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

void policy_dismiss(const shmc_pool *pool, entry *e, bool leave_ghost) {
    policy_observe(pool, e);
    uint64_t kind = e->seen_kind % KINDS;
    if (!leave_ghost) {
        hit_density_forget(pool, (uint8_t)kind, e->seen_used);
        return;
    }
    full_key key = key_of_entry(pool, e);
    _Atomic uint64_t *place = ghost_place(pool, &key);
    uint64_t older = LOAD(*place);
    if (older)
        hit_density_forget(pool, ghost_kind(older), (uint32_t)older);
    STORE(*place, fingerprint(&key) << FINGERPRINT_SHIFT | kind << KIND_SHIFT | e->seen_used);
}

double policy_score(const shmc_pool *pool, entry *e) {
    policy_observe(pool, e);
    return hit_density_value(pool, e->seen_kind % KINDS, policy_age(pool, e));
}
