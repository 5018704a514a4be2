/* The policy: what a chunk is worth. All its state is advisory.
 *
 * Time is counted in ticks, which pass as bytes are stored: a turnover is one pool's worth. Each
 * request has a kind, made of its turn in a conversation and of how much of it is new. A hit
 * stamps the chunk with the tick and the kind, and takes no lock. The lock's holder later notices
 * the mark, and learns how soon each kind comes back. An evicted chunk leaves a ghost, so that
 * returns which come too late are learned from too. */
#ifndef SHMC_EVICT_POLICY_H
#define SHMC_EVICT_POLICY_H

#include "table/index.h"

enum {
    TICKS_PER_LAP = 128,
    TICKS_PER_TURNOVER = 32 * TICKS_PER_LAP,
    SIZES = 4, /* a kind is turn * SIZES + size */
    TURNS = KINDS / SIZES,
};

typedef enum { MARK_NONE, MARK_READ, MARK_REQUEST, MARK_STRANDED } entry_mark;

typedef struct {
    uint8_t kind;
    uint8_t request_hash; /* a hash of the request, to know it again in its later calls */
    uint8_t usage;        /* a shmc_usage; a chunk remembers only whether it is SHMC_IN_USE */
} request_mark;

void policy_format(const shmc_pool *pool);

/* ---- Without the lock ---- */

uint8_t policy_request_hash(const full_key *last_key);
/* The kind of a request of `length` chunks, of which the first `known` were seen before. `last`
 * is the mark on the deepest of those. */
request_mark policy_classify(size_t length, size_t known, request_mark last, uint8_t request_hash);
request_mark policy_with_usage(request_mark request, shmc_usage usage);
request_mark policy_mark_of(const entry *e);
/* Was this key evicted not long ago? If so, gives the kind that it had. */
bool policy_recall(const shmc_pool *pool, const full_key *key, uint8_t *kind);
bool policy_recall_mark(const shmc_pool *pool, const full_key *key, request_mark *mark);
/* Gives it the request's kind and usage without counting a hit. */
void policy_relabel(const shmc_pool *pool, entry *e, request_mark request);
/* A hit by a request, and one by a read that is part of none. */
void policy_mark(const shmc_pool *pool, entry *e, request_mark request);
void policy_mark_read(const shmc_pool *pool, entry *e);
/* Makes it young again without counting a hit. */
void policy_refresh(const shmc_pool *pool, entry *e);
/* Ticks since the last hit. */
uint32_t policy_age(const shmc_pool *pool, const entry *e);
/* Is it garbage, or stranded and unused since? */
bool policy_is_useless(const shmc_pool *pool, const entry *e, uint64_t word);

/* ---- Under the lock ---- */

void policy_admit(const shmc_pool *pool, entry *e, const full_key *key, request_mark request);
/* A chunk that is not stored leaves a ghost and takes time, as if it were evicted at once. */
void policy_decline(const shmc_pool *pool, const full_key *key, request_mark request,
                    uint32_t pages);
void policy_dismiss(const shmc_pool *pool, entry *e, bool leave_ghost);
/* Learns from the chunk's mark, if it has one, and takes it off. */
void policy_observe(const shmc_pool *pool, entry *e);
void policy_strand(const shmc_pool *pool, entry *e);
/* Expected hits for the room and time that it takes. Always above zero. */
double policy_score(const shmc_pool *pool, entry *e, uint64_t now);
/* Should this request's chunk stay out of the pool, and the victim stay in? */
bool policy_declines(const shmc_pool *pool, request_mark request, entry *victim, uint64_t now);

#endif
