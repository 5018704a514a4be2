/* The copy threads. The caller works too, and waits only for a helper that has joined in. So a
 * busy machine, where no helper gets a CPU, leaves it no slower than it would be alone. */
#include "copy/threads.h"

#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "shmcache.h"

enum {
    OPEN = 1,       /* the door's lowest bit: helpers may join */
    ONE_HELPER = 2, /* its other bits count those who have */
    /* Waking a thread takes about as long as copying a megabyte. So one that expects more stays
     * awake for about that long, and only then sleeps. */
    LINGER_NS = 50000,
};

static struct {
    _Atomic bool busy; /* at most one caller has the helpers; the others work alone */
    _Atomic unsigned wanted;
    _Atomic uint32_t door;
    _Atomic unsigned sleepers;
    /* Written only by the caller that has busy, and only while the door is 0. */
    unsigned started, threads;
    copy_task *task;
    void *job;
} crew;

static uint64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

/* Returns at once if the door is no longer as it was seen. */
static void sleep_at_door(uint32_t seen) {
    crew.sleepers++;
    syscall(SYS_futex, &crew.door, FUTEX_WAIT_PRIVATE, seen, NULL, NULL, 0);
    crew.sleepers--;
}

static void wake_sleepers(void) {
    if (crew.sleepers)
        syscall(SYS_futex, &crew.door, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

/* Whoever has run the task has found no piece left, and so shuts the door. */
static void work(void) {
    crew.task(crew.job, crew.threads);
    crew.door &= ~(uint32_t)OPEN;
}

static void *help(void *unused) {
    pthread_setname_np(pthread_self(), "shmcache-copy");
    for (uint64_t awake_until = 0;;) {
        uint32_t seen = crew.door;
        if (seen & OPEN && seen / ONE_HELPER < crew.wanted) {
            if (!atomic_compare_exchange_weak(&crew.door, &seen, seen + ONE_HELPER))
                continue;
            work();
            if ((crew.door -= ONE_HELPER) == 0)
                wake_sleepers();
        } else if (nanoseconds() < awake_until) {
            sched_yield(); /* any thread of the engine that wants this CPU gets it */
            continue;
        } else {
            sleep_at_door(seen);
        }
        awake_until = nanoseconds() + LINGER_NS;
    }
    return unused;
}

static void start_helpers(void) {
    /* Signals are for the application's own threads. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (pthread_t thread; crew.started < crew.wanted; crew.started++) {
        if (pthread_create(&thread, NULL, help, NULL) != 0) {
            crew.wanted = crew.started;
            break;
        }
        pthread_detach(thread);
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

void copy_threads_run(copy_task *task, void *job) {
    if (!crew.wanted || atomic_exchange(&crew.busy, true)) {
        task(job, 1);
        return;
    }
    if (crew.started < crew.wanted)
        start_helpers();
    crew.task = task;
    crew.job = job;
    crew.threads = crew.wanted + 1;
    crew.door = OPEN;
    wake_sleepers();
    work();
    uint64_t awake_until = nanoseconds() + LINGER_NS;
    for (uint32_t seen; (seen = crew.door) != 0;)
        if (nanoseconds() > awake_until)
            sleep_at_door(seen);
    crew.busy = false;
}

/* A child has none of the helpers, nor the thread that may have busy them. */
static void forget_helpers(void) {
    crew.busy = false;
    crew.door = 0;
    crew.sleepers = 0;
    crew.started = 0;
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, forget_helpers);
}

void shmc_set_copy_threads(unsigned count) { crew.wanted = count ? count - 1 : 0; }
