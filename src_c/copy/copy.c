/* Gathering and scattering a batch. A large one is cut into pieces, which threads share. */
#include "copy/copy.h"

#include <stdatomic.h>
#include <string.h>

#include "copy/kernels.h"
#include "copy/threads.h"

enum {
    SHARE_FROM = 1 << 20, /* below this, waking a helper takes as long as the copy */
    LARGEST_PIECE = 512 << 10,
    SMALLEST_PIECE = 32 << 10,
    BATCH_BYTES = 256 << 20, /* a batch is pinned or reserved until all of it is copied */
};

typedef struct {
    uint8_t *const *chunks;
    const shmc_value *values;
    uint64_t total;
    copy_direction direction;
    copy_loop *loop;
    _Atomic uint64_t taken; /* threads have claimed the bytes before this position */
} job;

/* A value and one of its spans, with the position in the batch at which each of the two begins.
 * A cursor only moves forward. */
typedef struct {
    size_t value, span;
    uint64_t value_start, span_start;
} cursor;

/* The part of a piece that one lane has yet to start on. */
typedef struct {
    cursor at;
    uint64_t position, end;
} lane;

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

/* Copies the ends of a range that are not whole lines of its destination, and returns the rest. */
static copy_range trim(copy_range range) {
    size_t head = smaller(-(uintptr_t)range.to % COPY_LINE, range.length);
    size_t body = (range.length - head) / COPY_LINE * COPY_LINE, end = head + body;
    if (body != range.length) {
        memcpy(range.to, range.from, head);
        memcpy(range.to + end, range.from + end, range.length - end);
    }
    return (copy_range){range.to + head, range.from + head, body};
}

/* Returns the lane's next range of whole lines, or an empty range at the lane's end. */
static copy_range next_range(const job *j, lane *l) {
    copy_range range = {0};
    while (!range.length && l->position < l->end) {
        shmc_span span = seek(j, &l->at, l->position);
        uint8_t *outside = (uint8_t *)(uintptr_t)(span.address + l->position - l->at.span_start);
        uint8_t *inside = j->chunks[l->at.value] + (l->position - l->at.value_start);
        size_t length = smaller(l->at.span_start + span.length, l->end) - l->position;
        l->position += length;
        range = trim(j->direction == INTO_POOL ? (copy_range){inside, outside, length}
                                               : (copy_range){outside, inside, length});
    }
    return range;
}

/* Divides the piece into lanes, and copies them side by side, each through its own spans. */
static void copy_piece(const job *j, cursor *at, uint64_t start, uint64_t end) {
    lane lanes[COPY_LANES];
    copy_range ranges[COPY_LANES] = {0};
    uint64_t share = ((end - start - 1) / COPY_LANES / SHMC_PAGE + 1) * SHMC_PAGE;
    size_t count = 0;
    for (; start < end; start = lanes[count++].end) {
        seek(j, at, start);
        lanes[count] = (lane){*at, start, smaller(start + share, end)};
    }
    while (count) {
        size_t length = SIZE_MAX;
        for (size_t i = count; i-- > 0;) {
            if (!ranges[i].length)
                ranges[i] = next_range(j, &lanes[i]);
            if (ranges[i].length) {
                length = smaller(length, ranges[i].length);
            } else {
                lanes[i] = lanes[--count];
                ranges[i] = ranges[count];
            }
        }
        if (count)
            j->loop(ranges, count, length);
        for (size_t i = 0; i < count; i++)
            ranges[i] = (copy_range){ranges[i].to + length, ranges[i].from + length,
                                     ranges[i].length - length};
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
