/* The set of clears that wait for the daemon, and the table of clear stamps that they become.
 *
 * A pending clear is a scope, with the top bit set once the daemon has read it. Only one that was
 * read may be dropped, and a new clear of the same scope takes that bit away again. So the daemon
 * reads every clear, however the two sides interleave or die. A clear is recorded whether or not a
 * tier is on, because the next daemon may bring a disk that holds what was cleared. */
#include "api/tenants.h"
#include "pool.h"

#define READ (UINT64_C(1) << 63)

enum { PENDING_SLOTS = 1 + SHMC_TIER_PENDING_CLEARS };

uint64_t shmc_tier_scope(const char *name) {
    uint64_t hash = UINT64_C(0xcbf29ce484222325); /* FNV-1a */
    for (; *name; name++)
        hash = (hash ^ (uint8_t)*name) * UINT64_C(0x100000001b3);
    /* Two names with one scope are cleared together, which costs hits and nothing else. */
    return MAX(hash & ~READ, SHMC_TIER_EVERYTHING + 1);
}

/* One name in 2^17 has a scope in this range too. A clear of it also purges a tenant that nobody
 * is likely to have. */
#define TENANT_SCOPES (~READ >> SHMC_TENANT_BITS << SHMC_TENANT_BITS)

uint64_t shmc_tier_tenant_scope(uint64_t tenant) { return TENANT_SCOPES | tenant; }

static uint64_t scope_of(const namespace_slot *space) {
    char name[SHMC_NAMESPACE_NAME];
    text_load(name, space->name, sizeof name);
    return shmc_tier_scope(name);
}

int shmc_tier_scope_name(const shmc_pool *pool, uint64_t scope, char name[SHMC_NAMESPACE_NAME]) {
    for (uint32_t i = 0; i < pool->namespace_count; i++) {
        text_load(name, pool->namespaces[i].name, SHMC_NAMESPACE_NAME);
        if (*name && shmc_tier_scope(name) == scope)
            return true;
    }
    return false;
}

static bool add_pending(_Atomic uint64_t *slot, uint64_t scope) {
    uint64_t seen = atomic_load(slot);
    while (!seen || (seen & ~READ) == scope)
        if (atomic_compare_exchange_weak(slot, &seen, scope))
            return true;
    return false;
}

/* Turns a pending clear of one tenant into a clear of every tenant, which covers it. */
static bool widen_to_every_tenant(_Atomic uint64_t *slot) {
    uint64_t seen = atomic_load(slot);
    while ((seen & ~READ) > TENANT_SCOPES)
        if (atomic_compare_exchange_weak(slot, &seen, shmc_tier_tenant_scope(SHMC_EVERY_TENANT)))
            return true;
    return false;
}

void shmc_tier_note_clear(shmc_pool *pool, uint64_t scope) {
    tier_area *area = pool->tier;
    bool placed = false;
    for (size_t i = 1; i < PENDING_SLOTS && !placed && scope != SHMC_TIER_EVERYTHING; i++)
        placed = add_pending(&area->pending_clears[i], scope);
    /* When the set is full, clearing too much is safe and clearing too little is not. */
    for (size_t i = 1; i < PENDING_SLOTS && !placed && scope > TENANT_SCOPES; i++)
        placed = widen_to_every_tenant(&area->pending_clears[i]);
    if (!placed)
        atomic_store(&area->pending_clears[0], SHMC_TIER_EVERYTHING);
    atomic_fetch_add(&area->clears_asked, 1);
    if (shmc_tier_enabled(pool))
        shmc_tier_ring_doorbell(pool, SHMC_TIER_CLEARED);
}

int shmc_tier_has_pending_clears(const shmc_pool *pool) {
    for (size_t i = 0; i < PENDING_SLOTS; i++)
        if (atomic_load(&pool->tier->pending_clears[i]))
            return true;
    return false;
}

size_t shmc_tier_read_pending_clears(shmc_pool *pool, uint64_t *scopes) {
    size_t count = 0;
    for (size_t i = 0; i < PENDING_SLOTS; i++)
        if (atomic_load(&pool->tier->pending_clears[i]))
            scopes[count++] = atomic_fetch_or(&pool->tier->pending_clears[i], READ) & ~READ;
    return count;
}

void shmc_tier_drop_read_clears(shmc_pool *pool) {
    for (size_t i = 0; i < PENDING_SLOTS; i++) {
        uint64_t seen = atomic_load(&pool->tier->pending_clears[i]);
        if (seen & READ)
            atomic_compare_exchange_strong(&pool->tier->pending_clears[i], &seen, 0);
    }
}

uint64_t shmc_tier_clears_asked(const shmc_pool *pool) {
    return atomic_load(&pool->tier->clears_asked);
}

uint64_t shmc_tier_clears_settled(const shmc_pool *pool, int *everywhere) {
    uint64_t settled = atomic_load(&pool->tier->clears_settled);
    *everywhere = settled & 1;
    return settled >> 1;
}

void shmc_tier_settle_clears(shmc_pool *pool, uint64_t count, int everywhere) {
    uint64_t settled = count << 1 | (everywhere != 0);
    if (atomic_exchange(&pool->tier->clears_settled, settled) != settled)
        shmc_tier_ring_doorbell(pool, SHMC_TIER_ANSWERED);
}

unsigned shmc_tier_unreached(const shmc_pool *pool) {
    return atomic_load(&pool->header->progress.unreached_tiers);
}

void shmc_tier_set_unreached(shmc_pool *pool, unsigned tiers) {
    atomic_store(&pool->header->progress.unreached_tiers, tiers);
}

unsigned shmc_tier_past(const shmc_pool *pool) {
    unsigned had_disk = LOAD(pool->tier->folder[0]) != 0; /* The disk's bit is the lowest. */
    return atomic_load(&pool->header->progress.past_tiers) | shmc_tier_enabled(pool) | had_disk;
}

void shmc_tier_note_past(shmc_pool *pool) {
    atomic_fetch_or(&pool->header->progress.past_tiers, shmc_tier_enabled(pool));
}

uint64_t shmc_tier_erase_backlog(const shmc_pool *pool, unsigned tier) {
    uint64_t count = 0;
    for (size_t i = 0; i < PENDING_SLOTS; i++)
        count += atomic_load(&pool->tier->pending_clears[i]) != 0;
    return count + atomic_load(&pool->header->progress.erase_backlog[tier % SHMC_TIERS]);
}

void shmc_tier_set_erase_backlog(shmc_pool *pool, unsigned tier, uint64_t count) {
    atomic_store(&pool->header->progress.erase_backlog[tier % SHMC_TIERS], count);
}

void shmc_tier_empty(shmc_pool *pool, uint64_t scope) {
    for (uint32_t i = 0; i < pool->namespace_count; i++) {
        namespace_slot *space = &pool->namespaces[i];
        if (atomic_load(&space->state) != NAMESPACE_FREE &&
            (scope == SHMC_TIER_EVERYTHING || scope_of(space) == scope))
            atomic_fetch_add(&space->epoch, 1);
    }
}

void shmc_tier_load_stamp(const shmc_pool *pool, size_t position, uint64_t row[3]) {
    for (size_t i = 0; i < 3; i++)
        row[i] = atomic_load(&pool->tier->stamps[position % SHMC_TIER_STAMPS][i]);
}

/* The scope goes last, so that a new row appears whole; and it goes first when a row is freed. */
void shmc_tier_store_stamp(shmc_pool *pool, size_t position, const uint64_t row[3]) {
    _Atomic uint64_t *shared = pool->tier->stamps[position % SHMC_TIER_STAMPS];
    if (row[0]) {
        atomic_store(&shared[1], row[1]);
        atomic_store(&shared[2], row[2]);
    }
    atomic_store(&shared[0], row[0]);
}
