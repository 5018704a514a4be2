/* Choosing the chunks that a new pool gets, and copying them.
 *
 * The old pool may be in use. It is read like any reader reads it, under each entry's seqlock
 * (rule 1), but with no pin and no mark. Chunks are copied in the order of their addresses, so that
 * the old pool's pages fall free in long runs. A child may thus arrive before its parent, and the
 * links are made at the end.
 *
 * A copy remembers the handle of its original. So whatever removes the original, be it a clear, a
 * delete or a client of an older release, shmc_move_settle finds that out in one way. */
#include <stdlib.h>
#include <string.h>

#include "alloc/extents.h"
#include "alloc/slab.h"
#include "api/erase.h"
#include "copy/copy.h"
#include "evict/hit_density.h"
#include "move/seal.h"
#include "sync/lock.h"
#include "table/chunk.h"
#include "table/origin.h"
#include "tier/handle.h"

/* The handle is kept in the deadline, which means nothing while a chunk has no pin. This bit puts
 * it so far ahead that it counts as passed. */
#define ORIGINAL (UINT64_C(1) << 63)

#define REUSED_WEIGHT 4.0f
#define RETAINED_HEAT (2 * REUSED_WEIGHT)
/* Transcripts have no age and are small, so they go first. Any whose chunk stays behind is dropped
 * later. */
#define TRANSCRIPT_HEAT (2 * RETAINED_HEAT)

#define PEEK(field) __atomic_load_n(&(field), __ATOMIC_RELAXED)

static uint32_t parent_of(const shmc_pool *pool, const entry *e) {
    uint32_t parent = PEEK(e->parent);
    const entry *above = entry_at(pool, parent);
    bool is_linked =
        holds_chunk(entry_word(above)) && short_generation(above) == PEEK(e->parent_generation);
    return is_linked ? parent : NONE;
}

/* The key that an old entry's chunk has in the new pool. False if its namespace is not there. */
static bool translate_key(const shmc_move *move, const entry *e, full_key *key) {
    const shmc_pool *to = move->to->pool;
    *key = key_of_entry(move->from, e);
    uint32_t old_slot = key->namespace_id % SHMC_MAX_NAMESPACES;
    if (!move->slots[old_slot] || move->epochs[old_slot] != key->epoch)
        return false;
    key->namespace_id = (uint16_t)(move->slots[old_slot] - 1);
    key->epoch = LOAD(to->namespaces[key->namespace_id].epoch);
    key->hash = key_hash(to, key);
    return true;
}

/* ---- The plan ---- */

uint32_t shmc_move_row_count(const shmc_pool *pool) { return entries_used(pool); }

static bool is_lacking(const shmc_move *move, const entry *e) {
    full_key key;
    return !move->to ||
           (translate_key(move, e, &key) && !index_find(move->to->pool, &key, FIND_LIVE).number);
}

/* The policy's scores say little before a pool has turned over, so this goes by the last use. A
 * chunk that was reused ages more slowly, and a retained one is hotter than any other. */
static float heat_of(const shmc_pool *pool, const entry *e) {
    if (LOAD(e->mark) == MARK_STRANDED)
        return 0;
    if (entry_is_transcript(e))
        return TRANSCRIPT_HEAT;
    float heat = (policy_was_reused(e) ? REUSED_WEIGHT : 1) / ((float)policy_age(pool, e) + 1);
    return retention_left(e, pool_now(pool)) ? RETAINED_HEAT + heat : heat;
}

static shmc_move_row row_of(const shmc_move *move, uint32_t number) {
    const entry *e = entry_at(move->from, number);
    uint64_t word = entry_word(e), handle = handle_of(number, word);
    if (!holds_chunk(word) || seal_has_given_up(e))
        return (shmc_move_row){.state = SHMC_ROW_GONE};
    bool is_wanted = shmc_tier_is_current(move->from, handle) && is_lacking(move, e);
    return (shmc_move_row){.handle = handle,
                           .page = LOAD(e->page),
                           .pages = pages_of(e),
                           .heat = heat_of(move->from, e),
                           .depth = PEEK(e->depth),
                           .state = is_wanted ? SHMC_ROW_WANTED : SHMC_ROW_UNWANTED};
}

/* Each step raises a heat, so this ends even if links that were read at different times loop. */
static void warm_ancestors(shmc_move *move, uint32_t number) {
    float heat = move->rows[number].heat;
    while ((number = parent_of(move->from, entry_at(move->from, number))) &&
           number < move->row_count && move->rows[number].heat < heat)
        move->rows[number].heat = heat;
}

static int hottest_first(const void *a, const void *b) {
    const shmc_move_row *left = a, *right = b;
    if (left->heat != right->heat)
        return left->heat > right->heat ? -1 : 1;
    return (left->depth > right->depth) - (left->depth < right->depth);
}

static int by_address(const void *a, const void *b) {
    const shmc_move_row *left = a, *right = b;
    return (left->page > right->page) - (left->page < right->page);
}

static void want_what_fits(shmc_move *move) {
    uint32_t capacity = UINT32_MAX, room = UINT32_MAX, entries = UINT32_MAX, rank = 0;
    uint32_t transcripts = UINT32_MAX;
    if (move->to) {
        const shmc_pool *to = move->to->pool;
        transcripts = transcripts_allowed(to, to->capacity);
        capacity = to->capacity;
        room = capacity - to->header->used_pages;
        entries = to->entry_count - FIRST_ENTRY;
        for (size_t slab = 0; slab < SHMC_MAX_SLABS; slab++)
            entries -= to->header->slabs[slab].chunks;
    }
    for (shmc_move_row *row = move->rows; row < move->rows + move->row_count; row++) {
        if (row->state != SHMC_ROW_WANTED)
            continue;
        if (row->heat == TRANSCRIPT_HEAT && rank >= transcripts) {
            row->state = SHMC_ROW_UNWANTED;
            continue;
        }
        if (entries && row->pages <= room - rank) {
            entries--;
            row->rank = rank += row->pages;
            continue;
        }
        row->state = SHMC_ROW_UNWANTED;
        if (row->pages <= capacity)
            entries = 0; /* A colder chunk that would still fit may be this one's child. */
    }
}

void shmc_move_plan(shmc_move *move) {
    for (uint32_t number = 0; number < move->row_count; number++)
        move->rows[number] = row_of(move, number);
    for (uint32_t number = move->row_count; number-- > FIRST_ENTRY;)
        if (move->rows[number].state == SHMC_ROW_WANTED)
            warm_ancestors(move, number);
    qsort(move->rows, move->row_count, sizeof *move->rows, hottest_first);
    want_what_fits(move);
    qsort(move->rows, move->row_count, sizeof *move->rows, by_address);
    move->next_row = 0;
}

void shmc_move_want_less(shmc_move *move, uint64_t bytes) {
    shmc_move_row *end = move->rows + move->row_count;
    uint32_t coldest = 0;
    for (const shmc_move_row *row = move->rows; row < end; row++)
        if (row->state == SHMC_ROW_WANTED)
            coldest = MAX(coldest, row->rank);
    for (shmc_move_row *row = move->rows; row < end; row++)
        if (row->state == SHMC_ROW_WANTED && coldest - row->rank < pages_for(bytes))
            row->state = SHMC_ROW_UNWANTED;
}

/* ---- Copying. The new pool's lock is held throughout, since nobody else wants it. ---- */

static uint8_t *bytes_at(const shmc_pool *pool, uint32_t page) {
    return pool->base + pool->data_offset + (uint64_t)page * SHMC_PAGE;
}

static void remove_copy(const shmc_pool *to, uint32_t number, entry_state state) {
    entry *copy = entry_at(to, number);
    entry_move(copy, entry_word(copy), state, HIDDEN);
    chunk_evict(to, number, pool_now(to));
    erase_request(to);
}

/* False if the copy would reach beyond `limit`. A chunk that has gone, or finds no room, is left.
 */
static bool copy_chunk(const shmc_move *move, uint64_t handle, uint64_t limit) {
    const shmc_pool *from = move->from, *to = move->to->pool;
    const entry *e = entry_at(from, (uint32_t)handle);
    uint64_t word = entry_word(e), label[SHMC_LABEL / 8];
    for (size_t i = 0; i < SHMC_LABEL / 8; i++)
        label[i] = LOAD(e->label[i]);
    new_chunk chunk = {.nbytes = LOAD(e->nbytes), .label = (char *)label, .now = pool_now(to)};
    chunk.tenant = entry_tenant(e);
    chunk.born = LOAD(e->born);
    uint32_t page = LOAD(e->page), pages = pages_for(chunk.nbytes), depth = PEEK(e->depth);
    if (!translate_key(move, e, &chunk.key) || (uint64_t)page + pages > from->capacity ||
        state_of(word) != LIVE || !shmc_tier_is_current(from, handle) ||
        !entry_is_unchanged(e, word) || index_find(to, &chunk.key, FIND_ANY).number)
        return true;
    uint32_t slot = index_vacancy(to, &chunk.key), after = extent_find(to, pages);
    if (!slot || !after || !chunk_has_spare_entry(to))
        return true;
    uint8_t *place = bytes_at(to, extent_end(to, after));
    if ((uint64_t)(place - to->base) + (uint64_t)pages * SHMC_PAGE > limit)
        return false;

    chunk.slab = slab_for(to, pages);
    found_entry added = chunk_add(move->to, &chunk, after, slot);
    entry *copy = entry_at(to, added.number);
    copy->depth = depth;
    STORE(copy->owner, tag_for(chunk.tenant));
    STORE(copy->deadline, ORIGINAL | handle);
    copy_batch(&place, &(shmc_value){bytes_at(from, page), chunk.nbytes, 0, NULL}, 1, INTO_POOL);
    if (entry_is_unchanged(e, word))
        entry_move(copy, added.word, WRITING, LIVE);
    else
        remove_copy(to, added.number, WRITING);
    return true;
}

int shmc_move_copy(shmc_move *move, uint64_t bytes, uint64_t limit) {
    if (!lock_acquire(move->to))
        return SHMC_BUSY;
    int status = SHMC_OK;
    for (uint64_t copied = 0; move->next_row < move->row_count; move->next_row++) {
        shmc_move_row *row = &move->rows[move->next_row];
        if (row->state != SHMC_ROW_WANTED)
            continue;
        if (copied >= bytes || !copy_chunk(move, row->handle, limit)) {
            status = copied ? SHMC_MORE : SHMC_FULL;
            break;
        }
        row->state = SHMC_ROW_UNWANTED;
        copied += (uint64_t)row->pages * SHMC_PAGE;
    }
    lock_release(move->to);
    return status;
}

/* ---- Settling ---- */

static void link_to_parent(const shmc_move *move, uint32_t number, const entry *original) {
    const shmc_pool *from = move->from, *to = move->to->pool;
    uint32_t parent = parent_of(from, original);
    uint64_t handle = ORIGINAL | handle_of(parent, entry_word(entry_at(from, parent)));
    full_key key;
    if (!parent || !translate_key(move, entry_at(from, parent), &key))
        return;
    uint32_t copy = index_find(to, &key, FIND_LIVE).number;
    if (copy && LOAD(entry_at(to, copy)->deadline) == handle &&
        key.namespace_id == LOAD(entry_at(to, number)->namespace_id))
        chunk_adopt(to, number, copy);
}

static void copy_history(entry *copy, const entry *original) {
    if (entry_is_tagged(original)) /* This has its retention. */
        STORE(copy->owner, LOAD(original->owner));
    copy->seen_used = LOAD(original->used);
    copy->seen_kind = LOAD(original->kind) % KINDS;
    STORE(copy->used, copy->seen_used);
    STORE(copy->kind, copy->seen_kind);
    STORE(copy->request_hash, LOAD(original->request_hash));
    uint8_t mark = LOAD(original->mark);
    STORE(copy->mark, mark >= MARK_STRANDED ? mark : MARK_NONE);
    if (entry_is_transcript(copy))
        STORE(copy->lease, LOAD(original->lease));
}

/* The policy keeps what it has learned, and its time. Ghosts are filed by a hash that differs for
 * every pool, so they stay behind. */
static void copy_policy(const shmc_pool *to, const shmc_pool *from) {
    memcpy(to->policy, from->policy, offsetof(policy_state, population));
    memset(to->policy->population, 0, sizeof to->policy->population);
    for (uint32_t number = FIRST_ENTRY; number < entries_used(to); number++) {
        const entry *copy = entry_at(to, number);
        if (holds_chunk(entry_word(copy)))
            hit_density_track(to, copy->seen_kind % KINDS, copy->seen_used);
    }
}

/* The pages of the retained chunks that are less than `depth` from the heads of their prefixes. */
static uint64_t retained_above(const shmc_pool *pool, uint64_t depth, uint64_t now) {
    uint64_t pages = 0;
    for (uint32_t number = FIRST_ENTRY; number < entries_used(pool); number++) {
        const entry *e = entry_at(pool, number);
        if (holds_chunk(entry_word(e)) && retention_left(e, now) && e->depth < depth)
            pages += pages_of(e);
    }
    return pages;
}

/* Retained chunks may take half of a pool, or it would turn new chunks away for up to a day. In a
 * smaller pool, the ends of the longest prefixes become ordinary chunks. */
static void limit_retention(const shmc_pool *pool) {
    uint64_t now = pool_now(pool), room = pool->capacity / 2;
    uint64_t fits = 0, too_deep = UINT64_C(1) << 32;
    if (retained_above(pool, too_deep, now) <= room)
        return;
    while (fits + 1 < too_deep) {
        uint64_t depth = MIN(2 * fits + 1, (fits + too_deep) / 2);
        if (retained_above(pool, depth, now) <= room)
            fits = depth;
        else
            too_deep = depth;
    }
    room -= retained_above(pool, fits, now);
    for (uint32_t number = FIRST_ENTRY; number < entries_used(pool); number++) {
        entry *e = entry_at(pool, number);
        if (!holds_chunk(entry_word(e)) || !retention_left(e, now) || e->depth < fits)
            continue;
        if (e->depth == fits && pages_of(e) <= room)
            room -= pages_of(e);
        else
            retention_set(e, 0, now);
    }
}

int shmc_move_settle(shmc_move *move) {
    const shmc_pool *from = move->from, *to = move->to->pool;
    if (!lock_acquire(move->to))
        return SHMC_BUSY;
    for (uint32_t number = FIRST_ENTRY; number < entries_used(to); number++) {
        entry *copy = entry_at(to, number);
        entry_state state = state_of(entry_word(copy));
        if (!holds_chunk(state))
            continue;
        uint64_t handle = LOAD(copy->deadline) & ~ORIGINAL;
        const entry *original = entry_at(from, (uint32_t)handle);
        copy_history(copy, original);
        /* This check comes second, so that it also vouches for the history. */
        atomic_thread_fence(memory_order_acquire);
        if (state == LIVE && shmc_tier_is_current(from, handle))
            link_to_parent(move, number, original);
        else /* A mover that was killed may have left it in any state. */
            remove_copy(to, number, state == HIDDEN ? LIVE : state);
    }
    limit_retention(to);
    copy_policy(to, from);
    lock_release(move->to);
    return SHMC_OK;
}
