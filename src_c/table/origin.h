/* What a chunk carries beside its key and its bytes: its tenant, its age and its retention.
 *
 * An entry has no spare field. But `owner` names a client only while the chunk is reserved, so a
 * committed chunk may hold a tag there:
 *
 *   bits   63   62..17   16..0
 *          1    tenant   the second at which its retention ends, modulo 2^17, or 0
 *
 * A client's id never has the top bit. So a client before version 0.3 that reuses the entry also
 * removes the tag. A tag is first written under the writer lock, since whoever evicts would take a
 * reservation with a tag for that of a dead client. */
#ifndef SHMC_TABLE_ORIGIN_H
#define SHMC_TABLE_ORIGIN_H

#include "api/tenants.h"
#include "pool.h"

#define TAGGED (UINT64_C(1) << 63)
#define TENANT_MASK ((UINT64_C(1) << SHMC_TENANT_BITS) - 1)

enum { RETENTION_BITS = 63 - SHMC_TENANT_BITS, RETENTION_MASK = (1 << RETENTION_BITS) - 1 };

static inline uint64_t tag_for(uint64_t tenant) { return TAGGED | tenant << RETENTION_BITS; }

static inline bool entry_is_tagged(const entry *e) { return LOAD(e->owner) & TAGGED; }

static inline uint64_t entry_tenant(const entry *e) {
    uint64_t owner = atomic_load(&e->owner);
    return owner & TAGGED ? owner >> RETENTION_BITS & TENANT_MASK : 0;
}

/* ---- Retention ---- */

static inline uint32_t retention_in(uint64_t owner, uint64_t now) {
    if (!(owner & TAGGED) || !(owner & RETENTION_MASK))
        return 0;
    uint32_t left = (uint32_t)(owner - now / SECOND) & RETENTION_MASK;
    return left <= SHMC_MAX_RETENTION + 2 ? left : 0;
}

/* For how many more seconds the chunk is retained, rounded up. */
static inline uint32_t retention_left(const entry *e, uint64_t now) {
    return retention_in(LOAD(e->owner), now);
}

/* Retains a committed chunk for `seconds`, or for none. Needs the writer lock. */
static inline void retention_set(entry *e, uint32_t seconds, uint64_t now) {
    uint64_t end = (now / SECOND + seconds + 1) & RETENTION_MASK;
    STORE(e->owner, tag_for(entry_tenant(e)) | (seconds ? MAX(end, 1) : 0));
}

/* Removes a retention that has ended, before its time comes round again. Takes no lock. */
static inline void retention_tidy(const shmc_pool *pool, entry *e, uint64_t now) {
    uint64_t owner = LOAD(e->owner);
    /* The caller's time may be so old that a new retention looks too long to be one. */
    if (owner & TAGGED && owner & RETENTION_MASK && !retention_in(owner, now) &&
        !retention_in(owner, pool_now(pool)))
        atomic_compare_exchange_strong(&e->owner, &owner, owner & ~(uint64_t)RETENTION_MASK);
}

/* ---- Age ---- */

/* An age of so many seconds or more stands for one that is not known. */
enum { UNKNOWN_AGE = 1 << 30 };

/* The chunk's age in whole seconds of the pool's clock. */
static inline int32_t entry_age(const entry *e, uint64_t now) {
    return (int32_t)((uint32_t)(now / SECOND) - LOAD(e->born));
}

/* The value of `born` for a chunk that is stored now. */
uint32_t origin_birth(const shmc_pool *pool, uint64_t computed_ms, uint64_t now);
/* The `computed_ms` of a chunk that has this age now. */
uint64_t origin_time(const shmc_pool *pool, int32_t age, uint64_t now);
shmc_origin origin_of(const shmc_pool *pool, const entry *e);

/* Is the chunk older than the pool allows? If so, and if it is still LIVE with `word`, this hides
 * it and has its bytes erased. Takes no lock. Call it only if the pool has a maximum age. */
bool origin_expire(const shmc_pool *pool, entry *e, uint64_t word, uint64_t now);

static inline bool pool_limits_age(const shmc_pool *pool) {
    return LOAD(pool->header->tenancy.max_age) != 0;
}

#endif
