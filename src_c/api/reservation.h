/* Reservations: the way that every chunk enters the pool. */
#ifndef SHMC_API_RESERVATION_H
#define SHMC_API_RESERVATION_H

#include "evict/policy.h"

/* Will this reservation still be committed? A writer that is dead or late loses its key here.
 * `alive` names a client that is known to live, which saves asking the kernel. It is updated.
 * Takes no lock. */
bool reservation_is_valid(const shmc_pool *pool, found_entry found, uint64_t now, uint64_t *alive);

/* Needs the writer lock. `parent` may be NULL. Without a `request`, the chunk is taken for part
 * of its parent's. SHMC_OK fills in `reservation`; the other results are those of a put. */
int reservation_make(shmc_client *client, const full_key *key, const full_key *parent,
                     const shmc_value *value, const request_mark *request, shmc_hold *reservation);

/* Adds to the client's counter for `result`, if that is a refusal. Returns `result`. */
static inline int count_refusal(shmc_client *client, int result) {
    if (result >= SHMC_FULL && result <= SHMC_NO_PARENT)
        count_event(client, (counter_id)(COUNT_FULL + result - SHMC_FULL), 1);
    return result;
}

#endif
