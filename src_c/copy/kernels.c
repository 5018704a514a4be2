/* The loops that move bytes. A streaming store goes round the cache, so it does not first read
 * the line that it overwrites. That wins on anything too large to stay in the cache. */
#include "copy/kernels.h"

#include <stdatomic.h>
#include <stdbool.h>
#include <string.h>

enum {
    LINE = 64,
    STRIDE = 512,     /* in one lane before the other has its turn; shorter ones stall AMD's Zen */
    HEAD_START = 256, /* how much of each lane is fetched ahead of time */
    STREAM_FROM = 32 << 10,
    CACHED_UP_TO = 1 << 20,
    RECENT = 4,
};

/* A streaming loop copies the two halves of a range side by side. The CPU then reads ahead in
 * both, which hides more of the memory's latency. */
static size_t lane_length(size_t length) { return length / 2 / STRIDE * STRIDE; }

void copy_fetch_ahead(const uint8_t *from, size_t length) {
    for (size_t at = 0; at < HEAD_START && at < length; at += LINE) {
        __builtin_prefetch(from + at, 0, 2);
        __builtin_prefetch(from + lane_length(length) + at, 0, 2);
    }
}

static void portable(uint8_t *to, const uint8_t *from, size_t length) { memcpy(to, from, length); }

#if defined(__x86_64__)
#include <immintrin.h>

/* Copies the ragged ends, and leaves whole lines of the destination in between. */
static size_t trim(uint8_t **to, const uint8_t **from, size_t length) {
    size_t head = -(uintptr_t)*to % LINE;
    head = head < length ? head : length;
    size_t body = (length - head) / LINE * LINE;
    if (body != length) {
        memcpy(*to, *from, head);
        memcpy(*to + head + body, *from + head + body, length - head - body);
    }
    *to += head;
    *from += head;
    return body;
}

typedef void line_copy(uint8_t *to, const uint8_t *from);

static inline __attribute__((always_inline)) void stream(uint8_t *to, const uint8_t *from,
                                                         size_t length, line_copy *copy_line) {
    length = trim(&to, &from, length);
    size_t lane = lane_length(length);
    for (size_t start = 0; start < lane; start += STRIDE) {
        for (size_t at = 0; at < STRIDE; at += LINE)
            copy_line(to + start + at, from + start + at);
        for (size_t at = 0; at < STRIDE; at += LINE)
            copy_line(to + lane + start + at, from + lane + start + at);
    }
    for (size_t at = 2 * lane; at < length; at += LINE)
        copy_line(to + at, from + at);
}

__attribute__((target("avx512f"))) static inline void avx512_line(uint8_t *to,
                                                                  const uint8_t *from) {
    _mm512_stream_si512((void *)to, _mm512_loadu_si512(from));
}

__attribute__((target("avx2"))) static inline void avx2_line(uint8_t *to, const uint8_t *from) {
    __m256i low = _mm256_loadu_si256((const void *)from);
    __m256i high = _mm256_loadu_si256((const void *)(from + 32));
    _mm256_stream_si256((void *)to, low);
    _mm256_stream_si256((void *)(to + 32), high);
}

__attribute__((target("avx512f"))) static void avx512(uint8_t *to, const uint8_t *from,
                                                      size_t length) {
    stream(to, from, length, avx512_line);
}

__attribute__((target("avx2"))) static void avx2(uint8_t *to, const uint8_t *from, size_t length) {
    stream(to, from, length, avx2_line);
}

static copy_loop *avx512_if_present(void) {
    return __builtin_cpu_supports("avx512f") ? avx512 : NULL;
}
static copy_loop *avx2_if_present(void) { return __builtin_cpu_supports("avx2") ? avx2 : NULL; }
void copy_fence(void) { _mm_sfence(); }
#else
static copy_loop *avx512_if_present(void) { return NULL; }
static copy_loop *avx2_if_present(void) { return NULL; }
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

/* Notes a reader's buffer, and says whether this thread has filled it lately. */
static bool is_reused(uint64_t address) {
    static _Thread_local uint64_t recent[RECENT], filled;
    for (size_t i = 0; i < RECENT; i++)
        if (recent[i] == address)
            return true;
    recent[filled++ % RECENT] = address;
    return false;
}

copy_loop *copy_loop_for(uint64_t total, copy_direction direction, uint64_t outside) {
    copy_loop *loop = forced;
    /* A small buffer that is filled again and again is in the cache, and is wanted there. */
    if (!loop && (total < STREAM_FROM ||
                  (direction == OUT_OF_POOL && total < CACHED_UP_TO && is_reused(outside))))
        loop = portable;
    if (!loop)
        loop = avx512_if_present();
    if (!loop)
        loop = avx2_if_present();
    return loop ? loop : portable;
}
