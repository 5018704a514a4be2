/* The invariants, one function each. They hold whenever the writer lock is free or just taken. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "alloc/extents.h"
#include "evict/clock.h"
#include "sync/lock.h"
#include "table/chunk.h"
#include "table/entry.h"

typedef struct {
    uint32_t chunks, leaves;
    uint64_t pages;
} group_totals;

typedef struct {
    const shmc_pool *pool;
    char *problem;
    size_t problem_size;
    uint32_t used, chunks, indexed, gaps;
    group_totals slabs[SHMC_MAX_SLABS], namespaces[SHMC_MAX_NAMESPACES];
    uint32_t children[]; /* for each entry */
} audit;

__attribute__((format(printf, 2, 3))) static bool fail(audit *a, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(a->problem, a->problem_size, format, arguments);
    va_end(arguments);
    return false;
}

static bool is_chunk(const audit *a, uint32_t number) {
    return number >= FIRST_ENTRY && number < a->used &&
           holds_chunk(entry_word(entry_at(a->pool, number)));
}

static bool header_is_sane(audit *a) {
    const pool_header *header = a->pool->header;
    if (a->used < FIRST_ENTRY || a->used != LOAD(header->entries_used))
        return fail(a, "the count of entries is out of range");
    if (!LOAD(header->pin_timeout_ms))
        return fail(a, "the pin timeout is zero");
    if (header->frontier != ORIGIN && !is_chunk(a, header->frontier))
        return fail(a, "the frontier rests on no chunk");
    for (uint32_t i = 0; i < SHMC_MAX_CLIENTS; i++) {
        uint64_t id = LOAD(a->pool->clients[i].id);
        if (id && id % SHMC_MAX_CLIENTS != i)
            return fail(a, "client slot %u holds another slot's id", i);
    }
    return true;
}

static void add_to(group_totals *totals, const entry *e) {
    totals->chunks++;
    totals->leaves += !e->children;
    totals->pages += pages_of(e);
}

static bool entries_are_well_formed(audit *a) {
    const shmc_pool *pool = a->pool;
    for (uint32_t number = 0; number < pool->entry_count; number++) {
        const entry *e = entry_at(pool, number);
        if (state_of(entry_word(e)) == EMPTY)
            continue;
        if (!is_chunk(a, number))
            return fail(a, "entry %u is in an impossible state", number);
        uint32_t slab = LOAD(e->slab), namespace_id = LOAD(e->namespace_id);
        if (slab >= SHMC_MAX_SLABS || namespace_id >= pool->namespace_count ||
            LOAD(e->nbytes) > SHMC_MAX_CHUNK || !key_length_is_valid(LOAD(e->key_length)))
            return fail(a, "entry %u has a field out of range", number);
        if (slab != MIXED_SLAB && pages_of(e) != LOAD(pool->header->slab_chunk_pages[slab]))
            return fail(a, "entry %u is not of its slab class's size", number);
        a->chunks++;
        add_to(&a->slabs[slab], e);
        add_to(&a->namespaces[namespace_id], e);
    }
    return true;
}

static bool no_entry_is_lost(audit *a) {
    uint32_t expected = a->used - FIRST_ENTRY - a->chunks, found = 0;
    for (uint32_t number = a->pool->header->free_entries; number;
         number = entry_at(a->pool, number)->address.next)
        if (number < FIRST_ENTRY || number >= a->used || is_chunk(a, number) || ++found > expected)
            return fail(a, "the list of free entries is broken at entry %u", number);
    return found == expected || fail(a, "%u entries are lost", expected - found);
}

static bool chunks_do_not_overlap(audit *a) {
    const shmc_pool *pool = a->pool;
    uint64_t end = 0, pages = 0;
    uint32_t number = ORIGIN;
    for (uint32_t left = a->chunks;; left--) {
        uint32_t next = entry_at(pool, number)->address.next;
        const entry *e = entry_at(pool, next);
        if (e->address.prev != number || (left ? !is_chunk(a, next) : next != ORIGIN))
            return fail(a, "the address order is broken after entry %u", number);
        a->gaps += extent_gap_after(pool, number) > 0;
        if (!left)
            break;
        if (LOAD(e->page) < end)
            return fail(a, "entries %u and %u overlap", number, next);
        end = (uint64_t)LOAD(e->page) + pages_of(e);
        pages += pages_of(e);
        number = next;
    }
    if (end > pool->capacity)
        return fail(a, "entry %u lies beyond the end of the pool", number);
    return pages == pool->header->used_pages || fail(a, "the count of used pages is wrong");
}

static bool no_gap_is_lost(audit *a) {
    uint32_t found = 0;
    for (uint32_t bin = 0; bin < GAP_BINS; bin++) {
        for (uint32_t prev = NONE, number = a->pool->header->gap_bins[bin]; number;) {
            const entry *e = entry_at(a->pool, number);
            if ((number != ORIGIN && !is_chunk(a, number)) || e->gap.prev != prev || !bin ||
                extent_bin(extent_gap_after(a->pool, number)) != bin || ++found > a->gaps)
                return fail(a, "the list of gaps is broken at entry %u", number);
            prev = number;
            number = e->gap.next;
        }
    }
    return found == a->gaps || fail(a, "%u gaps are lost", a->gaps - found);
}

static bool index_matches_entries(audit *a) {
    const shmc_pool *pool = a->pool;
    for (uint32_t number = FIRST_ENTRY; number < a->used; number++) {
        const entry *e = entry_at(pool, number);
        entry_state state = state_of(entry_word(e));
        if (state == EMPTY || (!e->index_slot && state != LIVE && state != WRITING))
            continue;
        if (!index_holds(pool, number))
            return fail(a, "entry %u is missing from the index", number);
        full_key key = key_of_entry(pool, e);
        if (index_find(pool, &key, FIND_ANY).number != number)
            return fail(a, "entry %u has the same key as another", number);
        a->indexed++;
    }
    uint32_t slots = 0;
    for (uint32_t bucket = 0; bucket < pool->bucket_count; bucket++)
        for (size_t i = 0; i < BUCKET_SLOTS; i++)
            slots += LOAD(pool->index[bucket].slots[i]) != 0;
    return slots == a->indexed || fail(a, "the index has %u stray slots", slots - a->indexed);
}

static bool parents_count_their_children(audit *a) {
    const shmc_pool *pool = a->pool;
    for (uint32_t number = FIRST_ENTRY; number < a->used; number++) {
        const entry *e = entry_at(pool, number);
        uint32_t parent = is_chunk(a, number) ? chunk_parent(pool, e) : NONE;
        if (!parent)
            continue;
        if (!is_chunk(a, parent) || entry_at(pool, parent)->depth >= e->depth)
            return fail(a, "entry %u is no deeper than its parent", number);
        a->children[parent]++;
    }
    for (uint32_t number = FIRST_ENTRY; number < a->used; number++)
        if (is_chunk(a, number) && entry_at(pool, number)->children != a->children[number])
            return fail(a, "entry %u has a wrong count of children", number);
    return true;
}

static bool ring_holds_its_leaves(const audit *a, const leaf_ring *ring, ring_id id) {
    uint32_t number = ring->hand;
    for (uint32_t left = ring->leaves; left; left--) {
        const entry *e = entry_at(a->pool, number);
        uint32_t next = e->ring[id].next;
        if (!is_chunk(a, number) || e->children || clock_ring_of(a->pool, e, id) != ring ||
            entry_at(a->pool, next)->ring[id].prev != number || (next == ring->hand) != (left == 1))
            return false;
        number = next;
    }
    return ring->leaves || !ring->hand;
}

static bool group_is_right(const audit *a, const chunk_group *group, const group_totals *totals,
                           ring_id id) {
    return group->chunks == totals->chunks && group->pages == totals->pages &&
           group->ring.leaves == totals->leaves && ring_holds_its_leaves(a, &group->ring, id);
}

static bool groups_match_their_chunks(audit *a) {
    for (uint32_t i = 0; i < SHMC_MAX_SLABS; i++)
        if (!group_is_right(a, &a->pool->header->slabs[i], &a->slabs[i], SLAB_RING))
            return fail(a, "slab class %u does not match its chunks", i);
    for (uint32_t i = 0; i < a->pool->namespace_count; i++)
        if (!group_is_right(a, &a->pool->namespaces[i].group, &a->namespaces[i], NAMESPACE_RING))
            return fail(a, "namespace %u does not match its chunks", i);
    return true;
}

static int run_audit(const shmc_pool *pool, char *problem, size_t size) {
    uint32_t used = entries_used(pool);
    audit *a = calloc(1, sizeof *a + used * sizeof *a->children);
    if (!a)
        return SHMC_SYSTEM;
    a->pool = pool;
    a->problem = problem;
    a->problem_size = size;
    a->used = used;
    bool sound = header_is_sane(a) && entries_are_well_formed(a) && no_entry_is_lost(a) &&
                 chunks_do_not_overlap(a) && no_gap_is_lost(a) && index_matches_entries(a) &&
                 parents_count_their_children(a) && groups_match_their_chunks(a);
    free(a);
    return sound ? SHMC_OK : SHMC_DAMAGED;
}

int shmc_check(shmc_client *client, char *problem, size_t size) {
    int status = shmc_usable(client);
    if (status != SHMC_OK)
        return status;
    if (!lock_acquire(client))
        return SHMC_BUSY;
    status = run_audit(client->pool, problem, size);
    lock_release(client);
    return status;
}
