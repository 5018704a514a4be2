/* The figures of tenants and retention. The ledger tells which tenants are the largest, and one
 * walk over the entries then gives their exact sizes. So this takes fixed memory, however many
 * there are. */
#include <string.h>

#include "api/tenants.h"
#include "evict/ledger.h"
#include "table/entry.h"
#include "table/index.h"
#include "table/origin.h"

static_assert(sizeof((shmc_tenancy_stats *)0)->tenants ==
                  SHMC_LISTED_TENANTS * sizeof(shmc_tenant_stats),
              "cffi needs the number spelled out");

static void choose_largest(const shmc_pool *pool, shmc_tenancy_stats *stats) {
    uint32_t pages[SHMC_LISTED_TENANTS] = {0}, least = 0;
    for (uint32_t position = 0; position < ledger_size(pool); position++) {
        const tenant_account *a = ledger_at(pool, position);
        uint32_t held = ledger_pages(pool, a);
        stats->tenant_count += held != 0;
        if (held <= pages[least])
            continue;
        pages[least] = held;
        stats->tenants[least].tenant = ledger_tenant(a);
        stats->listed = MAX(stats->listed, least + 1);
        least = 0;
        for (uint32_t i = 1; i < SHMC_LISTED_TENANTS; i++)
            least = pages[i] < pages[least] ? i : least;
    }
}

static uint64_t filter_bit(uint64_t tenant) { return UINT64_C(1) << tenant % 64; }

static void add_chunks(const shmc_pool *pool, shmc_tenancy_stats *stats) {
    uint64_t now = pool_now(pool), filter = 0;
    for (uint32_t i = 0; i < stats->listed; i++)
        filter |= filter_bit(stats->tenants[i].tenant);
    for (uint32_t number = FIRST_ENTRY, used = entries_used(pool); number < used; number++) {
        const entry *e = entry_at(pool, number);
        if (!entry_is_tagged(e) || entry_is_garbage(pool, e, entry_word(e)))
            continue;
        uint64_t bytes = (uint64_t)pages_of(e) * SHMC_PAGE, tenant = entry_tenant(e);
        uint64_t retained = retention_left(e, now) ? bytes : 0;
        stats->retained_bytes += retained;
        for (uint32_t i = 0; i < stats->listed && filter & filter_bit(tenant); i++) {
            shmc_tenant_stats *listed = &stats->tenants[i];
            if (listed->tenant != tenant)
                continue;
            listed->chunks += !entry_is_transcript(e);
            listed->bytes += bytes;
            listed->retained_bytes += retained;
            break;
        }
    }
}

void shmc_read_tenancy(const shmc_pool *pool, uint64_t only, shmc_tenancy_stats *stats) {
    const tenancy_state *tenancy = &pool->header->tenancy;
    memset(stats, 0, sizeof *stats);
    stats->expired_chunks = LOAD(tenancy->expired);
    if (only)
        stats->tenants[stats->listed++].tenant = only;
    else if (ledger_exists(pool))
        choose_largest(pool, stats);
    if (ledger_exists(pool) || LOAD(tenancy->retained_pages))
        add_chunks(pool, stats);
    for (uint32_t i = 0; i < stats->listed; i++) {
        const tenant_account *a = ledger_find(pool, stats->tenants[i].tenant);
        stats->tenants[i].hits = a ? ledger_counted(&a->hits) : 0;
        stats->tenants[i].misses = a ? ledger_counted(&a->misses) : 0;
    }
}
