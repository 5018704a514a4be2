/* Stats, gathered without the lock. While others work, the figures are not all of one instant. */
#include <string.h>

#include "api/erase.h"
#include "api/namespace.h"
#include "api/quota.h"
#include "sync/liveness.h"
#include "table/entry.h"
#include "table/index.h"
#include "tier/warming.h"

/* A transcript takes room but is no chunk. Its lease is no pin, since it goes with its chunk. */
static void add_chunks(const shmc_pool *pool, shmc_stats *stats) {
    uint64_t now = pool_now(pool), room = stats->capacity_bytes;
    for (uint32_t number = FIRST_ENTRY, used = entries_used(pool); number < used; number++) {
        const entry *e = entry_at(pool, number);
        uint64_t word = entry_word(e);
        if (!holds_chunk(word))
            continue;
        /* One place can be met twice, under its old chunk and its new. */
        uint64_t bytes = (uint64_t)pages_of(e) * SHMC_PAGE;
        if (bytes > room)
            continue;
        room -= bytes;
        bool is_chunk = !entry_is_transcript(e);
        if (is_reserved(word))
            stats->writing_bytes += bytes;
        else if (is_chunk && entry_is_held(pool, e, word, now))
            stats->pinned_bytes += bytes;
        else
            stats->evictable_bytes += bytes;
        if (entry_is_garbage(pool, e, word))
            continue;
        shmc_namespace_stats *ns = &stats->namespaces[namespace_of(pool, e) - pool->namespaces];
        shmc_slab_stats *slab = &stats->slabs[LOAD(e->slab) % SHMC_MAX_SLABS];
        ns->bytes += bytes;
        if (!is_chunk)
            continue;
        stats->chunks++;
        ns->chunks++;
        slab->chunks++;
        slab->bytes += bytes;
    }
    for (size_t slab = 0; slab < SHMC_MAX_SLABS; slab++)
        stats->slabs[slab].chunk_bytes =
            (uint64_t)LOAD(pool->header->slab_chunk_pages[slab]) * SHMC_PAGE;
}

static void add_clients(const shmc_pool *pool, shmc_stats *stats) {
    uint64_t totals[COUNTERS] = {0};
    for (size_t i = 0; i < SHMC_MAX_CLIENTS; i++) {
        const client_slot *slot = &pool->clients[i];
        for (size_t counter = 0; counter < COUNTERS; counter++)
            totals[counter] += LOAD(slot->counters[counter]);
        uint64_t id = atomic_load(&slot->id);
        if (!id || atomic_load(&slot->listed) != id || !client_is_alive(pool, id))
            continue;
        shmc_client_stats *client = &stats->clients[stats->client_count++];
        client->id = id;
        client->pid = LOAD(slot->pid);
        client->pins = LOAD(slot->pins);
        client->writing_bytes = LOAD(slot->writing_pages) * SHMC_PAGE;
        client->device_registered_bytes = LOAD(slot->device_registered_bytes);
        client->device_failures = LOAD(slot->device_failures);
        uint32_t joined = LOAD(slot->joined_namespace);
        client->namespace_id = joined ? (int32_t)((joined - 1) % pool->namespace_count) : -1;
        text_load(client->name, slot->name, sizeof client->name);
        uint64_t method = atomic_load(&slot->extended_id) == id ? LOAD(slot->copy_method) : 0;
        memcpy(client->copy_method, &method, sizeof method);
    }
    memcpy(&stats->counters, totals, sizeof totals);
}

static void add_tokens(shmc_tokens *total, size_t first, size_t count,
                       const _Atomic uint64_t *counters) {
    uint64_t sums[sizeof *total / 8];
    memcpy(sums, total, sizeof sums);
    for (size_t i = 0; i < count; i++)
        sums[first + i] += LOAD(counters[i]);
    memcpy(total, sums, sizeof sums);
}

static void add_clears(const pool_header *header, shmc_stats *stats) {
    for (size_t i = 0; i < SHMC_RECENT_CLEARS; i++) {
        const clear_record *record = &header->clears[i];
        shmc_clear_stats *clear = &stats->recent_clears[i];
        uint64_t serial = atomic_load(&record->serial);
        clear->unix_time = LOAD(record->unix_time);
        clear->pid = LOAD(record->pid);
        text_load(clear->client, record->client, sizeof clear->client);
        text_load(clear->reason, record->reason, sizeof clear->reason);
        text_load(clear->namespace_name, record->namespace_name, sizeof clear->namespace_name);
        atomic_thread_fence(memory_order_acquire);
        clear->serial = LOAD(record->serial) == serial ? serial : 0;
    }
    stats->clears = LOAD(header->clear_count);
}

static void add_namespaces(const shmc_pool *pool, shmc_stats *stats) {
    for (uint32_t i = 0; i < pool->namespace_count; i++) {
        const namespace_slot *slot = &pool->namespaces[i];
        if (atomic_load(&slot->state) == NAMESPACE_FREE)
            continue;
        shmc_namespace_stats *ns = &stats->namespaces[i];
        stats->namespace_count = i + 1;
        text_load(ns->name, slot->name, sizeof ns->name);
        ns->description = (const char *)slot->description;
        ns->quota_bytes = (uint64_t)LOAD(slot->quota_pages) * SHMC_PAGE;
        warming_read_on_disk(pool, slot, ns);
        if (namespace_has_later_extensions(slot, ns->name))
            add_tokens(&ns->tokens, TOKEN_COUNTERS, LATER_TOKEN_COUNTERS, slot->later_tokens);
        bool has_tokens = namespace_has_extensions(slot, ns->name);
        for (size_t stripe = 0; stripe < STRIPES; stripe++) {
            if (has_tokens)
                add_tokens(&ns->tokens, 0, TOKEN_COUNTERS, slot->stripes[stripe].tokens);
            ns->hits += LOAD(slot->stripes[stripe].hits);
            ns->misses += LOAD(slot->stripes[stripe].misses);
        }
    }
}

static void add_quotas(const shmc_pool *pool, shmc_stats *stats) {
    uint32_t count = LOAD(pool->header->quota_count);
    stats->quota_count = MIN(count, SHMC_MAX_QUOTAS);
    for (uint32_t i = 0; i < stats->quota_count; i++) {
        const quota_rule *rule = &pool->header->quotas[i];
        shmc_quota_stats *quota = &stats->quotas[i];
        quota->bytes = LOAD(rule->bytes);
        text_load(quota->pattern, rule->pattern, sizeof quota->pattern);
        for (uint32_t ns = 0; ns < stats->namespace_count; ns++)
            if (stats->namespaces[ns].name[0])
                quota->namespaces += quota_matches(rule, &pool->namespaces[ns]);
    }
}

void shmc_read_stats(const shmc_pool *pool, shmc_stats *stats) {
    const pool_header *header = pool->header;
    memset(stats, 0, sizeof *stats);
    stats->size_bytes = pool->size;
    stats->capacity_bytes = (uint64_t)pool->capacity * SHMC_PAGE;
    stats->huge_page_bytes = MIN(header->huge_page_bytes, pool->size);
    stats->min_chunk_bytes = header->shape.min_chunk;
    stats->pin_timeout_ms = LOAD(header->pin_timeout_ms);
    stats->evictions = LOAD(header->evictions);
    stats->expired_pins = LOAD(header->expired_pins);
    stats->dead_clients = LOAD(header->dead_clients);
    stats->daemon_alive = client_is_alive(pool, DAEMON_BYTE);
    for (size_t bucket = 0; bucket < SHMC_AGE_BUCKETS; bucket++)
        stats->eviction_ages[bucket] = LOAD(header->eviction_ages[bucket]);
    add_tokens(&stats->tokens, 0, TOKEN_COUNTERS, header->tokens);
    add_tokens(&stats->tokens, TOKEN_COUNTERS, LATER_TOKEN_COUNTERS, header->later_tokens);
    add_clears(header, stats);
    stats->unerased_bytes = erase_bytes_left(pool);
    add_chunks(pool, stats);
    add_clients(pool, stats);
    add_namespaces(pool, stats);
    add_quotas(pool, stats);
}

uint64_t shmc_activity(const shmc_pool *pool) {
    const pool_header *header = pool->header;
    uint64_t sum = LOAD(header->lock) + LOAD(header->attachments) + LOAD(header->clear_count) +
                   LOAD(header->expired_pins) + LOAD(header->dead_clients);
    for (size_t i = 0; i < SHMC_MAX_CLIENTS; i++) {
        const client_slot *slot = &pool->clients[i];
        if (!LOAD(slot->id))
            continue;
        uint64_t counts = LOAD(slot->device_failures);
        for (size_t counter = 0; counter < COUNTERS; counter++)
            counts += LOAD(slot->counters[counter]);
        sum = mix(sum ^ LOAD(slot->id), UINT64_C(0x9e3779b97f4a7c15)) + counts;
    }
    return sum;
}
