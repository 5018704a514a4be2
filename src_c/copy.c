/* Gathering and scattering a batch, shared with helper threads if it is large.
 *
 * The caller copies too, and hands out the work piece by piece. So it waits only for a helper
 * that has begun a piece, and a busy machine leaves it no slower than it would be alone. */
#include "copy.h"

#include <pthread.h>
#include <signal.h>
#include <stdbool.h>

#include "copy_loops.h"

enum {
    PIECE = 128 << 10,
    SHARE_FROM = 1 << 20,    /* below this, waking a helper takes as long as the copy */
    BATCH_BYTES = 256 << 20, /* a batch is pinned or reserved until all of it is copied */
};

/* A place in a batch: so far into this value, and into this span of it. */
typedef struct {
    size_t value, in_value, span, in_span;
} cursor;

typedef struct {
    uint8_t *const *chunks;
    const shmc_value *values;
    size_t count;
    copy_direction direction;
    copy_loop *loop;
    cursor next;
    unsigned helping;
} job;

static struct {
    pthread_mutex_t mutex;
    pthread_cond_t work, done;
    job *open; /* at most one job has helpers; other callers copy alone */
    unsigned wanted, started;
} crew = {
    PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, PTHREAD_COND_INITIALIZER, NULL, 0, 0};

/* Moves the cursor on by up to `bytes`, copying them if asked to. */
static void advance(const job *j, cursor *at, size_t bytes, bool copy) {
    while (bytes && at->value < j->count) {
        const shmc_value *value = &j->values[at->value];
        if (at->in_value == value->nbytes) {
            *at = (cursor){.value = at->value + 1};
            continue;
        }
        shmc_span span = value->span_count ? ((const shmc_span *)value->data)[at->span]
                                           : (shmc_span){(uintptr_t)value->data, value->nbytes};
        size_t length = span.length - at->in_span < bytes ? span.length - at->in_span : bytes;
        uint8_t *outside = (uint8_t *)(uintptr_t)(span.address + at->in_span);
        uint8_t *inside = j->chunks[at->value] + at->in_value;
        if (copy && length && j->direction == INTO_POOL)
            j->loop(inside, outside, length);
        else if (copy && length)
            j->loop(outside, inside, length);
        bytes -= length;
        at->in_value += length;
        at->in_span += length;
        if (at->in_span == span.length) {
            at->span++;
            at->in_span = 0;
        }
    }
}

/* Called with the mutex, which it drops while it copies. */
static void take_pieces(job *j) {
    while (j->next.value < j->count) {
        cursor mine = j->next;
        advance(j, &j->next, PIECE, false);
        pthread_mutex_unlock(&crew.mutex);
        advance(j, &mine, PIECE, true);
        copy_fence();
        pthread_mutex_lock(&crew.mutex);
    }
}

static void *help(void *unused) {
    pthread_setname_np(pthread_self(), "shmcache-copy");
    pthread_mutex_lock(&crew.mutex);
    for (;;) {
        job *j = crew.open;
        if (!j || j->next.value == j->count || j->helping >= crew.wanted) {
            pthread_cond_wait(&crew.work, &crew.mutex);
            continue;
        }
        j->helping++;
        take_pieces(j);
        if (--j->helping == 0)
            pthread_cond_signal(&crew.done);
    }
    return unused;
}

static void start_helpers(void) {
    /* Signals are for the application's own threads. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (pthread_t thread; crew.started < crew.wanted; crew.started++) {
        if (pthread_create(&thread, NULL, help, NULL) != 0) {
            crew.wanted = crew.started;
            break;
        }
        pthread_detach(thread);
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static bool share(job *j) {
    pthread_mutex_lock(&crew.mutex);
    bool shared = crew.wanted && !crew.open;
    if (shared) {
        if (crew.started < crew.wanted)
            start_helpers();
        crew.open = j;
        pthread_cond_broadcast(&crew.work);
        take_pieces(j);
        while (j->helping)
            pthread_cond_wait(&crew.done, &crew.mutex);
        crew.open = NULL;
    }
    pthread_mutex_unlock(&crew.mutex);
    return shared;
}

/* A child has none of the helpers, and one of them may have held the mutex. */
static void forget_helpers(void) {
    pthread_mutex_init(&crew.mutex, NULL);
    pthread_cond_init(&crew.work, NULL);
    pthread_cond_init(&crew.done, NULL);
    crew.open = NULL;
    crew.started = 0;
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, forget_helpers);
}

void shmc_set_copy_threads(unsigned count) {
    pthread_mutex_lock(&crew.mutex);
    crew.wanted = count ? count - 1 : 0;
    pthread_mutex_unlock(&crew.mutex);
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
    job j = {chunks, values, count, direction, copy_loop_for(total, direction), {0}, 0};
    if (total >= SHARE_FROM && share(&j))
        return;
    advance(&j, &j.next, SIZE_MAX, true);
    copy_fence();
}
