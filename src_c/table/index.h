/* The index: a hash table from a key to its entry, which is read without a lock.
 *
 * It uses bucketed two-choice hashing. A key has two candidate buckets of eight slots, each bucket
 * is one cache line, and the table is at most half full. Unlike in cuckoo hashing a slot never
 * moves, and removal stores zero, so there are no tombstones and no false misses. A slot holds only
 * a 32-bit tag and an entry's number. The entry holds the whole key, which is compared under the
 * entry's seqlock. */
#ifndef SHMC_TABLE_INDEX_H
#define SHMC_TABLE_INDEX_H

#include <string.h>

#include "sync/journal.h"

typedef struct {
    uint64_t words[SHMC_KEY / 8]; /* padded with zeros */
    uint64_t hash;
    uint32_t epoch;
    uint16_t namespace_id;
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

static inline uint64_t key_hash(const shmc_pool *pool, const full_key *key) {
    uint64_t seed = pool->seed;
    uint64_t scope = (uint64_t)key->epoch << 32 | (uint64_t)key->namespace_id << 8 | key->length;
    uint64_t low = mix(key->words[0] ^ seed, key->words[1] ^ seed * UINT64_C(0xd1b54a32d192ed03));
    uint64_t high = mix(key->words[2] ^ ~seed, key->words[3] ^ seed * UINT64_C(0xaef17502108ef2d9));
    return mix(low ^ scope ^ UINT64_C(0x9e3779b97f4a7c15), high ^ (seed | 1));
}

/* This is inline so that a lookup's keys are built in registers. */
static inline full_key key_from_bytes(const shmc_client *client, uint32_t epoch, const void *bytes,
                                      size_t length) {
    uint8_t padded[SHMC_KEY];
    if (length < SHMC_KEY)
        bytes = memcpy(memset(padded, 0, SHMC_KEY), bytes, length);
    full_key key = {
        .epoch = epoch, .namespace_id = client->namespace_id, .length = (uint8_t)length};
    for (size_t i = 0; i < SHMC_KEY / 8; i++)
        memcpy(&key.words[i], (const uint8_t *)bytes + 8 * i, 8);
    key.hash = key_hash(client->pool, &key);
    return key;
}

/* A tail is the unfinished last chunk of a request, and its key begins with these eight bytes. An
 * engine finds one by trying every length, which only the pool is fast enough for. So tails never
 * go to a tier. */
#define TAIL_MARK "\xff\xfetail\x00\x01"

static inline bool key_is_tail(const full_key *key) {
    return key->length == SHMC_KEY && memcmp(key->words, TAIL_MARK, sizeof key->words[0]) == 0;
}

static inline bool entry_is_tail(const entry *e) {
    return key_is_tail(&(full_key){.words = {LOAD(e->key[0])}, .length = LOAD(e->key_length)});
}

/* A transcript (api/transcripts.c) passes for a tail. The last byte is its format's version. */
#define TRANSCRIPT_MARK TAIL_MARK "tokens\x00\x01"

static inline bool entry_is_transcript(const entry *e) {
    const uint64_t words[] = {LOAD(e->key[0]), LOAD(e->key[1])};
    return LOAD(e->key_length) == SHMC_KEY && memcmp(words, TRANSCRIPT_MARK, sizeof words) == 0;
}

/* How many transcripts may be kept in this many pages while their chunks are elsewhere. */
static inline uint32_t transcripts_allowed(const shmc_pool *pool, uint32_t pages) {
    return MIN(pages / 32, pool->entry_count / 2);
}

full_key key_of_entry(const shmc_pool *pool, const entry *e);

/* Starts to load the key's buckets into the CPU's cache. */
void index_prefetch(const shmc_pool *pool, const full_key *key);
/* Unless any state is wanted, a chunk that is past the pool's maximum age is hidden, not found. */
found_entry index_find(const shmc_pool *pool, const full_key *key, search wanted);
/* How many leading keys are found. `numbers`, unless NULL, gets their entries. */
size_t index_find_run(const shmc_client *client, uint32_t epoch, const shmc_key *keys, size_t count,
                      search wanted, uint32_t *numbers);

/* Returns a free slot for the key, as a value for entry.index_slot, or 0 if both buckets are full.
 */
uint32_t index_vacancy(const shmc_pool *pool, const full_key *key);
void index_insert(step *s, const full_key *key, uint32_t slot, uint32_t number);
void index_remove(step *s, entry *e);
/* Does the entry's slot lie in one of its key's buckets, and name it? */
bool index_holds(const shmc_pool *pool, uint32_t number);

#endif
