/* The loops that move bytes. A streaming store goes round the cache, so it does not first read
 * the line that it overwrites. That wins on anything too large to stay in the cache. */
#include "copy_loops.h"

#include <stdatomic.h>
#include <stdbool.h>
#include <string.h>

/* A reader is likely to use a small value at once, and wants it in the cache. A writer is not. */
enum { STREAM_INTO_POOL = 32 << 10, STREAM_OUT_OF_POOL = 1 << 20, LINE = 64 };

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

__attribute__((target("avx512f"))) static void avx512(uint8_t *to, const uint8_t *from,
                                                      size_t length) {
    length = trim(&to, &from, length);
    for (size_t at = 0; at < length; at += LINE)
        _mm512_stream_si512((void *)(to + at), _mm512_loadu_si512(from + at));
}

__attribute__((target("avx2"))) static void avx2(uint8_t *to, const uint8_t *from, size_t length) {
    length = trim(&to, &from, length);
    for (size_t at = 0; at < length; at += 32)
        _mm256_stream_si256((void *)(to + at), _mm256_loadu_si256((const void *)(from + at)));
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

copy_loop *copy_loop_for(uint64_t total, copy_direction direction) {
    copy_loop *loop = forced;
    bool large = total >= (direction == INTO_POOL ? STREAM_INTO_POOL : STREAM_OUT_OF_POOL);
    if (!loop && large)
        loop = avx512_if_present();
    if (!loop && large)
        loop = avx2_if_present();
    return loop ? loop : portable;
}
