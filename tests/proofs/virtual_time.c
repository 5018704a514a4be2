/* These take the place of the C library's, so that the pool's own code runs unchanged and a
 * timeout costs no waiting. */
#include <time.h>

#include "stepping.h"

virtual_time *timeline;

__attribute__((constructor)) static void start_time(void) {
    timeline = shared_memory(sizeof *timeline);
    timeline->now = 1000000 * SECOND;
}

int clock_gettime(clockid_t clock, struct timespec *time) {
    (void)clock;
    uint64_t now = timeline->now += 100;
    *time = (struct timespec){(time_t)(now / SECOND), (long)(now % SECOND)};
    return 0;
}

/* Every sleep overruns, as it may. */
int nanosleep(const struct timespec *wanted, struct timespec *left) {
    (void)left;
    timeline->now += (uint64_t)wanted->tv_nsec + 40 * MILLISECOND;
    timeline->sleeps++;
    return 0;
}
