/* Reservations: the way that every chunk enters the pool. */
#ifndef SHMC_API_RESERVATION_H
#define SHMC_API_RESERVATION_H

#include "evict/clock.h"
#include "evict/policy.h"

/* What the reservations that are made under one hold of the writer lock have in common. */
typedef struct {
    const request_info *request; /* NULL means that of each chunk's parent */
    uint64_t now;
    int64_t epoch;
    shmc_origin origin;
    uint32_t room;   /* that of the last chunk: see new_chunk */
    uint32_t chunks; /* how many have been asked for so far */
    victim_run victims;
} store_batch;

/* Will this reservation still be committed? A writer that is dead or late loses its key here.
 * `alive` names a client that is known to live, which saves asking the kernel. It is updated.
 * Takes no lock. */
bool reservation_is_valid(const shmc_pool *pool, found_entry found, uint64_t now, uint64_t *alive);

/* Needs the writer lock. `parent` may be NULL. SHMC_OK fills in `reservation`; the other results
 * are those of a put, and SHMC_DECLINED. */
int reservation_make(shmc_client *client, store_batch *batch, const full_key *key,
                     const full_key *parent, const shmc_value *value, shmc_hold *reservation);

/* Adds to the client's counter for `result`, if that is a refusal. Returns `result`. */
static inline int count_refusal(shmc_client *client, int result) {
    if (result >= SHMC_FULL && result <= SHMC_NO_PARENT && !client->warms)
        count_event(client, (counter_id)(COUNT_FULL + result - SHMC_FULL), 1);
    return result;
}

#endif
