/* The eviction policy, which says what a chunk is worth. All its state is advisory.
 *
 * Each request has a kind, which is made of its turn in a conversation and of how much of it is
 * new. A hit takes no lock. It writes the tick (ticks.h) and the request's kind into the entry, and
 * sets the entry's mark, as it would set the reference bit of any clock. The holder of the writer
 * lock later observes the mark, and learns how soon each kind comes back (hit_density.h).
 *
 * An engine may also say that a prefix is in use, which means that it holds a copy of its own and
 * will store it again when the request ends. Such chunks are cheap to evict. This is recorded by
 * adding KINDS to the entry's kind. */
#ifndef SHMC_EVICT_POLICY_H
#define SHMC_EVICT_POLICY_H

#include "evict/ticks.h"
#include "table/index.h"

/* A chunk is stranded when its parent has gone, so that no prefix can reach it. One that warming
 * has loaded is marked so until its first use, and is worth less than any that has been used. */
typedef enum { MARK_NONE, MARK_READ, MARK_REQUEST, MARK_STRANDED, MARK_WARMED } entry_mark;

typedef struct {
    uint8_t kind;
    uint8_t request_hash; /* identifies the request in its later calls */
    uint8_t usage;        /* a shmc_usage; a chunk remembers only whether it is SHMC_IN_USE */
} request_info;

/* A retained chunk scores this much more, which is far above any other score. */
#define RETAINED_SCORE 1e6

void policy_format(const shmc_pool *pool);

/* ---- These take no lock ---- */

uint8_t policy_request_hash(const full_key *last_key);
/* Classifies a request of `length` chunks, of which the first `known` were seen before. `last` is
 * the request that last used the deepest of those. */
request_info policy_classify(size_t length, size_t known, request_info last, uint8_t request_hash);
/* Sets the request's usage. The way in which a request ended also changes its kind. */
request_info policy_with_usage(request_info request, shmc_usage usage);
/* The request that last used the chunk. */
request_info policy_request_of(const entry *e);

/* Records a hit by a request. */
void policy_mark(const shmc_pool *pool, entry *e, request_info request);
/* Records a hit by a read, which tells nothing about its request. */
void policy_mark_read(const shmc_pool *pool, entry *e);
/* Resets the chunk's age without counting a hit. */
void policy_refresh(const shmc_pool *pool, entry *e);
/* As policy_refresh, and records the new kind and usage of a request whose hit is counted. */
void policy_continue(const shmc_pool *pool, entry *e, request_info request);

/* The ticks since the chunk's last use. */
uint32_t policy_age(const shmc_pool *pool, const entry *e);
/* Has the chunk been hit since it was stored, or does it belong to a later turn? */
bool policy_was_reused(const entry *e);
/* Is it garbage, or stranded and not used since? */
bool policy_is_useless(const shmc_pool *pool, const entry *e, uint64_t word);

/* ---- These need the writer lock ---- */

/* Time passes by the chunk's share of `room`, in pages. With 0, that is the whole pool. */
void policy_admit(const shmc_pool *pool, entry *e, const full_key *key, request_info request,
                  uint32_t room);
/* Admits a chunk that nobody has asked for, to a pool that has yet to fill. No time passes. */
void policy_admit_as_oldest(const shmc_pool *pool, entry *e, const full_key *key);
/* For a value just admitted that nobody will hit. It teaches nothing, and counts as the oldest. */
void policy_ignore(const shmc_pool *pool, entry *e);
/* A chunk that is not stored leaves a ghost and takes time, as if it were evicted at once. */
void policy_decline(const shmc_pool *pool, const full_key *key, request_info request,
                    uint32_t pages, uint32_t room);
/* The chunk has been removed. One that was evicted, and not deleted or cleared, leaves a ghost. */
void policy_forget(const shmc_pool *pool, entry *e, bool was_evicted);
/* Learns from what has happened to the chunk since it was last observed, and clears its mark. */
void policy_observe(const shmc_pool *pool, entry *e);
void policy_strand(const shmc_pool *pool, entry *e);
/* The hits that the chunk should earn for the room and time that it takes. Always above zero.
 * `stretch` is 1, or that of a quota whose chunks are being compared (pace.h). */
double policy_score(const shmc_pool *pool, entry *e, double stretch, uint64_t now);
/* Should this request's chunk stay out of the pool, and the victim stay in? */
bool policy_declines(const shmc_pool *pool, request_info request, entry *victim, double stretch,
                     uint64_t now);

#endif
