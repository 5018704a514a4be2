/* Splitting floats into byte planes and joining them again, for the tiers' codec.
 *
 * An element is read little-endian and rotated left. Its top byte goes to `top`; byte b of the
 * rest goes to plane b of `lower`, and each plane is `count` bytes long. The loops are written
 * so that the compiler vectorises them. */
#include "tier/tier.h"

#include <string.h>

static void split2(const uint8_t *restrict from, size_t count, unsigned rotation,
                   uint8_t *restrict lower, uint8_t *restrict top) {
    for (size_t i = 0; i < count; i++) {
        uint8_t low = from[2 * i], high = from[2 * i + 1];
        lower[i] = rotation ? (uint8_t)(low << 1 | high >> 7) : low;
        top[i] = rotation ? (uint8_t)(high << 1 | low >> 7) : high;
    }
}

static void join2(const uint8_t *restrict lower, const uint8_t *restrict top, size_t count,
                  unsigned rotation, uint8_t *restrict to) {
    for (size_t i = 0; i < count; i++) {
        uint8_t low = lower[i], high = top[i];
        to[2 * i] = rotation ? (uint8_t)(low >> 1 | high << 7) : low;
        to[2 * i + 1] = rotation ? (uint8_t)(high >> 1 | low << 7) : high;
    }
}

/* Four-byte elements are float32, which is always rotated. */
static void split4(const uint8_t *restrict from, size_t count, uint8_t *restrict lower,
                   uint8_t *restrict top) {
    for (size_t i = 0; i < count; i++) {
        const uint8_t *b = from + 4 * i;
        lower[i] = (uint8_t)(b[0] << 1 | b[3] >> 7);
        lower[count + i] = (uint8_t)(b[1] << 1 | b[0] >> 7);
        lower[2 * count + i] = (uint8_t)(b[2] << 1 | b[1] >> 7);
        top[i] = (uint8_t)(b[3] << 1 | b[2] >> 7);
    }
}

static void join4(const uint8_t *restrict lower, const uint8_t *restrict top, size_t count,
                  uint8_t *restrict to) {
    for (size_t i = 0; i < count; i++) {
        uint8_t b0 = lower[i], b1 = lower[count + i], b2 = lower[2 * count + i], b3 = top[i];
        to[4 * i] = (uint8_t)(b0 >> 1 | b1 << 7);
        to[4 * i + 1] = (uint8_t)(b1 >> 1 | b2 << 7);
        to[4 * i + 2] = (uint8_t)(b2 >> 1 | b3 << 7);
        to[4 * i + 3] = (uint8_t)(b3 >> 1 | b0 << 7);
    }
}

void shmc_tier_split(const void *from, size_t count, unsigned width, unsigned rotation, void *lower,
                     void *top) {
    if (width == 4)
        split4(from, count, lower, top);
    else if (width == 2 && rotation)
        split2(from, count, 1, lower, top);
    else if (width == 2)
        split2(from, count, 0, lower, top);
    else
        memcpy(top, from, count);
}

void shmc_tier_join(const void *lower, const void *top, size_t count, unsigned width,
                    unsigned rotation, void *to) {
    if (width == 4)
        join4(lower, top, count, to);
    else if (width == 2 && rotation)
        join2(lower, top, count, 1, to);
    else if (width == 2)
        join2(lower, top, count, 0, to);
    else
        memcpy(to, top, count);
}
