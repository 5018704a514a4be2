/* A prompt's keys, as a lookup and a store both walk them. Takes no lock. */
#ifndef SHMC_API_PREFIX_H
#define SHMC_API_PREFIX_H

#include "evict/policy.h"

typedef struct {
    shmc_client *client;
    const shmc_key *keys;
    size_t length;
    uint32_t epoch;
} prefix;

/* Both return SHMC_OK, or why the client or a key cannot be used. */
int key_open(full_key *key, shmc_client *client, const char *bytes, size_t length, int64_t epoch);
int prefix_open(prefix *p, shmc_client *client, const char *keys, size_t length, int64_t epoch);
full_key prefix_key(const prefix *p, size_t position);

/* Finds keys from `start` up to `end` or the first that is missing, and returns that position.
 * `numbers`, unless NULL, gets their entries. */
size_t prefix_find(const prefix *p, size_t start, size_t end, search wanted, uint32_t *numbers);

typedef struct {
    size_t present; /* leading keys that were found */
    size_t evicted; /* later keys whose chunks were evicted not long ago */
    request_info request;
} prefix_use;

typedef enum { FOR_LOOKUP, FOR_STORE } prefix_purpose;

/* Finds the leading keys, works out the request's kind and marks them with it. They are also
 * leased for `lease_ms`, unless that is 0. */
prefix_use prefix_mark(const prefix *p, prefix_purpose purpose, shmc_usage usage,
                       uint32_t lease_ms);

#endif
