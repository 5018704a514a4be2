/* The stepper's scenarios and rivals for the tier area: the queue, the ring and pending clears.
 * This file takes the place of scenarios.c and survivors.c. */
#include <string.h>

#include "stepping.h"
#include "tier/hooks.h"
#include "tier_workload.h"

#define SMALL(number) (1u << 24 | (number))
/* A scenario's key tells the rivals which side of a clear the victim is. */
enum { OLD = SMALL(0), NEW = SMALL(12), LATEST = SMALL(13), CLEARS = 1, DROPS_CLEARS = 2 };
enum { SCOPE = 77, OLD_SEED = 1003, VICTIM_SEED = 2002, RIVAL_SEED = 3000 };

static shmc_pool *pool_of(const user *u) { return u->client->pool; }

/* ---- Pools ---- */

static uint64_t old_ticket;

static void switched_on(user *u) {
    shmc_tier_switch(pool_of(u), 1, "");
    REQUIRE(put(u, OLD, NO_KEY) == SHMC_OK);
}

static void asked(user *u) {
    switched_on(u);
    REQUIRE(old_ticket = ask(u, OLD_SEED));
}

static void left_in_service(user *u) {
    asked(u);
    REQUIRE(take(pool_of(u)) == old_ticket);
}

static void clear_was_read(user *u) {
    static uint64_t scopes[SHMC_TIER_PENDING_CLEARS + 1];
    switched_on(u);
    shmc_tier_note_clear(pool_of(u), SCOPE);
    REQUIRE(shmc_tier_read_pending_clears(pool_of(u), scopes) == 1);
}

/* ---- Operations ---- */

static shmc_hold reservation;

void before_act(user *victim, const scenario *s) {
    if (s->key == NEW) {
        REQUIRE(reserve(victim, NEW, OLD, &reservation) == SHMC_OK);
        fill(victim, NEW, bytes_of(victim, &reservation));
    }
}

bool after_act(user *victim) {
    shmc_abort(victim->client, &reservation);
    return false;
}

static void ask_once(user *u) { ask(u, VICTIM_SEED); }
static void take_once(user *u) { take(pool_of(u)); }
static void commit(user *u) { REQUIRE(shmc_commit(u->client, &reservation) >= SHMC_OK); }
static void claim(user *u) { REQUIRE(shmc_tier_claim(u->client) >= SHMC_OK); }
static void clear_again(user *u) { shmc_tier_note_clear(pool_of(u), SCOPE); }
static void drop_clears(user *u) { shmc_tier_drop_read_clears(pool_of(u)); }

static void answer(user *u) {
    shmc_tier_set_reply(pool_of(u), old_ticket, &(shmc_tier_reply){1, 2, SHMC_TIER_NO_ROOM});
    shmc_tier_finish(pool_of(u), old_ticket);
}

/* It does not advance, because a rival follows the ring too, and a tier has one writer. */
static void read_ring(user *u) {
    shmc_tier_commit first;
    uint64_t lost;
    if (shmc_tier_commits(pool_of(u), 0, &first, 1, &lost))
        write_behind(u, first.handle);
}

const scenario RECOVERY = {"recovery", NULL, claim, .key = OLD};

static const scenario SCENARIOS[] = {
    {"ask", switched_on, ask_once, .key = OLD, .reads_only = true},
    {"take", asked, take_once, .key = OLD, .reads_only = true},
    {"answer", left_in_service, answer, .key = OLD, .reads_only = true},
    {"claim", left_in_service, claim, .key = OLD, .reads_only = true},
    {"commit", switched_on, commit, .key = NEW, .reads_only = true},
    {"read-ring", switched_on, read_ring, .key = OLD, .reads_only = true},
    {"clear-again", clear_was_read, clear_again, .key = CLEARS, .reads_only = true},
    {"drop-clears", clear_was_read, drop_clears, .key = DROPS_CLEARS, .reads_only = true},
};

const scenario *find_scenario(const char *name) {
    for (size_t i = 0; i < COUNT(SCENARIOS); i++)
        if (strcmp(SCENARIOS[i].name, name) == 0)
            return &SCENARIOS[i];
    fail(__FILE__, __LINE__, "no such scenario");
}

/* ---- What must hold afterwards ---- */

static void answer_all(shmc_pool *pool) {
    for (uint64_t ticket; (ticket = take(pool));)
        shmc_tier_finish(pool, ticket);
}

static void withdraw_all(shmc_pool *pool) {
    for (size_t i = 0; i < TIER_REQUESTS; i++) {
        uint64_t word = atomic_load(&pool->tier->requests[i].word);
        if (word % 4 >= REQUEST_ASKED)
            shmc_tier_finish(pool, word >> 2);
    }
}

/* Every slot of the queue can be used, and a new chunk gets through the ring. */
static void require_queue_and_ring_work(user *u) {
    shmc_pool *pool = pool_of(u);
    for (uint32_t i = 0; i < TIER_REQUESTS; i++)
        REQUIRE(ask(u, RIVAL_SEED + i));
    REQUIRE(!ask(u, RIVAL_SEED));
    answer_all(pool);
    test_key last = NO_KEY;
    erase(u, LATEST);
    REQUIRE(put(u, LATEST, NO_KEY) == SHMC_OK);
    follow_ring(u, SIZE_MAX, true, &last);
    REQUIRE(last == LATEST);
}

void require_all_comes_back(user *u) {
    answer_all(pool_of(u));
    withdraw_all(pool_of(u));
    require_queue_and_ring_work(u);
}

/* A new daemon serves what the dead one had taken, and frees what dead clients were filling. */
void recover_by_storing(shmc_pool *copy, test_key key, const key_set *kept) {
    (void)key, (void)kept;
    user daemon;
    REQUIRE(join(&daemon, copy, "main", 5) == SHMC_OK);
    REQUIRE(shmc_tier_claim(daemon.client) == SHMC_OK);
    shmc_tier_sweep(copy);
    answer_all(copy);
    require_queue_and_ring_work(&daemon);
    require_sound(&daemon);
    leave(&daemon);
}

/* The pool's own scenarios cover these. */
key_set keys_present(user *u) { return (void)u, (key_set){0}; }
void recover_by_sweeping(shmc_pool *copy, const scenario *s, const key_set *kept) {
    (void)copy, (void)s, (void)kept;
}
void require_reads_go_on(user *rival, const key_set *kept) { (void)rival, (void)kept; }

/* ---- Rivals ---- */

static void nothing(const stall *s) { (void)s; }

static test_key last_written;

static void serve(const stall *s) {
    answer_all(pool_of(s->rival));
    last_written = NO_KEY;
    follow_ring(s->rival, SIZE_MAX, false, &last_written);
}

/* A commit that stalled is not lost to a daemon that waits for its slot. */
static void require_commit_is_seen(const stall *s) {
    follow_ring(s->rival, SIZE_MAX, false, &last_written);
    REQUIRE(s->key != NEW || last_written == NEW);
}

static uint64_t tickets[TIER_REQUESTS];

static void reuse_every_slot(const stall *s) {
    withdraw_all(pool_of(s->rival));
    shmc_tier_sweep(pool_of(s->rival));
    for (uint32_t i = 0; i < TIER_REQUESTS; i++)
        tickets[i] = ask(s->rival, RIVAL_SEED + 4 * i);
}

static void require_requests_are_untouched(const stall *s) {
    shmc_tier_reply reply;
    for (size_t i = 0; i < TIER_REQUESTS; i++)
        REQUIRE(!tickets[i] || (shmc_tier_is_open(pool_of(s->rival), tickets[i]) &&
                                !shmc_tier_get_reply(pool_of(s->rival), tickets[i], &reply)));
}

static void overrun_the_ring(const stall *s) {
    for (size_t i = 0; i < TIER_RING + 1; i++)
        tier_committed(s->rival->client, NONE, 0);
}

static void recycle_every_chunk(const stall *s) {
    pass_timeouts();
    erase(s->rival, OLD);
    for (uint32_t i = 0; i < 2 * PAGES; i++)
        put(s->rival, SMALL(100 + i), NO_KEY);
}

static void take_the_other_side_of_a_clear(const stall *s) {
    if (s->key == CLEARS)
        drop_clears(s->rival);
    else
        clear_again(s->rival);
}

static void require_clear_is_pending(const stall *s) {
    REQUIRE(shmc_tier_has_pending_clears(pool_of(s->rival)));
}

const rival_plan RIVAL_PLANS[RIVALS] = {
    {"serves", serve, require_commit_is_seen},
    {"reuses every slot", reuse_every_slot, require_requests_are_untouched},
    {"overruns the ring", overrun_the_ring, nothing},
    {"recycles every chunk", recycle_every_chunk, nothing},
    {"clears or drops", take_the_other_side_of_a_clear, require_clear_is_pending},
};
