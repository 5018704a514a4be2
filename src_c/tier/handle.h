/* A handle names one entry in one generation. tier/commit_log.c has its bits. */
#ifndef SHMC_TIER_HANDLE_H
#define SHMC_TIER_HANDLE_H

#include "table/entry.h"

enum { HANDLE_BITS = 56 };
#define HANDLE_MASK ((UINT64_C(1) << HANDLE_BITS) - 1)

static inline uint64_t handle_of(uint32_t number, uint64_t word) {
    return (generation_of(word) << 32 | number) & HANDLE_MASK;
}

#endif
