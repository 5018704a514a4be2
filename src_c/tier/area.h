/* The part of the pool's file through which clients and the daemon's lower tiers talk.
 *
 *   the ring             clients to daemon   chunks that were committed, to be written behind
 *   the requests         clients to daemon   prefetches and deletions
 *   the pending clears   clients to daemon   clears that no tier has heard of yet
 *   the clear stamps     daemon to daemon    the clears that this pool's contents reflect
 *   the owed removals    daemon to daemon    deletes that wait for a server that is down
 *
 * Nothing here takes the writer lock. Each step is one atomic operation, and whoever dies between
 * two of them costs at most one chunk that is not written, or one request that is not served. */
#ifndef SHMC_TIER_AREA_H
#define SHMC_TIER_AREA_H

#include <assert.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdint.h>

#include "tier/tier.h"

enum { TIER_AREA_BYTES = 384 * 1024, TIER_RING = 16384, TIER_REQUESTS = 48, TIER_REPLIES = 256 };

/* A request's word is a state in its low two bits, and above them who or what it is about.
 *
 *            claim                publish             take
 *   FREE ----------> FILLING ----------------> ASKED <------> SERVING
 *     ^              (client id)              (ticket)  new   (ticket)
 *     |                  | its client is dead    |     daemon    |
 *     +------------------+-----------------------+---------------+
 *                                        answered, or withdrawn
 *
 * Tickets are never reused, so an unchanged word proves that a copy of the body is whole. The
 * client learns what arrived by looking in the pool, so the daemon's reply is only a hint. */
typedef enum { REQUEST_FREE, REQUEST_FILLING, REQUEST_ASKED, REQUEST_SERVING } request_state;

typedef struct {
    alignas(64) _Atomic uint64_t word;
    _Atomic uint64_t body[sizeof(shmc_tier_request) / 8];
} request_slot;

typedef struct {
    alignas(64) _Atomic uint64_t cursor; /* its position in the ring */
    _Atomic uint64_t counts[SHMC_TIER_COUNTS];
} tier_state;

/* Every field is zero in a new pool. */
typedef struct {
    _Atomic uint32_t enabled; /* a bit for each tier; it stays set while no daemon runs */
    _Atomic uint64_t server;  /* the client that runs the tiers */
    _Atomic char folder[SHMC_TIER_PATH];

    alignas(64) _Atomic uint32_t doorbells[SHMC_TIER_DOORBELLS]; /* futex words */
    _Atomic uint64_t tickets;
    _Atomic uint64_t clears_asked;
    _Atomic uint64_t clears_settled; /* twice the number, plus one if they reached every tier */
    tier_state tiers[SHMC_TIERS];

    alignas(64) _Atomic uint64_t ring_head;
    alignas(64) _Atomic uint64_t ring[TIER_RING];
    request_slot requests[TIER_REQUESTS];
    _Atomic uint64_t pending_clears[1 + SHMC_TIER_PENDING_CLEARS]; /* the first is kept for
                                                                      SHMC_TIER_EVERYTHING */
    _Atomic uint64_t stamps[SHMC_TIER_STAMPS][3]; /* scope or 0, value, published */

    /* Each word of these two arrays names the request that it belongs to, so one that is left over
     * from an earlier request is ignored. */
    _Atomic uint64_t options[TIER_REQUESTS]; /* by slot: the ticket, and then 8 bits of options */
    _Atomic uint64_t replies[TIER_REPLIES];  /* a ring, because a slot is reused at once */
    _Atomic uint64_t backfill[SHMC_TIERS];   /* see tier/backfill.c */
    _Atomic uint64_t destinations[SHMC_TIERS];
    _Atomic uint32_t writer_sleeps; /* if set, the next commit wakes the writers */
    uint8_t owed_removals[SHMC_TIER_OWED_BYTES];
} tier_area;

static_assert(sizeof(shmc_tier_request) % 8 == 0, "a request is copied in words");
static_assert(offsetof(tier_area, options) == 386376, "the format changed");
static_assert(sizeof(tier_area) <= TIER_AREA_BYTES, "the format changed");

#endif
