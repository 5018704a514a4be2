/* The index: from a key to its entry. */
#include "table/index.h"

#include "table/entry.h"
#include "table/origin.h"

/* Below this load a key stays in its first bucket, so that most hits read only one. */
enum { FIRST_CHOICE_LOAD = 5 };
/* Keys are looked up in groups, so that the first key's cache line has arrived by the time that the
 * last one's is prefetched. */
enum { GROUP = 32 };

full_key key_of_entry(const shmc_pool *pool, const entry *e) {
    full_key key = {.epoch = LOAD(e->epoch),
                    .namespace_id = LOAD(e->namespace_id),
                    .length = LOAD(e->key_length)};
    for (size_t i = 0; i < SHMC_KEY / 8; i++)
        key.words[i] = LOAD(e->key[i]);
    key.hash = key_hash(pool, &key);
    return key;
}

static uint32_t tag_of(const full_key *key) { return (uint32_t)key->hash; }

static uint32_t bucket_of(const shmc_pool *pool, const full_key *key, int choice) {
    return scale(choice ? tag_of(key) : (uint32_t)(key->hash >> 32), pool->bucket_count);
}

static inline bool has_key(const entry *e, const full_key *key) {
    uint64_t difference = 0;
#pragma GCC unroll 4 /* which GCC does not do by itself to a loop of atomic loads */
    for (size_t i = 0; i < SHMC_KEY / 8; i++)
        difference |= LOAD(e->key[i]) ^ key->words[i];
    return !difference && LOAD(e->epoch) == key->epoch &&
           LOAD(e->namespace_id) == key->namespace_id && LOAD(e->key_length) == key->length;
}

static bool is_wanted(uint64_t word, search wanted) {
    return state_of(word) == LIVE || (wanted != FIND_LIVE && state_of(word) == WRITING) ||
           (wanted == FIND_ANY && holds_chunk(word));
}

/* Rule 1: an unchanged generation proves that the key that was read belongs with `word`. */
static inline bool is_match(const entry *e, uint64_t word, const full_key *key, search wanted) {
    return is_wanted(word, wanted) && has_key(e, key) && entry_is_unchanged(e, word);
}

found_entry index_find(const shmc_pool *pool, const full_key *key, search wanted) {
    for (int choice = 0; choice < 2; choice++) {
        const index_bucket *bucket = &pool->index[bucket_of(pool, key, choice)];
        for (size_t i = 0; i < BUCKET_SLOTS; i++) {
            uint64_t slot = LOAD(bucket->slots[i]);
            if (slot >> 32 != tag_of(key))
                continue;
            entry *e = entry_at(pool, (uint32_t)slot);
            uint64_t word = entry_word(e);
            if (!is_match(e, word, key, wanted))
                continue;
            if (pool_limits_age(pool) && wanted != FIND_ANY && state_of(word) == LIVE &&
                origin_expire(pool, e, word, pool_now(pool)))
                continue;
            return (found_entry){(uint32_t)slot, word};
        }
    }
    return (found_entry){NONE, 0};
}

/* Returns the entry that most likely holds the key, or NONE, and prefetches what is needed next. */
static inline uint32_t guess(const shmc_pool *pool, const full_key *key) {
    const index_bucket *bucket = &pool->index[bucket_of(pool, key, 0)];
    /* After the XOR, only a slot with the key's tag is below 2^32. Taking the minimum finds it with
     * no branch to mispredict. */
    uint64_t least = UINT64_MAX, tag = (uint64_t)tag_of(key) << 32;
#pragma GCC unroll 8
    for (size_t i = 0; i < BUCKET_SLOTS; i++) {
        uint64_t slot = LOAD(bucket->slots[i]) ^ tag;
        least = MIN(least, slot);
    }
    if (least >> 32) {
        __builtin_prefetch(&pool->index[bucket_of(pool, key, 1)]);
        return NONE;
    }
    __builtin_prefetch(entry_at(pool, (uint32_t)least));
    return (uint32_t)least;
}

size_t index_find_run(const shmc_client *client, uint32_t epoch, const shmc_key *keys, size_t count,
                      search wanted, uint32_t *numbers) {
    const shmc_pool *pool = client->pool;
    uint32_t max_age = LOAD(pool->header->tenancy.max_age);
    uint64_t now = max_age ? pool_now(pool) : 0;
    for (size_t start = 0; start < count; start += GROUP) {
        /* A key costs two dependent cache misses. Prefetching overlaps those of a whole group. */
        size_t size = MIN(count - start, GROUP);
        full_key group[GROUP];
        uint32_t guesses[GROUP];
        for (size_t i = 0; i < size; i++) {
            group[i] = key_from_bytes(client, epoch, keys[start + i].bytes, keys[start + i].length);
            __builtin_prefetch(&pool->index[bucket_of(pool, &group[i], 0)]);
        }
        for (size_t i = 0; i < size; i++)
            guesses[i] = guess(pool, &group[i]);
        for (size_t i = 0; i < size && max_age; i++)
            __builtin_prefetch(&entry_at(pool, guesses[i])->born);
        for (size_t i = 0; i < size; i++) {
            uint32_t number = guesses[i];
            const entry *e = entry_at(pool, number);
            if (!number || !is_match(e, entry_word(e), &group[i], wanted) ||
                (max_age && (uint32_t)entry_age(e, now) >= max_age))
                number = index_find(pool, &group[i], wanted).number;
            if (!number)
                return start + i;
            if (numbers)
                numbers[start + i] = number;
        }
    }
    return count;
}

void index_prefetch(const shmc_pool *pool, const full_key *key) {
    for (int choice = 0; choice < 2; choice++)
        __builtin_prefetch(&pool->index[bucket_of(pool, key, choice)]);
}

uint32_t index_vacancy(const shmc_pool *pool, const full_key *key) {
    uint32_t best = 0, best_load = BUCKET_SLOTS;
    for (int choice = 0; choice < 2 && best_load >= FIRST_CHOICE_LOAD; choice++) {
        uint32_t bucket = bucket_of(pool, key, choice), load = 0, vacancy = 0;
        for (uint32_t i = 0; i < BUCKET_SLOTS; i++) {
            if (LOAD(pool->index[bucket].slots[i]))
                load++;
            else if (!vacancy)
                vacancy = bucket * BUCKET_SLOTS + i + 1;
        }
        if (load < best_load) {
            best = vacancy;
            best_load = load;
        }
    }
    return best;
}

static _Atomic uint64_t *slot_at(const shmc_pool *pool, uint32_t slot) {
    uint32_t bucket = (slot - 1) / BUCKET_SLOTS;
    return bucket < pool->bucket_count ? &pool->index[bucket].slots[(slot - 1) % BUCKET_SLOTS]
                                       : NULL;
}

void index_insert(step *s, const full_key *key, uint32_t slot, uint32_t number) {
    ASSERT(!LOAD(*slot_at(s->pool, slot)));
    step_set(s, &entry_at(s->pool, number)->index_slot, slot);
    step_set_wide(s, slot_at(s->pool, slot), (uint64_t)tag_of(key) << 32 | number);
}

void index_remove(step *s, entry *e) {
    _Atomic uint64_t *slot = slot_at(s->pool, e->index_slot);
    ASSERT(!slot || entry_at(s->pool, (uint32_t)LOAD(*slot)) == e);
    if (slot)
        step_set_wide(s, slot, 0);
    step_set(s, &e->index_slot, 0);
}

bool index_holds(const shmc_pool *pool, uint32_t number) {
    const entry *e = entry_at(pool, number);
    full_key key = key_of_entry(pool, e);
    uint32_t bucket = (e->index_slot - 1) / BUCKET_SLOTS;
    return (bucket == bucket_of(pool, &key, 0) || bucket == bucket_of(pool, &key, 1)) &&
           LOAD(*slot_at(pool, e->index_slot)) == ((uint64_t)tag_of(&key) << 32 | number);
}
