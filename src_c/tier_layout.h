/* The part of the pool's file through which clients and the daemon's lower tiers talk. */
#ifndef SHMC_TIER_LAYOUT_H
#define SHMC_TIER_LAYOUT_H

#include <assert.h>
#include <stdatomic.h>
#include <stdint.h>

enum { TIER_AREA_BYTES = 384 * 1024 };

/* Zero in a new pool. */
typedef struct {
    _Atomic uint32_t enabled;
} tier_area;

/* One in each namespace. */
typedef struct {
    _Atomic uint64_t words[6];
} tier_namespace;

static_assert(sizeof(tier_area) <= TIER_AREA_BYTES, "the format changed");
static_assert(sizeof(tier_namespace) == 48, "the format changed");

#endif
