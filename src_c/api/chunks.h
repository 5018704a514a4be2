/* Reading and writing chunks. Like shmcache.h, this file is handed to cffi. */
#ifndef SHMC_API_CHUNKS_H
#define SHMC_API_CHUNKS_H

#include "shmcache.h"

/* ---- Reading: no lock (api/read.c) ---- */

/* 1, 0 or an error. */
int shmc_contains(shmc_client *client, const char *key, size_t length);
/* How many leading keys are present, or an error. `keys` is an array of shmc_key. */
int64_t shmc_lookup(shmc_client *client, const char *keys, size_t count, uint32_t lease_ms);
/* A timeout of 0 means the pool's. */
int shmc_pin(shmc_client *client, const char *key, size_t length, uint32_t timeout_ms,
             shmc_hold *pin);
int shmc_renew(shmc_client *client, shmc_hold *pin);
/* SHMC_OK proves that what was read was good; else SHMC_EXPIRED. A repeat does nothing. */
int shmc_release(shmc_client *client, shmc_hold *pin);
/* The last four arguments are the fields of shmc_value. */
int shmc_get(shmc_client *client, const char *key, size_t length, void *data, size_t nbytes,
             size_t span_count, const char *label);
/* How many leading chunks were copied, or an error. After SHMC_MISMATCH, `culprit` is the
 * position of the key. */
int64_t shmc_get_prefix(shmc_client *client, const char *keys, const shmc_value *outs, size_t count,
                        size_t *culprit);

/* ---- Writing (api/store.c) ---- */

/* A parent_length of 0 means no parent. Given an epoch that is no longer the namespace's,
 * the chunk never becomes visible. */
int shmc_reserve(shmc_client *client, const char *key, size_t length, const char *parent,
                 size_t parent_length, size_t nbytes, const char *label, int64_t epoch,
                 shmc_hold *reservation);
/* SHMC_OK publishes the chunk. After SHMC_EXPIRED the bytes are still held: abort. */
int shmc_commit(shmc_client *client, shmc_hold *reservation);
/* Frees the key but keeps the bytes, for an owner that may still be writing. */
void shmc_abandon(shmc_client *client, shmc_hold *reservation);
/* Gives the bytes back. Does nothing after a commit or an abort. */
void shmc_abort(shmc_client *client, shmc_hold *reservation);
int shmc_put(shmc_client *client, const char *key, size_t length, const char *parent,
             size_t parent_length, const void *data, size_t nbytes, size_t span_count,
             const char *label);
/* Stores values[i] under keys[start + i]. How many leading keys are now present or being
 * written, or an error. */
int64_t shmc_put_prefix(shmc_client *client, const char *keys, size_t key_count, size_t start,
                        const shmc_value *values, size_t value_count, int64_t epoch);
/* SHMC_OK or SHMC_MISS. */
int shmc_delete(shmc_client *client, const char *key, size_t length);

#endif
