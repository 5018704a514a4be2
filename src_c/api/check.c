/* shmc_check, and the local invariants, one function each. See api/audit.h. They hold whenever the
 * writer lock is free or has just been taken. Each function returns false to end the audit. */
#include <stdlib.h>

#include "alloc/extents.h"
#include "api/audit.h"
#include "evict/clock.h"
#include "sync/lock.h"
#include "table/index.h"

static bool owns_an_extent(const audit *a, uint32_t number) {
    return number == ORIGIN || audit_is_chunk(a, number);
}

static bool ends_or_continues_free_list(const audit *a, uint32_t number) {
    return number == NONE ||
           (number >= FIRST_ENTRY && number < entries_used(a->pool) && !audit_is_chunk(a, number));
}

/* The bin whose list holds the gap after this entry, or 0 if there is no such gap. */
static uint32_t bin_of(const audit *a, uint32_t number) {
    return owns_an_extent(a, number) ? extent_bin(extent_gap_after(a->pool, number)) : 0;
}

static bool is_leaf_of(const audit *a, uint32_t number, const leaf_ring *ring, ring_id id) {
    const entry *e = entry_at(a->pool, number);
    return audit_is_chunk(a, number) && !e->children && clock_ring_of(a->pool, e, id) == ring;
}

/* ---- The header ---- */

static bool header_is_sane(audit *a) {
    const pool_header *header = a->pool->header;
    if (a->used < FIRST_ENTRY || a->used != LOAD(header->entries_used))
        return audit_fail(a, "the count of entries is out of range");
    if (!LOAD(header->pin_timeout_ms))
        return audit_fail(a, "the pin timeout is zero");
    if (LOAD(header->erasure.cursor) > a->pool->capacity)
        return audit_fail(a, "the cursor of erasure is out of range");
    if (!owns_an_extent(a, header->frontier))
        return audit_fail(a, "the frontier rests on no chunk");
    if (!ends_or_continues_free_list(a, header->free_entries))
        return audit_fail(a, "the list of free entries is broken at its head");
    for (uint32_t bin = 0; bin < GAP_BINS; bin++) {
        uint32_t first = header->gap_bins[bin];
        if (first && (!bin || bin_of(a, first) != bin || entry_at(a->pool, first)->gap.prev))
            return audit_fail(a, "the list of gaps is broken at entry %u", first);
    }
    for (uint32_t i = 0; i < SHMC_MAX_CLIENTS; i++) {
        uint64_t id = LOAD(a->pool->clients[i].id);
        if (id && id % SHMC_MAX_CLIENTS != i)
            return audit_fail(a, "client slot %u holds another slot's id", i);
    }
    return true;
}

/* Every chunk is in one slab class and in one namespace, so the two sets of counts must agree. */
static bool groups_agree(audit *a) {
    const shmc_pool *pool = a->pool;
    struct {
        uint64_t chunks, leaves, pages;
    } sums[RINGS] = {0};
    for (ring_id id = 0; id < RINGS; id++) {
        for (uint32_t i = 0; i < (id == SLAB_RING ? SHMC_MAX_SLABS : pool->namespace_count); i++) {
            const chunk_group *group =
                id == SLAB_RING ? &pool->header->slabs[i] : &pool->namespaces[i].group;
            const leaf_ring *ring = &group->ring;
            if (ring->leaves ? !is_leaf_of(a, ring->hand, ring, id) : ring->hand != NONE)
                return audit_fail(a, "the hand of a ring rests on entry %u, not a leaf",
                                  ring->hand);
            sums[id].chunks += group->chunks;
            sums[id].leaves += ring->leaves;
            sums[id].pages += group->pages;
        }
        if (sums[id].pages != pool->header->used_pages)
            return audit_fail(a, "the count of used pages is wrong");
    }
    return memcmp(&sums[SLAB_RING], &sums[NAMESPACE_RING], sizeof *sums) == 0 ||
           audit_fail(a, "the slab classes and the namespaces count different chunks");
}

/* ---- One entry ---- */

static bool fields_are_in_range(audit *a, uint32_t number) {
    const shmc_pool *pool = a->pool;
    const entry *e = entry_at(pool, number);
    uint32_t slab = LOAD(e->slab);
    if (slab >= SHMC_MAX_SLABS || LOAD(e->namespace_id) >= pool->namespace_count ||
        LOAD(e->nbytes) > SHMC_MAX_CHUNK || !key_length_is_valid(LOAD(e->key_length)))
        return audit_fail(a, "entry %u has a field out of range", number);
    if (slab != MIXED_SLAB && pages_of(e) != LOAD(pool->header->slab_chunk_pages[slab]))
        return audit_fail(a, "entry %u is not of its slab class's size", number);
    if ((uint64_t)LOAD(e->page) + pages_of(e) > pool->capacity)
        return audit_fail(a, "entry %u lies beyond the end of the pool", number);
    return true;
}

/* Pages rise along every link, so the only cycle is the one through ORIGIN. If this holds for each
 * chunk, they are all on that one list, and no two overlap. */
static bool precedes_its_successor(audit *a, uint32_t number) {
    uint32_t next = entry_at(a->pool, number)->address.next;
    if (!owns_an_extent(a, next) || entry_at(a->pool, next)->address.prev != number)
        return audit_fail(a, "the address order is broken after entry %u", number);
    return extent_start(a->pool, next) >= extent_end(a->pool, number) ||
           audit_fail(a, "entries %u and %u overlap", number, next);
}

static bool gap_is_listed(audit *a, uint32_t number) {
    uint32_t bin = bin_of(a, number);
    if (!bin)
        return true;
    a->gaps++;
    list_links gap = entry_at(a->pool, number)->gap;
    bool follows =
        gap.prev ? bin_of(a, gap.prev) == bin && entry_at(a->pool, gap.prev)->gap.next == number
                 : a->pool->header->gap_bins[bin] == number;
    bool leads = !gap.next ||
                 (bin_of(a, gap.next) == bin && entry_at(a->pool, gap.next)->gap.prev == number);
    return (follows && leads) || audit_fail(a, "the list of gaps is broken at entry %u", number);
}

static bool key_leads_to_it(audit *a, uint32_t number) {
    const entry *e = entry_at(a->pool, number);
    entry_state state = state_of(entry_word(e));
    if (!e->index_slot && state != LIVE && state != WRITING)
        return true;
    if (!index_holds(a->pool, number))
        return audit_fail(a, "entry %u is missing from the index", number);
    full_key key = key_of_entry(a->pool, e);
    return index_find(a->pool, &key, FIND_ANY).number == number ||
           audit_fail(a, "entry %u has the same key as another", number);
}

static bool parent_is_above_it(audit *a, uint32_t number) {
    const entry *e = entry_at(a->pool, number);
    uint32_t parent = chunk_parent(a->pool, e);
    if (!parent)
        return true;
    if (!audit_is_chunk(a, parent) || entry_at(a->pool, parent)->depth >= e->depth)
        return audit_fail(a, "entry %u is no deeper than its parent", number);
    if (parent < a->used)
        a->children[parent]++;
    return entry_at(a->pool, parent)->children ||
           audit_fail(a, "entry %u has a wrong count of children", parent);
}

static bool leaf_is_in_its_rings(audit *a, uint32_t number) {
    const entry *e = entry_at(a->pool, number);
    for (ring_id id = 0; id < RINGS && !e->children; id++) {
        uint32_t next = e->ring[id].next;
        if (!is_leaf_of(a, next, clock_ring_of(a->pool, e, id), id) ||
            entry_at(a->pool, next)->ring[id].prev != number)
            return audit_fail(a, "a ring of leaves is broken at entry %u", number);
    }
    return true;
}

static void add_to(group_totals *totals, const entry *e) {
    totals->chunks++;
    totals->leaves += !e->children;
    totals->pages += pages_of(e);
}

static bool entry_is_sound(audit *a, uint32_t number) {
    const entry *e = entry_at(a->pool, number);
    if (state_of(entry_word(e)) == EMPTY) {
        if (number == ORIGIN)
            return precedes_its_successor(a, number) && gap_is_listed(a, number);
        return number == NONE || number >= entries_used(a->pool) ||
               ends_or_continues_free_list(a, e->address.next) ||
               audit_fail(a, "the list of free entries is broken at entry %u", number);
    }
    if (!audit_is_chunk(a, number))
        return audit_fail(a, "entry %u is in an impossible state", number);
    if (!fields_are_in_range(a, number))
        return false;
    a->chunks++;
    add_to(&a->slabs[LOAD(e->slab) % SHMC_MAX_SLABS], e);
    add_to(&a->namespaces[namespace_of(a->pool, e) - a->pool->namespaces], e);
    return precedes_its_successor(a, number) && gap_is_listed(a, number) &&
           key_leads_to_it(a, number) && parent_is_above_it(a, number) &&
           leaf_is_in_its_rings(a, number);
}

/* ---- The passes ---- */

static bool entries_are_sound(audit *a) {
    for (uint32_t number = 0; number < a->pool->entry_count; number++) {
        uint32_t work = number < entries_used(a->pool) ? WORK_OF_LINKS : WORK_OF_SCAN;
        if (!audit_step(a, work) || !entry_is_sound(a, number))
            return false;
    }
    return true;
}

static bool index_has_no_stray_slot(audit *a) {
    for (uint32_t bucket = 0; bucket < a->pool->bucket_count; bucket++) {
        uint32_t work = WORK_OF_SCAN;
        for (uint32_t i = 0; i < BUCKET_SLOTS; i++) {
            uint64_t slot = LOAD(a->pool->index[bucket].slots[i]);
            if (!slot)
                continue;
            work += WORK_OF_LINKS / 4;
            if (!audit_is_chunk(a, (uint32_t)slot) ||
                entry_at(a->pool, (uint32_t)slot)->index_slot != bucket * BUCKET_SLOTS + i + 1)
                return audit_fail(a, "the index has a stray slot in bucket %u", bucket);
        }
        if (!audit_step(a, work))
            return false;
    }
    return true;
}

/* Needs the lock, and releases it. */
static int run_audit(shmc_client *client, char *problem, size_t size) {
    uint32_t used = entries_used(client->pool);
    audit *a = calloc(1, sizeof *a + used * sizeof *a->children);
    if (!a) {
        lock_release(client);
        return SHMC_SYSTEM;
    }
    *a = (audit){.client = client,
                 .pool = client->pool,
                 .holds_lock = true,
                 .problem = problem,
                 .problem_size = size,
                 .used = used};
    if (header_is_sane(a) && groups_agree(a) && entries_are_sound(a) && index_has_no_stray_slot(a))
        audit_totals(a);
    if (a->holds_lock)
        lock_release(client);
    int status = a->status == SHMC_OK && a->interrupted ? SHMC_PARTLY_CHECKED : a->status;
    free(a);
    return status;
}

int shmc_check(shmc_client *client, char *problem, size_t size) {
    int status = shmc_usable(client);
    if (status != SHMC_OK)
        return status;
    return lock_acquire(client) ? run_audit(client, problem, size) : SHMC_BUSY;
}
