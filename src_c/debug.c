/* What a failed assertion does. */
#include "debug.h"

#include <stdio.h>
#include <stdlib.h>

#ifdef SHMC_DEBUG
bool assertions_enabled = true;
#endif

void assertion_failed(const char *file, int line, const char *condition) {
    fprintf(stderr, "%s:%d: an invariant does not hold: %s\n", file, line, condition);
    abort();
}
