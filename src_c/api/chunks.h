/* Reading and writing chunks. Like shmcache.h, this file is handed to cffi. */
#ifndef SHMC_API_CHUNKS_H
#define SHMC_API_CHUNKS_H

#include "shmcache.h"

/* What a client says about a prefix that it looks up or stores. */
typedef enum {
    SHMC_PLAIN,  /* nothing; a plain store is never declined */
    SHMC_IN_USE, /* a running request holds its own copy, and will store it when it ends */
    SHMC_ENDED,
    SHMC_ENDED_IN_TOOL_CALL
} shmc_usage;

/* ---- Reading, which takes no lock (api/read.c) ---- */

/* Returns 1, 0 or an error. */
int shmc_contains(shmc_client *client, const char *key, size_t length);
/* How many leading keys are present, or an error. `keys` is an array of shmc_key. */
int64_t shmc_lookup(shmc_client *client, const char *keys, size_t count, uint32_t lease_ms);
/* As shmc_lookup, and marks the prefix as SHMC_IN_USE. */
int64_t shmc_begin_prefix(shmc_client *client, const char *keys, size_t count, uint32_t lease_ms);
/* The two halves of shmc_lookup. The first marks and leases, and the second counts. */
int64_t shmc_mark_prefix(shmc_client *client, const char *keys, size_t count, uint32_t lease_ms,
                         shmc_usage usage);
int shmc_count_lookup(shmc_client *client, uint64_t hits, uint64_t misses, uint64_t evicted);
/* Ends the leases on these chunks that have at most `within_ms` left. SHMC_OK or an error. */
int shmc_end_lease(shmc_client *client, const char *keys, size_t count, uint32_t within_ms);
/* How many leading keys are present, or an error. Nothing is marked or counted. */
int64_t shmc_find_prefix(shmc_client *client, const char *keys, size_t count);
/* One more than the position of the last key that is present, or 0, or an error. */
int64_t shmc_find_last(shmc_client *client, const char *keys, size_t count);
/* A timeout of 0 means the pool's. */
int shmc_pin(shmc_client *client, const char *key, size_t length, uint32_t timeout_ms,
             shmc_hold *pin);
int shmc_renew(shmc_client *client, shmc_hold *pin);
/* SHMC_OK proves that what was read was good. SHMC_EXPIRED means that the chunk was recycled. A
 * second call does nothing. */
int shmc_release(shmc_client *client, shmc_hold *pin);
/* The last four arguments are the fields of shmc_value. */
int shmc_get(shmc_client *client, const char *key, size_t length, void *data, size_t nbytes,
             size_t span_count, const char *label);
/* How many leading chunks were copied, or an error. After SHMC_MISMATCH, `mismatch_at` is the
 * position of the key. */
int64_t shmc_get_prefix(shmc_client *client, const char *keys, const shmc_value *outs, size_t count,
                        size_t *mismatch_at);

/* ---- Writing (api/store.c) ---- */

/* A parent_length of 0 means no parent. Given an epoch that is no longer the namespace's,
 * the chunk never becomes visible. */
int shmc_reserve(shmc_client *client, const char *key, size_t length, const char *parent,
                 size_t parent_length, size_t nbytes, const char *label, int64_t epoch,
                 shmc_hold *reservation);
/* As shmc_reserve, for a chunk that has a tenant or an age. `origin` may be NULL. */
int shmc_reserve_for(shmc_client *client, const char *key, size_t length, const char *parent,
                     size_t parent_length, size_t nbytes, const char *label, int64_t epoch,
                     const shmc_origin *origin, shmc_hold *reservation);
/* SHMC_OK means that the chunk is published. After SHMC_EXPIRED the bytes are still reserved, and
 * the caller must abort. For a tenant's chunk this takes the writer lock. */
int shmc_commit(shmc_client *client, shmc_hold *reservation);
/* Frees the key but keeps the bytes, for an owner that may still be writing. */
void shmc_abandon(shmc_client *client, shmc_hold *reservation);
/* Gives the bytes back. Does nothing after a commit or an abort. */
void shmc_abort(shmc_client *client, shmc_hold *reservation);
int shmc_put(shmc_client *client, const char *key, size_t length, const char *parent,
             size_t parent_length, const void *data, size_t nbytes, size_t span_count,
             const char *label);
/* As shmc_put, but SHMC_BUSY if the namespace or the tenant has been cleared since `epoch`. */
int shmc_put_in_epoch(shmc_client *client, const char *key, size_t length, const char *parent,
                      size_t parent_length, const void *data, size_t nbytes, size_t span_count,
                      const char *label, int64_t epoch, const shmc_origin *origin);
/* Returns SHMC_OK, SHMC_MISS or an error. */
int shmc_delete(shmc_client *client, const char *key, size_t length);
/* Evicts a chunk now. Unlike a delete, this erases nothing and may miss one that is being moved. */
int shmc_discard(shmc_client *client, const char *key, size_t length);

/* ---- Storing a prefix (api/prefix_store.c) ----
 *
 * Every prefix is stored in the same steps, wherever its bytes come from: begin; then, for each
 * batch, reserve, write the bytes and commit; and finally count. */

enum { SHMC_STORE_BATCH = 64 }; /* the most chunks that one hold of the writer lock reserves */

typedef struct {
    const char *keys; /* an array of shmc_key, which must outlive the store */
    size_t key_count;
    size_t start;   /* the first position that the caller has bytes for */
    size_t present; /* leading keys that were present or being written when the store began */
    int64_t epoch;
    shmc_origin origin; /* zeros at first; the caller may set it ahead of each batch */
    shmc_usage usage;
    uint8_t kind, request_hash; /* how the eviction policy classified the prompt */
} shmc_prefix_store;

/* Marks the prompt as used, classifies it and fixes the epoch. SHMC_OK or an error. */
int shmc_store_begin(shmc_client *client, const char *keys, size_t key_count, size_t start,
                     int64_t epoch, shmc_usage usage, shmc_prefix_store *store);
/* Reserves room for values[i] under keys[first + i]. Only the values' sizes and labels are read.
 * `*taken` is the number of leading values that were dealt with; a chunk that exists gets a hold
 * of zeros. The result is the refusal that ended the batch, or an error, or SHMC_OK if
 * the batch ended at `count` or at its size limit. */
int shmc_store_reserve(shmc_client *client, const shmc_prefix_store *store, size_t first,
                       const shmc_value *values, size_t count, shmc_hold *holds, size_t *taken);
/* Commits the holds in order, up to the first that fails. Returns how many leading ones are done,
 * which includes those with no reservation. */
size_t shmc_commit_batch(shmc_client *client, shmc_hold *holds, size_t count);
/* Aborts every hold that is still open. */
void shmc_abort_batch(shmc_client *client, shmc_hold *holds, size_t count);
/* How many leading keys are now present or being written, or an error. */
int64_t shmc_store_count(shmc_client *client, const shmc_prefix_store *store);

/* Reserves, copies and commits values[i] under keys[start + i], and returns the final count. */
int64_t shmc_store_values(shmc_client *client, const shmc_prefix_store *store,
                          const shmc_value *values, size_t count);
/* Can the client store this many bytes without an eviction? 1, 0 or an error. */
int shmc_has_room(shmc_client *client, uint64_t nbytes);
int shmc_tenant_has_room(shmc_client *client, uint64_t tenant, uint64_t nbytes);

/* A plain store of values in host memory: shmc_store_begin and then shmc_store_values. */
int64_t shmc_put_prefix(shmc_client *client, const char *keys, size_t key_count, size_t start,
                        const shmc_value *values, size_t value_count, int64_t epoch);

#endif
