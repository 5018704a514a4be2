/* The ledger: what each tenant holds, and a ring of its leaves from which its quota evicts.
 *
 * A tenant has an account, and each of its chunks is a member of that account. There is one account
 * for every eight entries. When they run out, a newcomer takes that of a small tenant, which is far
 * from its quota. So any number of tenants fit.
 *
 * The format has no room for a ledger, so it takes the upper half of the ghosts' table once a pool
 * has seen a tenant. Clients before version 0.3 still write ghosts there, and evict members without
 * a word. So the ledger is advisory, and all of it is verified before use. An account that is found
 * broken is opened anew, as all are after such a client has stored, and the daemon's sweep enrols
 * their chunks again. Whose a chunk is never depends on the ledger: see table/origin.h. */
#ifndef SHMC_EVICT_LEDGER_H
#define SHMC_EVICT_LEDGER_H

#include "pool.h"

typedef struct {
    /* Lookups use these three without the lock. */
    _Atomic uint64_t name; /* the tenant, under a seal that tells it from a ghost */
    _Atomic uint64_t hits, misses;
    /* The rest counts only while this equals `name`. */
    _Atomic uint64_t opened_for;
    _Atomic uint32_t edition; /* rises when it is opened, which disowns its members */
    _Atomic uint32_t pages;
    _Atomic uint32_t retained_pages; /* see api/retention.c */
    quota_pace pace;
    leaf_ring ring;
} tenant_account;

static inline bool ledger_exists(const shmc_pool *pool) {
    return LOAD(pool->header->tenancy.has_ledger);
}

/* ---- These take no lock ---- */

uint32_t ledger_size(const shmc_pool *pool);
tenant_account *ledger_at(const shmc_pool *pool, uint32_t position);
/* The account's tenant, or 0 if it has none. */
uint64_t ledger_tenant(const tenant_account *a);
uint32_t ledger_pages(const shmc_pool *pool, const tenant_account *a);
/* The tenant's account, or NULL. */
tenant_account *ledger_find(const shmc_pool *pool, uint64_t tenant);
void ledger_count(const shmc_pool *pool, uint64_t tenant, uint64_t hits, uint64_t misses);
/* The value of `hits` or of `misses`. */
uint64_t ledger_counted(const _Atomic uint64_t *counter);
/* Call this ahead of a pass that reviews every entry. */
void ledger_begin_review(const shmc_pool *pool);
/* Would ledger_review change anything? */
bool ledger_is_behind(const shmc_pool *pool, uint32_t number);

/* ---- These need the writer lock ---- */

/* The tenant's account, which is made if need be. Its ring's hand is on a member, or on none. */
tenant_account *ledger_open(const shmc_pool *pool, uint64_t tenant);
/* Records a chunk that has just been reserved, for this tenant or for none. */
void ledger_add(const shmc_pool *pool, uint32_t number, uint64_t tenant);
/* Makes the ledger agree with this entry, which may have gone, or gained or lost a child. */
void ledger_review(const shmc_pool *pool, uint32_t number);
/* The ring of the account that this chunk is a member of, or NULL. */
leaf_ring *ledger_ring_of(const shmc_pool *pool, uint32_t number);
list_links *ledger_links(const shmc_pool *pool, uint32_t number);

#endif
