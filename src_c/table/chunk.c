/* The structural changes, each as one step of the redo record. */
#include "table/chunk.h"

#include <string.h>

#include "alloc/dirt.h"
#include "alloc/extents.h"
#include "evict/clock.h"
#include "evict/ledger.h"
#include "table/entry.h"
#include "table/origin.h"

static void link_to_parent(step *s, uint32_t number, uint32_t parent_number) {
    entry *e = entry_at(s->pool, number), *parent = entry_at(s->pool, parent_number);
    step_set(s, &e->parent, parent_number);
    if (!parent_number)
        return;
    ASSERT(holds_chunk(LOAD(parent->word)) && parent->depth < e->depth);
    step_set(s, &e->parent_generation, short_generation(parent));
    if (!parent->children)
        clock_unlist_leaf(s, parent_number);
    step_add(s, &parent->children, 1);
    parent->last_child = number;
}

static void unlink_from_parent(step *s, const entry *e) {
    uint32_t parent = chunk_parent(s->pool, e);
    if (!parent)
        return;
    ASSERT(entry_at(s->pool, parent)->children > 0);
    step_add(s, &entry_at(s->pool, parent)->children, -1);
    if (entry_at(s->pool, parent)->children == 1)
        clock_list_leaf(s, parent);
}

static void account(step *s, const entry *e, int sign) {
    chunk_group *groups[] = {slab_of(s->pool, e), &namespace_of(s->pool, e)->group};
    for (size_t i = 0; i < 2; i++) {
        step_add(s, &groups[i]->chunks, sign);
        step_add(s, &groups[i]->pages, sign * (int64_t)pages_of(e));
    }
}

bool chunk_has_spare_entry(const shmc_pool *pool) {
    return pool->header->free_entries || entries_used(pool) < pool->entry_count;
}

static uint32_t take_entry(step *s) {
    pool_header *header = s->pool->header;
    uint32_t number = header->free_entries;
    if (number) {
        step_set(s, &header->free_entries, entry_at(s->pool, number)->address.next);
        return number;
    }
    number = entries_used(s->pool);
    step_set(s, &header->entries_used, number + 1);
    return number;
}

/* These fields mean nothing while the entry is EMPTY, so they need no redo. */
static void fill_entry(shmc_client *client, entry *e, const new_chunk *chunk, uint32_t page) {
    const shmc_pool *pool = client->pool;
    uint64_t label[SHMC_LABEL / 8] = {0};
    if (chunk->label)
        memcpy(label, chunk->label, SHMC_LABEL);
    for (size_t i = 0; i < SHMC_LABEL / 8; i++)
        STORE(e->label[i], label[i]);
    for (size_t i = 0; i < SHMC_KEY / 8; i++)
        STORE(e->key[i], chunk->key.words[i]);
    STORE(e->key_length, chunk->key.length);
    STORE(e->epoch, chunk->key.epoch);
    STORE(e->namespace_id, chunk->key.namespace_id);
    STORE(e->page, page);
    STORE(e->nbytes, chunk->nbytes);
    STORE(e->slab, (uint8_t)chunk->slab);
    STORE(e->deadline, chunk->now + LOAD(pool->header->pin_timeout_ms) * MILLISECOND);
    STORE(e->lease, 0);
    STORE(e->owner, client->id);
    __atomic_store_n(&e->children, 0, __ATOMIC_RELAXED); /* The sweep peeks at it. */
    e->last_child = NONE;
    e->depth = chunk->parent ? entry_at(pool, chunk->parent)->depth + 1 : 0;
    STORE(e->born, chunk->born);
}

found_entry chunk_add(shmc_client *client, const new_chunk *chunk, uint32_t after, uint32_t slot) {
    const shmc_pool *pool = client->pool;
    step s = {.pool = pool};
    uint32_t number = take_entry(&s);
    entry *e = entry_at(pool, number);
    ASSERT(number >= FIRST_ENTRY && state_of(LOAD(e->word)) == EMPTY);
    ASSERT(extent_gap_after(pool, after) >= pages_for(chunk->nbytes));
    uint64_t word = generation_of(LOAD(e->word)) << GENERATION_SHIFT | WRITING;
    fill_entry(client, e, chunk, extent_end(pool, after));
    if (client->warms)
        policy_admit_as_oldest(pool, e, &chunk->key);
    else
        policy_admit(pool, e, &chunk->key, chunk->request, chunk->room);

    if (chunk->slab != MIXED_SLAB)
        step_set(&s, &pool->header->slab_chunk_pages[chunk->slab], pages_of(e));
    extent_insert(&s, number, after);
    account(&s, e, +1);
    link_to_parent(&s, number, chunk->parent);
    clock_list_leaf(&s, number);
    /* A replay may make this write again. That is safe, as only a dead owner's step is ever
     * replayed, and such a reservation cannot have been committed. */
    step_set_wide(&s, &e->word, word);
    index_insert(&s, &chunk->key, slot, number);
    step_commit(&s);
    ledger_add(pool, number, chunk->tenant);
    ledger_review(pool, chunk->parent);
    return (found_entry){number, word};
}

void chunk_finish_removal(const shmc_pool *pool) {
    pool_header *header = pool->header;
    uint32_t number = LOAD(header->removing);
    entry *e = entry_at(pool, number);
    uint64_t word = LOAD(e->word);
    if (!number || state_of(word) != DYING)
        return;
    ASSERT(pool->header->used_pages >= pages_of(e));
    uint32_t parent = chunk_parent(pool, e);
    dirt_mark(pool, LOAD(e->page), pages_of(e));
    step s = {.pool = pool};
    index_remove(&s, e);
    extent_remove(&s, number);
    account(&s, e, -1);
    if (e->children)
        header->orphan_watch = entries_used(pool);
    else
        clock_unlist_leaf(&s, number);
    unlink_from_parent(&s, e);
    step_set(&s, &e->address.next, header->free_entries);
    step_set(&s, &header->free_entries, number);
    step_set_wide(&s, &e->word, with_state(word, EMPTY));
    step_set(&s, &header->removing, NONE);
    step_commit(&s);
    ledger_review(pool, number);
    ledger_review(pool, parent);
}

static void count_eviction(const shmc_pool *pool, const entry *e, uint64_t now) {
    int32_t age = entry_age(e, now);
    ADD(pool->header->evictions, 1);
    if (age < UNKNOWN_AGE)
        ADD(pool->header->eviction_ages[age > 0 ? 32 - __builtin_clz((uint32_t)age) : 0], 1);
}

bool chunk_evict(const shmc_pool *pool, uint32_t number, uint64_t now) {
    entry *e = entry_at(pool, number);
    uint64_t word = atomic_load(&e->word);
    if (!entry_is_evictable(pool, e, word, now))
        return false;
    bool was_wanted = !entry_is_garbage(pool, e, word);
    /* The swap races with pins, so it cannot be part of a redo record. Instead the intent is
     * written first, and the entry's state tells a successor whether the swap happened. */
    atomic_store(&pool->header->removing, number);
    if (!entry_kill(pool, e, word))
        return false;
    uint32_t parent = chunk_parent(pool, e);
    chunk_finish_removal(pool);

    policy_forget(pool, e, was_wanted);
    if (was_wanted && !entry_is_transcript(e))
        count_eviction(pool, e, now);
    /* The neighbours are likely to be the next victims: the parent may now be a cold leaf, and a
     * child can no longer be reached by a lookup. */
    if (parent)
        clock_offer(pool, parent, now);
    if (e->children)
        clock_note_if_stranded(pool, e->last_child, now);
    return true;
}

void chunk_adopt(const shmc_pool *pool, uint32_t number, uint32_t parent) {
    entry *e = entry_at(pool, number);
    /* Depth rises along every link, so links never form a cycle, which would have no leaf. */
    if (chunk_parent(pool, e) || entry_at(pool, parent)->depth >= e->depth)
        return;
    step s = {.pool = pool};
    link_to_parent(&s, number, parent);
    step_commit(&s);
    ledger_review(pool, parent);
}

void chunk_disown(const shmc_pool *pool, uint32_t number) {
    entry *e = entry_at(pool, number);
    uint32_t parent = chunk_parent(pool, e);
    if (!parent)
        return;
    step s = {.pool = pool};
    unlink_from_parent(&s, e);
    step_set(&s, &e->parent, NONE);
    step_commit(&s);
    ledger_review(pool, parent);
}
