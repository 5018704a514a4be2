/* The copy threads. The caller copies too, and waits only for helper threads that have joined its
 * job. So on a busy machine, where no helper gets a CPU, it is no slower than it would be alone. */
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
    OPEN = 1,       /* the state's lowest bit says that helpers may join the job */
    ONE_HELPER = 2, /* its other bits count the helpers that have joined */
    /* Waking a thread takes about as long as copying a megabyte. So a thread that expects more
     * work stays awake for about that long, and only then sleeps. */
    LINGER_NS = 50000,
};

static struct {
    _Atomic bool busy; /* at most one caller has the helpers; the others work alone */
    _Atomic unsigned wanted;
    _Atomic uint32_t state;
    _Atomic unsigned sleepers;
    /* These are written only by the caller that set `busy`, and only while the state is 0. */
    unsigned started, job_threads;
    copy_task *task;
    void *job;
} threads;

static uint64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

/* Returns at once if the state is no longer the one that was seen. */
static void wait_for_change(uint32_t seen) {
    threads.sleepers++;
    syscall(SYS_futex, &threads.state, FUTEX_WAIT_PRIVATE, seen, NULL, NULL, 0);
    threads.sleepers--;
}

static void wake_sleepers(void) {
    if (threads.sleepers)
        syscall(SYS_futex, &threads.state, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

/* The task returns only when no piece is left, so no further helper needs to join. */
static void work(void) {
    threads.task(threads.job, threads.job_threads);
    threads.state &= ~(uint32_t)OPEN;
}

static void *help(void *unused) {
    pthread_setname_np(pthread_self(), "shmcache-copy");
    for (uint64_t awake_until = 0;;) {
        uint32_t seen = threads.state;
        if (seen & OPEN && seen / ONE_HELPER < threads.wanted) {
            if (!atomic_compare_exchange_weak(&threads.state, &seen, seen + ONE_HELPER))
                continue;
            work();
            if ((threads.state -= ONE_HELPER) == 0)
                wake_sleepers();
        } else if (nanoseconds() < awake_until) {
            sched_yield(); /* any thread of the engine that wants this CPU gets it */
            continue;
        } else {
            wait_for_change(seen);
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
    for (pthread_t thread; threads.started < threads.wanted; threads.started++) {
        if (pthread_create(&thread, NULL, help, NULL) != 0) {
            threads.wanted = threads.started;
            break;
        }
        pthread_detach(thread);
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

void copy_threads_run(copy_task *task, void *job) {
    if (!threads.wanted || atomic_exchange(&threads.busy, true)) {
        task(job, 1);
        return;
    }
    if (threads.started < threads.wanted)
        start_helpers();
    threads.task = task;
    threads.job = job;
    threads.job_threads = threads.wanted + 1;
    threads.state = OPEN;
    wake_sleepers();
    work();
    uint64_t awake_until = nanoseconds() + LINGER_NS;
    for (uint32_t seen; (seen = threads.state) != 0;)
        if (nanoseconds() > awake_until)
            wait_for_change(seen);
    threads.busy = false;
}

/* A forked child has no helpers, and does not have the thread that may be using them. */
static void forget_helpers(void) {
    threads.busy = false;
    threads.state = 0;
    threads.sleepers = 0;
    threads.started = 0;
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, forget_helpers);
}

void shmc_set_copy_threads(unsigned count) { threads.wanted = count ? count - 1 : 0; }
