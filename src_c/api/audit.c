/* The slices of an audit, and its report of a fault. */
#include "api/audit.h"

#include <stdarg.h>
#include <stdio.h>
#include <time.h>

#include "sync/lock.h"

enum {
    WORK_PER_SLICE = 4096 * WORK_OF_LINKS,
    PAUSE_NS = 1000000, /* a waiting writer tries the lock at least this often */
    LOCK_TRIES = 20,
};

bool audit_step(audit *a, uint32_t work) {
    a->work += work;
    if (a->work <= WORK_PER_SLICE)
        return true;
    a->work = 0;
    uint32_t turn = lock_turn(a->pool);
    lock_release(a->client);
    nanosleep(&(struct timespec){.tv_nsec = PAUSE_NS}, NULL);
    a->holds_lock = false;
    for (int tries = 0; tries < LOCK_TRIES && !a->holds_lock; tries++)
        a->holds_lock = lock_acquire(a->client);
    if (!a->holds_lock)
        a->status = SHMC_BUSY;
    a->interrupted |= lock_turn(a->pool) != (turn + 1) % (1u << LOCK_TURN_BITS);
    return a->holds_lock;
}

bool audit_fail(audit *a, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(a->problem, a->problem_size, format, arguments);
    va_end(arguments);
    a->status = SHMC_DAMAGED;
    return false;
}
