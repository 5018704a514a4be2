/* Inline checks of invariants, which are compiled in only with -DSHMC_DEBUG.
 *
 * An assertion states what the code guarantees for an undamaged pool, whatever other processes do
 * meanwhile, including dying. It never replaces a bounds check, because a release build must
 * survive a damaged file. Its condition must have no side effect. */
#ifndef SHMC_DEBUG_H
#define SHMC_DEBUG_H

#include <stdbool.h>

#ifdef SHMC_DEBUG
/* A program that damages the pool on purpose, such as the fuzzer, sets this to false. */
extern bool assertions_enabled;
#else
enum { assertions_enabled = false };
#endif

_Noreturn void assertion_failed(const char *file, int line, const char *condition);

#define ASSERT(condition)                                                                          \
    (assertions_enabled && !(condition) ? assertion_failed(__FILE__, __LINE__, #condition)         \
                                        : (void)0)

#endif
