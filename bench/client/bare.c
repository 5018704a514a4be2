/* Copy loops with nothing around them: what the memory bus allows. Each thread takes a fixed
 * share of every value, and never waits for another. A share is a multiple of 2 KiB. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>
#include <time.h>

#if defined(__AVX512F__)
#include <immintrin.h>
typedef __m512i vector;
#define STREAM(to, value) _mm512_stream_si512(to, value)
#elif defined(__AVX2__)
#include <immintrin.h>
typedef __m256i vector;
#define STREAM(to, value) _mm256_stream_si256(to, value)
#else
typedef uint64_t vector __attribute__((vector_size(16)));
#define STREAM(to, value) (*(to) = (value))
#endif

enum { MOST_THREADS = 64, STEP = 512 / sizeof(vector) };

typedef struct {
    const uintptr_t *to, *from;
    size_t count, size, threads, lanes;
    int stream;
    _Atomic size_t arrived;
    double start[MOST_THREADS], end[MOST_THREADS];
} job;

/* Goes through `lanes` parts of the range side by side, which keeps more loads in flight. */
static inline __attribute__((always_inline)) void loop(vector *to, const vector *from, size_t size,
                                                       size_t lanes, int stream) {
    size_t lane = size / sizeof(vector) / lanes;
    for (size_t step = 0; step < lane; step += STEP)
        for (size_t at = step; at < lanes * lane; at += lane)
            for (size_t i = 0; i < STEP; i++)
                if (stream)
                    STREAM(to + at + i, from[at + i]);
                else
                    to[at + i] = from[at + i];
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static void *work(void *argument) {
    job *j = argument;
    size_t me = j->arrived++, blocks = j->size / 2048;
    size_t offset = blocks * me / j->threads * 2048;
    size_t size = blocks * (me + 1) / j->threads * 2048 - offset;
    while (j->arrived < j->threads) {
    }
    j->start[me] = now();
    for (size_t i = 0; i < j->count; i++) {
        void *to = (void *)(j->to[i] + offset), *from = (void *)(j->from[i] + offset);
        if (!j->lanes)
            memcpy(to, from, size);
        else if (j->stream)
            loop(to, from, size, j->lanes, 1);
        else
            loop(to, from, size, j->lanes, 0);
    }
    atomic_thread_fence(memory_order_seq_cst);
    j->end[me] = now();
    return NULL;
}

/* Copies `count` values of `size` bytes; no lanes means memcpy. Returns the seconds it took. */
double bare_copy(const uintptr_t *to, const uintptr_t *from, size_t count, size_t size,
                 size_t threads, size_t lanes, int stream) {
    job j = {to, from, count, size, threads, lanes, stream, 0, {0}, {0}};
    pthread_t others[MOST_THREADS];
    for (size_t i = 1; i < threads; i++)
        pthread_create(&others[i], NULL, work, &j);
    work(&j);
    for (size_t i = 1; i < threads; i++)
        pthread_join(others[i], NULL);
    double start = j.start[0], end = j.end[0];
    for (size_t i = 1; i < threads; i++) {
        start = j.start[i] < start ? j.start[i] : start;
        end = j.end[i] > end ? j.end[i] : end;
    }
    return end - start;
}
