/* The kill storm. Clients and the daemon are killed and stopped at random, and some blows are
 * aimed at the writer lock's holder and at those who wait for it. Each client is PID 1 of its own
 * PID and network namespaces, as in a container. Only this process's own children are signalled,
 * and only before they are reaped, so a PID never names a stranger.
 *
 * usage: storm KILLS POOL_FILE DAEMON_COMMAND... */
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "sync/liveness.h"
#include "workload.h"

enum { CLIENTS = 5, KILLS_PER_LULL = 100, PATIENCE_SECONDS = 120, NO_NAMESPACES = 77 };

typedef struct {
    progress done;
    _Atomic uint64_t id;
    _Atomic bool waiting;
    pid_t pid;
    uint64_t stopped_until; /* 0 while it runs */
} client;

static client *clients, *myself;
static shmc_pool *pool;
static char **daemon_command;
static pid_t daemon_pid;
static uint64_t seed;
static struct {
    uint64_t kills, holders, waiters, daemons, stops;
} blows;

static uint64_t pick(uint64_t limit) { return random_below(&seed, limit); }

/* In the pool's code, only a wait for the writer lock sleeps. */
int nanosleep(const struct timespec *wanted, struct timespec *left) {
    if (myself)
        myself->waiting = true;
    int status = clock_nanosleep(CLOCK_MONOTONIC, 0, wanted, left);
    if (myself)
        myself->waiting = false;
    return status ? -1 : 0;
}

#define AWAIT(condition)                                                                           \
    for (time_t give_up = time(NULL) + PATIENCE_SECONDS; !(condition); usleep(1000))               \
    time(NULL) < give_up ? (void)0 : fail(__FILE__, __LINE__, "a hang before " #condition)

/* ---- The children ---- */

static void *work(void *argument) {
    client *c = myself = argument;
    worker w = {.pool = open_pool(pool->fd), .done = &c->done, .leaks = true, .dawdles = true};
    while (!worker_start(&w, seed))
        usleep(1000);
    for (;;) {
        c->id = w.user.client->id;
        worker_act(&w);
    }
    return NULL;
}

/* The thread that a raw clone leaves has no will (see sync/robust_futex.c), and a new one has. The
 * storm uses both, so that the lock is taken over on either proof of death. */
static void be_a_client(client *c) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    REQUIRE(getpid() == 1);
    pthread_t thread;
    if (pick(4) == 0)
        work(c);
    REQUIRE(pthread_create(&thread, NULL, work, c) == 0);
    for (;;)
        pause();
}

static void start_client(client *c) {
    long flags = CLONE_NEWPID | CLONE_NEWNET | SIGCHLD;
    c->id = c->stopped_until = c->waiting = 0;
    pick(2);
    long pid = syscall(SYS_clone, flags, 0, 0, 0, 0);
    if (pid < 0)
        pid = syscall(SYS_clone, flags | CLONE_NEWUSER, 0, 0, 0, 0);
    if (!pid)
        be_a_client(c);
    if (pid < 0 && !blows.kills)
        exit(NO_NAMESPACES);
    REQUIRE(pid > 0);
    c->pid = (pid_t)pid;
}

static void start_daemon(void) {
    REQUIRE((daemon_pid = fork()) >= 0);
    if (daemon_pid)
        return;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    dup2(open("/dev/null", O_WRONLY), STDOUT_FILENO);
    execv(daemon_command[0], daemon_command);
    _exit(127);
}

/* A child that found a wrong byte has exited by itself, and that shows here. */
static void kill_child(pid_t pid) {
    int status;
    REQUIRE(kill(pid, SIGKILL) == 0 && waitpid(pid, &status, 0) == pid);
    REQUIRE(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
}

static void stop_child(pid_t pid) {
    int status;
    REQUIRE(kill(pid, SIGSTOP) == 0 && waitpid(pid, &status, WUNTRACED) == pid);
    REQUIRE(WIFSTOPPED(status));
}

/* ---- The blows ---- */

static bool holds_lock(const client *c) { return c->id && lock_holder(pool) == c->id; }

/* For up to three pin timeouts. */
static void stop_client(client *c) {
    if (c->stopped_until)
        return;
    stop_child(c->pid);
    uint64_t timeout = LOAD(pool->header->pin_timeout_ms) * MILLISECOND;
    c->stopped_until = pool_now(pool) + pick(3 * timeout);
    blows.stops++;
}

static void resume_client(client *c) {
    if (c->stopped_until)
        REQUIRE(kill(c->pid, SIGCONT) == 0);
    c->stopped_until = 0;
}

static void kill_client(client *c) {
    blows.holders += c->stopped_until && holds_lock(c);
    kill_child(c->pid);
    blows.waiters += c->waiting;
    blows.kills++;
    start_client(c);
}

/* The death of a waiter must not move the lock, though the two have the same PID. */
static void strike_at_the_lock(void) {
    client *holder = NULL;
    for (size_t i = 0; i < CLIENTS; i++)
        if (holds_lock(&clients[i]))
            holder = &clients[i];
    if (!holder)
        return;
    stop_client(holder);
    if (!holds_lock(holder)) {
        resume_client(holder);
        return;
    }
    uint64_t word = atomic_load(&pool->header->lock);
    usleep(500);
    client *other = &clients[pick(CLIENTS)];
    if (other->waiting && other != holder) {
        kill_client(other);
        usleep(1000);
    }
    REQUIRE(atomic_load(&pool->header->lock) == word);
    if (pick(8))
        kill_client(holder);
}

static void strike(void) {
    client *c = &clients[pick(CLIENTS)];
    uint64_t choice = pick(10);
    if (choice < 4)
        strike_at_the_lock();
    else if (choice < 5)
        stop_client(c);
    else if (choice < 8 && (!c->stopped_until || !pick(20)))
        kill_client(c);
    usleep((useconds_t)pick(2000));
    for (size_t i = 0; i < CLIENTS; i++)
        if (clients[i].stopped_until < pool_now(pool))
            resume_client(&clients[i]);
}

/* Everyone must get going again. Then the daemon gets its turn. */
static void lull(user *observer) {
    REQUIRE(kill(daemon_pid, SIGCONT) == 0);
    for (size_t i = 0; i < CLIENTS; i++)
        resume_client(&clients[i]);
    for (size_t i = 0; i < CLIENTS; i++) {
        uint64_t stores = clients[i].done.stores, reads = clients[i].done.reads;
        AWAIT(clients[i].done.stores > stores && clients[i].done.reads > reads);
    }
    char problem[200];
    int status;
    AWAIT((status = shmc_check(observer->client, problem, sizeof problem)) != SHMC_BUSY);
    if (status != SHMC_OK)
        fail(__FILE__, __LINE__, problem);

    if (!stats_of(pool)->daemon_alive)
        return; /* still starting */
    if (blows.daemons % 4 == 3 && pick(2)) {
        stop_child(daemon_pid);
        blows.stops++;
        return;
    }
    kill_child(daemon_pid);
    blows.daemons++;
    start_daemon();
}

static bool only_the_living_have_slots(void) {
    for (size_t i = 0; i < SHMC_MAX_CLIENTS; i++) {
        uint64_t id = LOAD(pool->clients[i].id);
        if (id && !client_is_alive(pool, id))
            return false;
    }
    return true;
}

/* The daemon alone must bring back all that the dead held. */
static void require_nothing_leaked(user *observer) {
    for (size_t i = 0; i < CLIENTS; i++)
        kill_child(clients[i].pid);
    REQUIRE(kill(daemon_pid, SIGCONT) == 0);
    AWAIT(stats_of(pool)->daemon_alive);
    AWAIT(!stats_of(pool)->writing_bytes && !stats_of(pool)->pinned_bytes);
    AWAIT(only_the_living_have_slots());
    kill_child(daemon_pid);
    require_sound(observer);
    require_no_byte_is_lost(observer);
}

int main(int argc, char **argv) {
    REQUIRE(argc >= 4);
    uint64_t kills = strtoull(argv[1], NULL, 10);
    seed = (uint64_t)time(NULL);
    pool = open_pool(open(argv[2], O_RDWR | O_CLOEXEC));
    daemon_command = argv + 3;
    clients = shared_memory(CLIENTS * sizeof *clients);
    user observer;
    REQUIRE(join(&observer, pool, "observer", 0) == SHMC_OK);
    start_daemon();
    AWAIT(stats_of(pool)->daemon_alive);
    for (size_t i = 0; i < CLIENTS; i++)
        start_client(&clients[i]);

    for (uint64_t next_lull = KILLS_PER_LULL; blows.kills < kills; next_lull += KILLS_PER_LULL) {
        while (blows.kills < MIN(next_lull, kills))
            strike();
        lull(&observer);
    }
    require_nothing_leaked(&observer);

    uint64_t reads = 0, expired = 0;
    for (size_t i = 0; i < CLIENTS; i++) {
        reads += clients[i].done.reads;
        expired += clients[i].done.expired;
    }
    const shmc_stats *stats = stats_of(pool);
    printf("{\"kills\": %lu, \"holders_killed\": %lu, \"waiters_killed\": %lu, "
           "\"daemons_killed\": %lu, \"stops\": %lu, \"stores\": %lu, \"evictions\": %lu, "
           "\"verified_reads\": %lu, \"late_readers_told\": %lu}\n",
           blows.kills, blows.holders, blows.waiters, blows.daemons, blows.stops,
           stats->counters.stores, stats->evictions, reads, expired);
    return 0;
}
