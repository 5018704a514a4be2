/* The index: from a key to its entry, read without a lock.
 *
 * A key has two candidate buckets of eight slots, and the table is at most half full. Slots never
 * move and removal stores zero, so there are no tombstones and no false misses. A slot is only a
 * hint: the entry holds the whole key, and its generation vouches for it. */
#ifndef SHMC_INDEX_H
#define SHMC_INDEX_H

#include "journal.h"

typedef struct {
    uint64_t words[SHMC_KEY / 8]; /* padded with zeros */
    uint64_t hash;
    uint32_t epoch;
    uint16_t space;
    uint8_t length;
} full_key;

typedef struct {
    uint32_t number; /* NONE if nothing was found */
    uint64_t word;
} found_entry;

/* The sets of states that a search can ask for. */
typedef enum { FIND_LIVE, FIND_LIVE_OR_WRITING, FIND_ANY } search;

static inline bool key_length_is_valid(size_t length) {
    return (length >= 1 && length <= SHMC_KEY) || length == SHMC_DIGEST;
}

full_key key_from_bytes(const shmc_client *client, uint32_t epoch, const void *bytes,
                        size_t length);
full_key key_of_entry(const shmc_pool *pool, const entry *e);

found_entry index_find(const shmc_pool *pool, const full_key *key, search wanted);
/* Start to load what index_find will need: first the bucket and, some time later, the entry. */
void index_prefetch_bucket(const shmc_pool *pool, const full_key *key);
void index_prefetch_entry(const shmc_pool *pool, const full_key *key);

/* A value for entry.index_slot, or 0 if both buckets are full. */
uint32_t index_vacancy(const shmc_pool *pool, const full_key *key);
void index_insert(step *s, const full_key *key, uint32_t slot, uint32_t number);
void index_remove(step *s, entry *e);
/* Does the entry's slot lie in one of its key's buckets, and name it? */
bool index_holds(const shmc_pool *pool, uint32_t number);

#endif
