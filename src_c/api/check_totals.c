/* The invariants that span the whole pool, one function each. See api/audit.h. check.c has verified
 * every link by now, so these only count. Each returns false to end the audit. */
#include "api/audit.h"

static bool go_on(audit *a, uint32_t work) { return audit_step(a, work) && !a->interrupted; }

static bool no_entry_is_lost(audit *a) {
    uint32_t expected = a->used - FIRST_ENTRY - a->chunks, found = 0;
    for (uint32_t number = a->pool->header->free_entries; number;
         number = entry_at(a->pool, number)->address.next) {
        if (!go_on(a, WORK_OF_LINKS))
            return false;
        if (++found > expected)
            return audit_fail(a, "the list of free entries is broken at entry %u", number);
    }
    return found == expected || audit_fail(a, "%u entries are lost", expected - found);
}

static bool no_gap_is_lost(audit *a) {
    uint32_t found = 0;
    for (uint32_t bin = 0; bin < GAP_BINS; bin++) {
        for (uint32_t number = a->pool->header->gap_bins[bin]; number;
             number = entry_at(a->pool, number)->gap.next) {
            if (!go_on(a, WORK_OF_LINKS))
                return false;
            if (++found > a->gaps)
                return audit_fail(a, "the list of gaps is broken at entry %u", number);
        }
    }
    return found == a->gaps || audit_fail(a, "%u gaps are lost", a->gaps - found);
}

static bool parents_count_their_children(audit *a) {
    for (uint32_t number = FIRST_ENTRY; number < a->used; number++) {
        if (!go_on(a, WORK_OF_SCAN))
            return false;
        if (audit_is_chunk(a, number) && entry_at(a->pool, number)->children != a->children[number])
            return audit_fail(a, "entry %u has a wrong count of children", number);
    }
    return true;
}

static bool group_matches_its_chunks(audit *a, const chunk_group *group, const group_totals *totals,
                                     ring_id id, uint32_t position) {
    const leaf_ring *ring = &group->ring;
    uint32_t leaves = 0;
    for (uint32_t number = ring->hand; number && leaves <= totals->leaves;) {
        if (!go_on(a, WORK_OF_LINKS))
            return false;
        leaves++;
        number = entry_at(a->pool, number)->ring[id].next;
        if (number == ring->hand)
            break;
    }
    return (group->chunks == totals->chunks && group->pages == totals->pages &&
            ring->leaves == totals->leaves && leaves == totals->leaves) ||
           audit_fail(a, "%s %u does not match its chunks",
                      id == SLAB_RING ? "slab class" : "namespace", position);
}

static bool groups_match_their_chunks(audit *a) {
    const shmc_pool *pool = a->pool;
    for (uint32_t i = 0; i < SHMC_MAX_SLABS; i++)
        if (!group_matches_its_chunks(a, &pool->header->slabs[i], &a->slabs[i], SLAB_RING, i))
            return false;
    for (uint32_t i = 0; i < pool->namespace_count; i++)
        if (!group_matches_its_chunks(a, &pool->namespaces[i].group, &a->namespaces[i],
                                      NAMESPACE_RING, i))
            return false;
    return true;
}

void audit_totals(audit *a) {
    if (!a->interrupted && no_entry_is_lost(a) && no_gap_is_lost(a) &&
        parents_count_their_children(a))
        groups_match_their_chunks(a);
}
