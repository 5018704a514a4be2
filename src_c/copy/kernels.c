/* The loops that move bytes.
 *
 * A non-temporal store bypasses the CPU's cache, so it does not first read the line that it
 * overwrites. That is faster for anything that would not stay in the cache anyway.
 *
 * The loops take turns among several ranges, or lanes. The CPU then prefetches in all of them, and
 * while one lane waits for the start of a new page, the others keep the memory bus busy. */
#include "copy/kernels.h"

#include <stdatomic.h>
#include <stdbool.h>
#include <string.h>

enum {
    TURN = 512, /* bytes in one lane before the next has its turn; shorter turns stall AMD's Zen */
    NON_TEMPORAL_FROM = 32 << 10,
    CACHED_UP_TO = 4 << 20,
    RECENT_BUFFERS = 4,
};

static void portable(const copy_range *ranges, size_t count, size_t length) {
    for (size_t i = 0; i < count; i++)
        memcpy(ranges[i].to, ranges[i].from, length);
}

#if defined(__x86_64__)
#include <immintrin.h>

typedef void line_copy(uint8_t *to, const uint8_t *from);

static inline __attribute__((always_inline)) void take_turns(const copy_range *ranges, size_t count,
                                                             size_t length, line_copy *copy_line) {
    size_t start = 0;
    for (; start + TURN <= length; start += TURN)
        for (size_t i = 0; i < count; i++) {
            copy_range lane = ranges[i];
            for (size_t at = 0; at < TURN; at += COPY_LINE)
                copy_line(lane.to + start + at, lane.from + start + at);
        }
    for (size_t i = 0; i < count; i++)
        for (size_t at = start; at < length; at += COPY_LINE)
            copy_line(ranges[i].to + at, ranges[i].from + at);
}

#define AVX512 __attribute__((target("avx512f")))
#define AVX2 __attribute__((target("avx2")))

AVX512 static inline void avx512_line(uint8_t *to, const uint8_t *from) {
    _mm512_stream_si512((void *)to, _mm512_loadu_si512(from));
}

AVX2 static inline void avx2_line(uint8_t *to, const uint8_t *from) {
    __m256i low = _mm256_loadu_si256((const void *)from);
    __m256i high = _mm256_loadu_si256((const void *)(from + 32));
    _mm256_stream_si256((void *)to, low);
    _mm256_stream_si256((void *)(to + 32), high);
}

AVX2 static inline void cached_line(uint8_t *to, const uint8_t *from) {
    _mm256_store_si256((void *)to, _mm256_loadu_si256((const void *)from));
    _mm256_store_si256((void *)(to + 32), _mm256_loadu_si256((const void *)(from + 32)));
}

AVX512 static void avx512(const copy_range *ranges, size_t count, size_t length) {
    take_turns(ranges, count, length, avx512_line);
}

AVX2 static void avx2(const copy_range *ranges, size_t count, size_t length) {
    take_turns(ranges, count, length, avx2_line);
}

AVX2 static void cached(const copy_range *ranges, size_t count, size_t length) {
    take_turns(ranges, count, length, cached_line);
}

static copy_loop *avx512_if_present(void) {
    return __builtin_cpu_supports("avx512f") ? avx512 : NULL;
}
static copy_loop *avx2_if_present(void) { return __builtin_cpu_supports("avx2") ? avx2 : NULL; }
static copy_loop *cached_loop(void) { return avx2_if_present() ? cached : portable; }
void copy_fence(void) { _mm_sfence(); }
#else
static copy_loop *avx512_if_present(void) { return NULL; }
static copy_loop *avx2_if_present(void) { return NULL; }
static copy_loop *cached_loop(void) { return portable; }
void copy_fence(void) { atomic_thread_fence(memory_order_release); }
#endif

static copy_loop *_Atomic forced;

int shmc_force_copy_loop(const char *name) {
    copy_loop *loop = !name                           ? NULL
                      : strcmp(name, "avx512") == 0   ? avx512_if_present()
                      : strcmp(name, "avx2") == 0     ? avx2_if_present()
                      : strcmp(name, "portable") == 0 ? portable
                                                      : NULL;
    if (name && !loop)
        return SHMC_MISS;
    forced = loop;
    return SHMC_OK;
}

/* Records a reader's buffer, and returns whether this thread has filled it recently. */
static bool is_reused(uint64_t address) {
    static _Thread_local uint64_t recent[RECENT_BUFFERS], filled;
    for (size_t i = 0; i < RECENT_BUFFERS; i++)
        if (recent[i] == address)
            return true;
    recent[filled++ % RECENT_BUFFERS] = address;
    return false;
}

copy_loop *copy_loop_for(uint64_t total, copy_direction direction, uint64_t outside) {
    copy_loop *loop = forced;
    if (!loop && total < NON_TEMPORAL_FROM)
        loop = portable;
    /* A buffer that is filled again and again is in the cache, and its reader wants it there. */
    if (!loop && direction == OUT_OF_POOL && total <= CACHED_UP_TO && is_reused(outside))
        loop = cached_loop();
    if (!loop)
        loop = avx512_if_present();
    if (!loop)
        loop = avx2_if_present();
    return loop ? loop : portable;
}
