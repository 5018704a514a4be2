/* The redo record. A commit applies it with the same code that recovery uses. */
#include "sync/journal.h"

enum { WIDE = 1 };

static uint64_t place_of(const step *s, const void *field) {
    return (uint64_t)((const uint8_t *)field - s->pool->base);
}

static uint64_t filter_bit(uint64_t place) {
    return UINT64_C(1) << (place * UINT64_C(0x9e3779b97f4a7c15) >> 58);
}

uint32_t step_get(const step *s, const uint32_t *field) {
    const journal_write *writes = s->pool->header->journal;
    uint64_t place = place_of(s, field);
    if (s->written & filter_bit(place))
        for (uint32_t i = s->count; i-- > 0;)
            if (writes[i].place == place)
                return (uint32_t)writes[i].value;
    return *field;
}

/* No step has a loop, and the longest makes under half of JOURNAL_WRITES writes. */
static void append(step *s, uint64_t place, uint64_t value) {
    ASSERT(s->count < JOURNAL_WRITES);
    ASSERT(place < s->pool->data_offset);
    s->pool->header->journal[s->count++] = (journal_write){place, value};
    s->written |= filter_bit(place);
}

void step_set(step *s, void *field, uint32_t value) { append(s, place_of(s, field), value); }

void step_set_wide(step *s, _Atomic uint64_t *field, uint64_t value) {
    append(s, place_of(s, field) | WIDE, value);
}

void step_commit(step *s) {
    ASSERT(writer_lock_is_taken(s->pool));
    ASSERT(!LOAD(s->pool->header->journal_count));
    atomic_store_explicit(&s->pool->header->journal_count, s->count, memory_order_release);
    journal_replay(s->pool);
}

void journal_replay(const shmc_pool *pool) {
    pool_header *header = pool->header;
    uint32_t count = atomic_load_explicit(&header->journal_count, memory_order_acquire);
    if (!count)
        return;
    for (uint32_t i = 0; i < MIN(count, JOURNAL_WRITES); i++) {
        journal_write write = header->journal[i];
        if (write.place >= pool->data_offset)
            continue;
        if (write.place % 8 == WIDE)
            atomic_store_explicit((_Atomic uint64_t *)(pool->base + write.place - WIDE),
                                  write.value, memory_order_release);
        else if (write.place % 4 == 0)
            atomic_store_explicit((_Atomic uint32_t *)(pool->base + write.place),
                                  (uint32_t)write.value, memory_order_release);
    }
    atomic_store_explicit(&header->journal_count, 0, memory_order_release);
    /* The next step's record must not be written ahead of that store. */
    atomic_thread_fence(memory_order_seq_cst);
}
