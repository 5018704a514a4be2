/* What the other clients do when the victim dies or stalls, and what they may count on. */
#include "stepping.h"

#define FOR_EACH_KEY(size, number)                                                                 \
    for (uint32_t size = 0; size < SIZES_USED; size++)                                             \
        for (uint32_t number = 0; number < NUMBERS; number++)

key_set keys_present(user *u) {
    key_set present;
    FOR_EACH_KEY(size, number) {
        present.has[size][number] = contains(u, key_for(size + 1, number));
    }
    return present;
}

void require_reads_go_on(user *u, const key_set *kept) {
    uint64_t sleeps = timeline->sleeps;
    FOR_EACH_KEY(size, number) {
        REQUIRE(get(u, key_for(size + 1, number)) || !kept->has[size][number]);
    }
    REQUIRE(timeline->sleeps == sleeps);
}

static void require_no_wrong_byte(user *u) { require_reads_go_on(u, &(key_set){0}); }

/* Stores the pool's capacity twice over, in two sizes. Each chunk is held, or a policy might
 * evict only the newcomers. */
static void turn_over(user *u) {
    for (uint32_t pages = 2; pages >= 1; pages--) {
        shmc_hold pins[PAGES] = {0};
        for (uint32_t i = 0; i < PAGES / pages; i++) {
            test_key key = key_for(pages, FIRST_RIVAL_NUMBER + i);
            int status = put(u, key, NO_KEY);
            REQUIRE(status >= SHMC_OK && (status != SHMC_BUSY || lock_holder(u->client->pool)));
            if (status > SHMC_EXISTS)
                break;
            REQUIRE(pin(u, key, 0, &pins[i]) == SHMC_OK);
        }
        for (uint32_t i = 0; i < PAGES; i++)
            REQUIRE(shmc_release(u->client, &pins[i]) == SHMC_OK);
    }
}

void require_all_comes_back(user *u) {
    require_sound(u);
    require_no_wrong_byte(u);
    pass_timeouts();
    require_no_byte_is_lost(u);
}

/* ---- After a death ---- */

void recover_by_storing(shmc_pool *copy, test_key key, const key_set *kept) {
    user u;
    uint64_t sleeps = timeline->sleeps;
    REQUIRE(join(&u, copy, "main", 2) == SHMC_OK);
    require_reads_go_on(&u, kept);
    require_sound(&u);
    require_reads_go_on(&u, kept);
    REQUIRE(put(&u, key, NO_KEY) <= SHMC_EXISTS && get(&u, key));
    REQUIRE(timeline->sleeps == sleeps);
    turn_over(&u);
    require_all_comes_back(&u);
    leave(&u);

    /* Whatever name was half written, each namespace still keeps its chunks to itself. */
    const char *names[] = {"new", "idle"};
    for (size_t i = 0; i < COUNT(names); i++) {
        REQUIRE(join(&u, copy, names[i], 3) == SHMC_OK);
        REQUIRE(put(&u, key, NO_KEY) == SHMC_OK && get(&u, key));
        leave(&u);
    }
}

void recover_by_sweeping(shmc_pool *copy, const scenario *s, const key_set *kept) {
    user u;
    REQUIRE(join(&u, copy, "main", 2) == SHMC_OK);
    for (int pass = 0; pass < 2; pass++) { /* the first starts a device's grace */
        pass_timeouts();
        sweep(&u);
    }
    const shmc_stats *stats = stats_of(copy);
    REQUIRE(!stats->writing_bytes && !stats->pinned_bytes);
    REQUIRE(stats->evictable_bytes == (uint64_t)copy->header->used_pages * SHMC_PAGE);
    REQUIRE(stats->namespaces[0].bytes == stats->evictable_bytes);
    for (size_t i = 0; i < SHMC_MAX_CLIENTS; i++)
        REQUIRE(!LOAD(copy->clients[i].id) || &copy->clients[i] == u.client->slot);
    /* What the victim had begun to erase is finished with no new request. */
    if (s->erases)
        require_erased(&u);
    /* Whatever it left in the gaps, a later delete erases. */
    REQUIRE(erase(&u, key_for(1, NUMBERS)) == SHMC_MISS);
    require_erased(&u);
    require_reads_go_on(&u, kept);
    require_all_comes_back(&u);
    leave(&u);
}

/* ---- During a stall ---- */

static shmc_hold pins[SIZES_USED][NUMBERS];
static user newcomer;

static void churn(const stall *s) { turn_over(s->rival); }

static void victim_kept_its_pin(const stall *s) { REQUIRE(!s->victim_pin_expired); }

static void pin_everything(const stall *s) {
    FOR_EACH_KEY(size, number) {
        pin(s->rival, key_for(size + 1, number), TIMEOUT_MS / 2, &pins[size][number]);
    }
}

/* Neither the victim's eviction, nor its release, nor its late write may have touched them. */
static void pins_held(const stall *s) {
    timeline->now += 2 * SHORT_MS * MILLISECOND;
    turn_over(s->rival);
    FOR_EACH_KEY(size, number) {
        shmc_hold *held = &pins[size][number];
        if (!held->entry)
            continue;
        REQUIRE(is_payload(s->rival, key_for(size + 1, number), bytes_of(s->rival, held)));
        REQUIRE(shmc_release(s->rival->client, held) == SHMC_OK);
    }
}

/* All that the victim holds times out, and the rival takes all that it may: the key too. */
static void overtake(const stall *s) {
    pass_timeouts();
    sweep(s->rival);
    turn_over(s->rival);
    int status = put(s->rival, s->key, NO_KEY);
    REQUIRE(status == SHMC_BUSY || get(s->rival, s->key));
    pin_everything(s);
}

static void delete_and_clear(const stall *s) {
    erase(s->rival, s->key);
    REQUIRE(shmc_clear(s->rival->client) == SHMC_OK);
    REQUIRE(erase_bytes(s->rival) >= SHMC_OK);
}

static void clear_held(const stall *s) {
    victim_kept_its_pin(s);
    key_set present = keys_present(s->rival);
    FOR_EACH_KEY(size, number) { REQUIRE(!present.has[size][number] || !s->victim_has_written); }
}

/* The store of a large chunk may move these. */
static const test_key BYSTANDERS[] = {1u << 24 | 1, 1u << 24 | 4, 1u << 24 | 7, 1u << 24 | 10};
static int deleted[COUNT(BYSTANDERS)];

static void take_a_namespace(const stall *s) {
    for (size_t i = 0; i < COUNT(deleted); i++)
        deleted[i] = size_of(s->key) > SHMC_PAGE ? erase(s->rival, BYSTANDERS[i]) : SHMC_BUSY;
    if (join(&newcomer, s->rival->client->pool, "rival", 4) == SHMC_OK)
        put(&newcomer, s->key, NO_KEY);
}

static void namespace_held(const stall *s) {
    for (size_t i = 0; i < COUNT(deleted); i++)
        REQUIRE(deleted[i] == SHMC_BUSY || !contains(s->rival, BYSTANDERS[i]));
    victim_kept_its_pin(s);
    if (!newcomer.client)
        return;
    require_no_wrong_byte(&newcomer);
    leave(&newcomer);
}

const rival_plan RIVAL_PLANS[RIVALS] = {
    {"turns the pool over", churn, victim_kept_its_pin},
    {"pins everything", pin_everything, pins_held},
    {"overtakes", overtake, pins_held},
    {"deletes and clears", delete_and_clear, clear_held},
    {"deletes bystanders and takes a namespace", take_a_namespace, namespace_held},
};
