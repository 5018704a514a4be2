/* The redo record (rule 4): a write-ahead log that holds one transaction, which is called a step.
 *
 * The lock's holder appends a step's writes to the record, and commits them by storing their count.
 * A crash before the commit changes nothing. After it, the next holder makes the same writes again,
 * which is safe because each stores an absolute value. */
#ifndef SHMC_SYNC_JOURNAL_H
#define SHMC_SYNC_JOURNAL_H

#include "pool.h"

typedef struct {
    const shmc_pool *pool;
    uint32_t count;
    uint64_t written; /* a Bloom filter of the places that have a pending write */
} step;

/* Reads a 32-bit field as it will be after this step. */
uint32_t step_get(const step *s, const uint32_t *field);
void step_set(step *s, void *field, uint32_t value);
void step_set_wide(step *s, _Atomic uint64_t *field, uint64_t value);
/* Commits the step and applies its writes, in the order in which they were given. */
void step_commit(step *s);

static inline void step_add(step *s, uint32_t *field, int64_t amount) {
    step_set(s, field, (uint32_t)(step_get(s, field) + amount));
}

/* Finishes a committed step, if there is one. */
void journal_replay(const shmc_pool *pool);

#endif
