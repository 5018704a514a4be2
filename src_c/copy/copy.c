/* Gathering and scattering a batch. A large one is cut into pieces, which threads share. */
#include "copy/copy.h"

#include <stdatomic.h>

#include "copy/kernels.h"
#include "copy/threads.h"

enum {
    SHARE_FROM = 1 << 20, /* below this, waking a helper takes as long as the copy */
    LARGEST_PIECE = 512 << 10,
    SMALLEST_PIECE = 16 << 10,
    BATCH_BYTES = 256 << 20, /* a batch is pinned or reserved until all of it is copied */
};

typedef struct {
    uint8_t *const *chunks;
    const shmc_value *values;
    uint64_t total;
    copy_direction direction;
    copy_loop *loop;
    _Atomic uint64_t taken; /* the bytes before this are some thread's to copy */
} job;

/* A span of a value, and how far into the batch each of the two begins. It only moves on. */
typedef struct {
    size_t value, span;
    uint64_t value_start, span_start;
} cursor;

static uint64_t smaller(uint64_t a, uint64_t b) { return a < b ? a : b; }

static shmc_span span_of(const shmc_value *value, size_t number) {
    return value->span_count ? ((const shmc_span *)value->data)[number]
                             : (shmc_span){(uintptr_t)value->data, value->nbytes};
}

/* Moves to the span that holds this byte of the batch. */
static shmc_span seek(const job *j, cursor *at, uint64_t position) {
    while (position - at->value_start >= j->values[at->value].nbytes) {
        uint64_t next = at->value_start + j->values[at->value].nbytes;
        *at = (cursor){at->value + 1, 0, next, next};
    }
    for (;; at->span++) {
        shmc_span span = span_of(&j->values[at->value], at->span);
        if (position - at->span_start < span.length)
            return span;
        at->span_start += span.length;
    }
}

/* The CPU reads ahead by itself within a span, but cannot know where the next one begins. */
static void fetch_next_span(const job *j, const cursor *at, const uint8_t *next_inside) {
    const shmc_value *value = &j->values[at->value];
    if (at->span + 1 >= value->span_count)
        return;
    shmc_span next = span_of(value, at->span + 1);
    const uint8_t *next_outside = (const uint8_t *)(uintptr_t)next.address;
    copy_fetch_ahead(j->direction == INTO_POOL ? next_outside : next_inside, next.length);
}

static void copy_piece(const job *j, cursor *at, uint64_t position, uint64_t end) {
    while (position < end) {
        shmc_span span = seek(j, at, position);
        uint8_t *outside = (uint8_t *)(uintptr_t)(span.address + position - at->span_start);
        uint8_t *inside = j->chunks[at->value] + (position - at->value_start);
        size_t length = smaller(at->span_start + span.length, end) - position;
        position += length;
        if (position < end)
            fetch_next_span(j, at, inside + length);
        if (j->direction == INTO_POOL)
            j->loop(inside, outside, length);
        else
            j->loop(outside, inside, length);
    }
}

/* Pieces shrink towards the end, so that the threads finish together. */
static void take_pieces(void *shared, unsigned threads) {
    job *j = shared;
    cursor at = {0};
    for (uint64_t start; (start = j->taken) < j->total;) {
        uint64_t share = (j->total - start) / (2 * threads) / SMALLEST_PIECE * SMALLEST_PIECE;
        uint64_t end = smaller(start + smaller(share + SMALLEST_PIECE, LARGEST_PIECE), j->total);
        if (atomic_compare_exchange_weak(&j->taken, &start, end))
            copy_piece(j, &at, start, end);
    }
    copy_fence();
}

size_t copy_batch_size(const shmc_value *values, size_t count, uint64_t limit) {
    uint64_t bytes = values[0].nbytes;
    size_t size = 1;
    for (; size < count && size < COPY_BATCH; size++) {
        bytes += values[size].nbytes;
        if (bytes > limit || bytes > BATCH_BYTES)
            break;
    }
    return size;
}

void copy_batch(uint8_t *const *chunks, const shmc_value *values, size_t count,
                copy_direction direction) {
    uint64_t total = 0;
    for (size_t i = 0; i < count; i++)
        total += values[i].nbytes;
    copy_loop *loop = copy_loop_for(total, direction, span_of(values, 0).address);
    job j = {chunks, values, total, direction, loop, 0};
    if (total >= SHARE_FROM) {
        copy_threads_run(take_pieces, &j);
    } else {
        copy_piece(&j, &(cursor){0}, 0, total);
        copy_fence();
    }
}
