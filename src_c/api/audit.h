/* The state of one run of shmc_check.
 *
 * An audit holds the writer lock only in slices of about a millisecond, so that stores go on. The
 * invariants are therefore of two kinds:
 *
 * Local invariants hold between an entry and its neighbours, and are in check.c. Each is verified
 * within one slice, so whatever others do between slices does not matter. They are the ones that
 * keep two chunks from sharing bytes, and a key from leading to the wrong chunk.
 *
 * Totals are the counts, and that no list has lost a member. They are in check_totals.c. They span
 * the whole pool, so they are verified only if no other writer took the lock during the audit. */
#ifndef SHMC_API_AUDIT_H
#define SHMC_API_AUDIT_H

#include "table/entry.h"

typedef struct {
    uint32_t chunks, leaves;
    uint64_t pages;
} group_totals;

typedef struct {
    shmc_client *client;
    const shmc_pool *pool;
    int status; /* SHMC_OK until a fault is found or the lock is lost */
    bool holds_lock;
    bool interrupted; /* another writer has had the lock since the audit began */
    uint32_t work;    /* done in this slice */
    char *problem;
    size_t problem_size;

    /* What the pass over the entries has counted. It means nothing once `interrupted` is set. */
    uint32_t used, chunks, gaps;
    group_totals slabs[SHMC_MAX_SLABS], namespaces[SHMC_MAX_NAMESPACES];
    uint32_t children[]; /* for each of the first `used` entries */
} audit;

/* The cost of a step that follows links to other entries, and of one that reads on in sequence. */
enum { WORK_OF_LINKS = 16, WORK_OF_SCAN = 1 };

/* Counts work, and lets other writers have the lock if the slice is used up. Returns false if the
 * lock could not be taken again. */
bool audit_step(audit *a, uint32_t work);
/* Records the fault, and returns false. */
__attribute__((format(printf, 2, 3))) bool audit_fail(audit *a, const char *format, ...);

static inline bool audit_is_chunk(const audit *a, uint32_t number) {
    return number >= FIRST_ENTRY && number < entries_used(a->pool) &&
           holds_chunk(entry_word(entry_at(a->pool, number)));
}

/* Verifies the totals. It gives up, with no fault, as soon as the audit is interrupted. */
void audit_totals(audit *a);

#endif
