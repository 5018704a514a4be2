/* A reservation enters the index at once, so that writers who race on a key make only one copy. Its
 * owner then writes the bytes outside the lock, and commits with one compare-and-swap. */
#include "api/reservation.h"

#include <string.h>

#include "alloc/extents.h"
#include "alloc/slab.h"
#include "api/erase.h"
#include "api/fences.h"
#include "api/sweep.h"
#include "evict/ghosts.h"
#include "sync/liveness.h"
#include "sync/lock.h"
#include "table/entry.h"
#include "table/origin.h"
#include "tier/hooks.h"
#include "tier/warming.h"

enum { CHUNKS_PER_SWEEP = 8 };

bool reservation_is_valid(const shmc_pool *pool, found_entry found, uint64_t now, uint64_t *alive) {
    entry *e = entry_at(pool, found.number);
    uint64_t owner = LOAD(e->owner);
    if (owner & TAGGED) /* The lock's holder is committing it. */
        owner = LOAD(pool->header->lock) >> LOCK_TURN_BITS;
    if (is_running(pool, LOAD(e->deadline), now) &&
        (owner == *alive || client_is_alive(pool, owner))) {
        *alive = owner;
        return true;
    }
    entry_move(e, found.word, WRITING, ABANDONED);
    /* The writer may have committed just before it died. */
    uint64_t word = entry_word(e);
    return state_of(word) == LIVE && generation_of(word) == generation_of(found.word);
}

/* Finds a chunk that is present or will be. */
static uint32_t find_present(const shmc_client *client, const full_key *key, uint64_t now) {
    found_entry found = index_find(client->pool, key, FIND_LIVE_OR_WRITING);
    uint64_t alive = client->id;
    entry *e = entry_at(client->pool, found.number);
    /* The caller has the lock, so whoever was committing this chunk has died. */
    if (state_of(found.word) == WRITING && entry_is_tagged(e)) {
        entry_move(e, entry_word(e), WRITING, ABANDONED);
        return NONE;
    }
    if (state_of(found.word) == WRITING && !reservation_is_valid(client->pool, found, now, &alive))
        return NONE;
    return found.number;
}

/* A deleted or abandoned chunk may stay for long, and many of one key would fill its buckets. */
static void unindex_predecessor(const shmc_pool *pool, const full_key *key) {
    uint32_t number = index_find(pool, key, FIND_ANY).number;
    if (!number)
        return;
    step s = {.pool = pool};
    index_remove(&s, entry_at(pool, number));
    step_commit(&s);
}

/* A chunk that is stored alone is taken for part of its parent's request. */
static request_info infer_request(const shmc_pool *pool, const new_chunk *chunk) {
    if (chunk->parent)
        return policy_with_usage(policy_request_of(entry_at(pool, chunk->parent)), SHMC_PLAIN);
    ghost g;
    bool known = ghost_find(pool, &chunk->key, &g);
    request_info last = {.kind = known ? g.kind : 0};
    return policy_classify(1, known, last, policy_request_hash(&chunk->key));
}

/* A stopped writer keeps its bytes (rule 3), so its reservations may take only half of the pool. */
static bool within_allowance(const shmc_client *client, uint32_t pages) {
    uint64_t writing = LOAD(client->slot->writing_pages);
    return !writing || writing + pages <= client->pool->capacity / 2;
}

/* An engine stores long runs of chunks, and loses no hits by sweeping for only some of them. */
static bool is_due_to_sweep(store_batch *batch) {
    bool is_plain = !batch->request || batch->request->usage == SHMC_PLAIN;
    return batch->chunks++ % CHUNKS_PER_SWEEP == 0 || is_plain;
}

int reservation_make(shmc_client *client, store_batch *batch, const full_key *key,
                     const full_key *parent, const shmc_value *value, shmc_hold *reservation) {
    const shmc_pool *pool = client->pool;
    ASSERT(writer_lock_is_taken(pool));
    index_prefetch(pool, key);
    ghost_prefetch(pool, key);
    new_chunk chunk = {.key = *key, .label = value->label, .now = batch->now};
    chunk.tenant = batch->origin.tenant & TENANT_MASK;
    chunk.born = origin_birth(pool, batch->origin.computed_ms, chunk.now);
    if (fence_stops(pool, chunk.tenant, batch->epoch))
        return SHMC_BUSY;
    if (is_due_to_sweep(batch))
        sweep_a_little(pool, chunk.now);
    chunk.parent = parent ? find_present(client, parent, chunk.now) : NONE;
    uint32_t existing = find_present(client, key, chunk.now);
    if (existing) {
        if (!client->warms)
            policy_refresh(pool, entry_at(pool, existing));
        if (chunk.parent)
            chunk_adopt(pool, existing, chunk.parent);
        return SHMC_EXISTS;
    }
    if (parent && !chunk.parent)
        return SHMC_NO_PARENT;
    if (value->nbytes > SHMC_MAX_CHUNK)
        return SHMC_FULL;

    uint32_t pages = pages_for(value->nbytes), after;
    unindex_predecessor(pool, key);
    uint32_t slot = index_vacancy(pool, key);
    if (!slot || !within_allowance(client, pages))
        return SHMC_FULL;
    chunk.nbytes = (uint32_t)value->nbytes;
    chunk.slab = slab_for(pool, pages);
    chunk.request = batch->request ? *batch->request : infer_request(pool, &chunk);
    int status = client->warms ? warming_check_room(client, &chunk) : SHMC_OK;
    if (status == SHMC_OK)
        status = slab_make_room(client, &chunk, &batch->victims, &after);
    batch->room = chunk.room;
    if (status != SHMC_OK)
        return status;

    uint64_t offset = pool->data_offset + (uint64_t)extent_end(pool, after) * SHMC_PAGE;
    found_entry added = chunk_add(client, &chunk, after, slot);
    ADD(client->slot->writing_pages, pages);
    *reservation = (shmc_hold){offset,       value->nbytes,          added.word,
                               added.number, .tenant = chunk.tenant, .epoch = batch->epoch};
    if (value->label)
        memcpy(reservation->label, value->label, SHMC_LABEL);
    return SHMC_OK;
}

/* Needs the lock if the chunk has a tenant. See api/fences.h for the order. */
static bool publish(const shmc_client *client, entry *e, const shmc_hold *reservation) {
    if (!reservation->tenant)
        return entry_move(e, reservation->word, WRITING, LIVE);
    if (entry_word(e) != reservation->word)
        return false;
    atomic_store(&e->owner, tag_for(reservation->tenant));
    if (!fence_stops(client->pool, reservation->tenant, reservation->epoch) &&
        entry_move(e, reservation->word, WRITING, LIVE))
        return true;
    STORE(e->owner, client->id); /* Rule 3: the bytes are its own until it aborts. */
    return false;
}

static bool commit(shmc_client *client, shmc_hold *reservation) {
    const shmc_pool *pool = client->pool;
    entry *e = entry_at(pool, reservation->entry);
    bool stays_in_pool = entry_is_tail(e); /* Once it is live, the entry may be reused. */
    bool is_chunk = !entry_is_transcript(e);
    if (!reservation->entry || entry_is_cleared(pool, e) ||
        !is_running(pool, LOAD(e->deadline), pool_now(pool)) || !publish(client, e, reservation))
        return false;
    SUBTRACT(client->slot->writing_pages, pages_for(reservation->nbytes));
    count_event(client, COUNT_STORES, is_chunk);
    if (client->warms)
        ADD(pool->header->notes[SHMC_NOTE_WARMED_BYTES],
            (uint64_t)pages_for(reservation->nbytes) * SHMC_PAGE);
    else if (LOAD(pool->tier->enabled) && !stays_in_pool)
        tier_committed(client, reservation->entry, with_state(reservation->word, LIVE));
    reservation->entry = NONE;
    return true;
}

int shmc_commit(shmc_client *client, shmc_hold *reservation) {
    int status = shmc_usable(client);
    if (status != SHMC_OK)
        return status;
    return reservation->entry && shmc_commit_batch(client, reservation, 1) ? SHMC_OK : SHMC_EXPIRED;
}

size_t shmc_commit_batch(shmc_client *client, shmc_hold *holds, size_t count) {
    bool is_usable = shmc_usable(client) == SHMC_OK, has_lock = false;
    size_t done = 0;
    for (; done < count; done++) {
        if (!holds[done].offset)
            continue;
        if (!is_usable || (holds[done].tenant && !has_lock && !(has_lock = lock_acquire(client))) ||
            !commit(client, &holds[done]))
            break;
    }
    if (has_lock)
        lock_release(client);
    return done;
}

void shmc_abandon(shmc_client *client, shmc_hold *reservation) {
    if (reservation->entry && !client_is_forked(client))
        entry_move(entry_at(client->pool, reservation->entry), reservation->word, WRITING,
                   ABANDONED);
}

void shmc_abort(shmc_client *client, shmc_hold *reservation) {
    if (!reservation->entry || client_is_forked(client))
        return;
    found_entry mine = {reservation->entry, reservation->word};
    shmc_abandon(client, reservation);
    reservation->entry = NONE;
    if (!entry_move(entry_at(client->pool, mine.number), mine.word, ABANDONED, HIDDEN))
        return;
    SUBTRACT(client->slot->writing_pages, pages_for(reservation->nbytes));
    sweep_hidden(client, mine);
    /* The purge could not tell whose these bytes were. */
    if (fence_stops(client->pool, reservation->tenant, reservation->epoch))
        erase_request(client->pool);
}
