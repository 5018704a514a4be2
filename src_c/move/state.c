/* Carrying what a pool knows, beside its chunks, into its successor. Each function may be repeated,
 * because it overwrites and never adds. */
#include <string.h>

#include "api/namespace.h"
#include "evict/ledger.h"

uint64_t shmc_note(const shmc_pool *pool, unsigned note) {
    return atomic_load(&pool->header->notes[note % SHMC_NOTES]);
}

void shmc_set_note(shmc_pool *pool, unsigned note, uint64_t value) {
    atomic_store(&pool->header->notes[note % SHMC_NOTES], value);
}

uint64_t shmc_metadata_bytes(const shmc_config *config) {
    static pool_header somewhere;
    shmc_pool pool = {0};
    pool_shape shape = {config->size, config->min_chunk, config->capacity_limit, 0};
    pool_lay_out(&pool, &somewhere, &shape);
    return pool.data_offset;
}

void shmc_set_huge_page_bytes(shmc_pool *pool, uint64_t bytes) {
    pool->header->huge_page_bytes = bytes;
}

/* Clients may be counting meanwhile, so each word is read whole. */
static void copy_words(void *to, const void *from, size_t bytes) {
    for (size_t i = 0; i < bytes / 8; i++)
        ((uint64_t *)to)[i] = __atomic_load_n((const uint64_t *)from + i, __ATOMIC_RELAXED);
}

#define COPY(to, from, field) copy_words(&(to)->field, &(from)->field, sizeof(to)->field)

/* ---- Namespaces ---- */

static namespace_slot *slot_for(const shmc_pool *pool, const char *name) {
    namespace_slot *ns = namespace_find(pool, name);
    for (uint32_t i = 0; !ns && i < pool->namespace_count; i++)
        if (LOAD(pool->namespaces[i].state) == NAMESPACE_FREE) {
            ns = &pool->namespaces[i];
            text_store(ns->name, name, SHMC_NAMESPACE_NAME);
            atomic_store(&ns->state, NAMESPACE_NAMED);
        }
    return ns;
}

/* The epoch goes on from its old value, so one that a client read before a clear stays too old. */
static void move_namespace(shmc_move *move, uint32_t number) {
    const namespace_slot *old = &move->from->namespaces[number];
    char name[SHMC_NAMESPACE_NAME];
    uint32_t epoch = atomic_load(&old->epoch);
    move->slots[number] = 0;
    if (atomic_load(&old->state) == NAMESPACE_FREE)
        return;
    text_load(name, old->name, sizeof name);
    atomic_thread_fence(memory_order_acquire);
    /* A slot's epoch rises before it gets another name. */
    namespace_slot *ns = LOAD(old->epoch) == epoch ? slot_for(move->to->pool, name) : NULL;
    if (!ns)
        return;
    STORE(ns->epoch, MAX(epoch, LOAD(ns->epoch)));
    move->epochs[number] = epoch;
    move->slots[number] = (uint16_t)(ns - move->to->pool->namespaces + 1);
}

/* A small pool has fewer slots, so the namespaces that hold chunks go first. */
void shmc_move_namespaces(shmc_move *move) {
    for (int with_chunks = 1; with_chunks >= 0; with_chunks--)
        for (uint32_t i = 0; i < move->from->namespace_count; i++)
            if (!with_chunks ||
                __atomic_load_n(&move->from->namespaces[i].group.chunks, __ATOMIC_RELAXED))
                move_namespace(move, i);
}

/* ---- Counters ---- */

static void copy_namespace_counters(namespace_slot *to, const namespace_slot *from) {
    size_t settings = offsetof(namespace_slot, group) - offsetof(namespace_slot, quota_pages);
    copy_words(&to->quota_pages, &from->quota_pages, settings); /* with every extension */
    STORE(to->later_name, LOAD(from->later_name));
    STORE(to->token_nanoseconds, LOAD(from->token_nanoseconds));
    COPY(to, from, later_tokens);
    COPY(to, from, stripes);
    COPY(to, from, description);
}

/* The new pool has counted its tenants' pages itself. */
static void copy_tenancy(const shmc_pool *to, const shmc_pool *from) {
    tenancy_state *new = &to->header->tenancy;
    const tenancy_state *old = &from->header->tenancy;
    STORE(new->max_age, LOAD(old->max_age));
    STORE(new->quota_pages, LOAD(old->quota_pages));
    STORE(new->expired, LOAD(old->expired));
    STORE(new->retained_pages, LOAD(old->retained_pages));
    COPY(to->fences, from->fences, serials);
    STORE(new->purges, LOAD(old->purges)); /* It is read last, so no fence is above it. */
    for (uint32_t i = 0; ledger_exists(from) && i < ledger_size(from); i++) {
        const tenant_account *before = ledger_at(from, i);
        tenant_account *after = ledger_find(to, ledger_tenant(before));
        if (!after)
            continue;
        STORE(after->hits, LOAD(before->hits));
        STORE(after->misses, LOAD(before->misses));
        STORE(after->retained_pages, LOAD(before->retained_pages));
    }
}

void shmc_move_counters(shmc_move *move) {
    const shmc_pool *from = move->from, *to = move->to->pool;
    for (size_t i = 0; i < SHMC_MAX_CLIENTS; i++)
        COPY(&to->clients[i], &from->clients[i], counters);
    for (uint32_t i = 0; i < from->namespace_count; i++)
        if (move->slots[i])
            copy_namespace_counters(&to->namespaces[move->slots[i] - 1], &from->namespaces[i]);
    COPY(to->header, from->header, notes[SHMC_NOTE_WARMED_BYTES]);
    COPY(to->header, from->header, expired_pins);
    COPY(to->header, from->header, dead_clients);
    COPY(to->header, from->header, evictions);
    COPY(to->header, from->header, eviction_ages);
    COPY(to->header, from->header, tokens);
    COPY(to->header, from->header, later_tokens);
    COPY(to->header, from->header, clear_count);
    COPY(to->header, from->header, clears);
    COPY(to->header, from->header, quotas);
    STORE(to->header->quota_count, LOAD(from->header->quota_count));
    copy_tenancy(to, from);
}

/* ---- The tiers ---- */

void shmc_move_tier_state(shmc_move *move) {
    shmc_pool *from = move->from, *to = move->to->pool;
    tier_area *area = to->tier;
    COPY(to->header, from->header, progress);
    copy_words(area, from->tier, sizeof *area);
    if (shmc_note(from, SHMC_NOTE_FALSE_TIER))
        STORE(area->enabled, 0);
    /* The ring and the queue name the old pool's entries and clients. */
    STORE(area->server, 0);
    STORE(area->ring_head, 0);
    memset(area->ring, 0, sizeof area->ring);
    memset(area->requests, 0, sizeof area->requests);
    for (unsigned tier = 0; tier < SHMC_TIERS; tier++) {
        STORE(area->tiers[tier].cursor, 0);
        STORE(area->backfill[tier], 0);
        bool is_behind = shmc_tier_backlog(from, tier) || shmc_tier_backfill_left(from, tier);
        if (is_behind && shmc_tier_enabled(to) >> tier & 1)
            shmc_tier_begin_backfill(to, tier);
    }
    uint64_t scopes[SHMC_TIER_PENDING_CLEARS + 1];
    size_t count = shmc_tier_read_pending_clears(from, scopes);
    memset(area->pending_clears, 0, sizeof area->pending_clears);
    for (size_t i = 0; i < count; i++)
        shmc_tier_note_clear(to, scopes[i]);
}

/* A client of any release tells the tiers of each clear and delete, and waits for their answer. In
 * a pool without tiers, one is switched on to that end. */
int shmc_move_begin_relay(shmc_client *client) {
    shmc_pool *pool = client->pool;
    int status = shmc_tier_claim(client);
    if (status == SHMC_OK && !shmc_tier_enabled(pool)) {
        shmc_set_note(pool, SHMC_NOTE_FALSE_TIER, 1);
        shmc_tier_switch(pool, 1, "");
    }
    return status;
}

void shmc_move_end_relay(shmc_client *client) {
    shmc_pool *pool = client->pool;
    if (shmc_note(pool, SHMC_NOTE_FALSE_TIER))
        shmc_tier_switch(pool, 0, "");
    shmc_set_note(pool, SHMC_NOTE_FALSE_TIER, 0);
    uint64_t id = client->id;
    atomic_compare_exchange_strong(&pool->tier->server, &id, 0);
}
