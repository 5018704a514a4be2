/* Runs a victim through one operation, an instruction at a time, under ptrace.
 *
 * crashes: wherever the pool's bytes have changed, they are copied to another file. There every
 *   client is dead, so the copy is what a kill at that instruction would have left.
 * stalls: a rival acts while the victim stands still. The victim then forks, its twin finishes
 *   the operation, and the pool is checked and put back. The twin holds no proof of life of its
 *   own, but the victim's stands for it.
 *
 * `all-stalls` tries every rival at every step. `stalls` is quicker: it skips the later rounds of
 * a loop that writes nothing, and between two writes of a writer the rivals take turns.
 *
 * usage: stepper SCENARIO crashes|stalls|all-stalls */
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "stepping.h"

typedef enum { CRASHES, STALLS, ALL_STALLS } mode;

enum { MAX_STEPS = 2000000, MAX_HALF_DONE = 256, VISITS = 1 << 16, NO_PTRACE = 77 };

static shmc_pool *pool, *copy;
static size_t watched; /* the file up to the end of the capacity */
static user rival;
static struct {
    uint64_t steps, states, recovery_steps, recovery_states;
} totals;

/* ---- The victim ---- */

static volatile struct {
    bool finished, pin_expired;
} *report;
static volatile bool is_twin;

static void fork_twin(int signal) {
    (void)signal;
    /* The raw call, so that the pool's code does not learn of the fork. */
    is_twin = syscall(SYS_clone, CLONE_PARENT | SIGCHLD, 0, 0, 0, 0) == 0;
}

static pid_t start_victim(const scenario *s, bool traced) {
    report->finished = false;
    pid_t pid = fork();
    REQUIRE(pid >= 0);
    if (pid)
        return pid;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    user victim;
    REQUIRE(join(&victim, pool, "main", 1) == SHMC_OK);
    before_act(&victim, s);
    signal(SIGUSR1, fork_twin);
    if (traced && (ptrace(PTRACE_TRACEME, 0, 0, 0) != 0 || kill(getpid(), SIGSTOP) != 0))
        _exit(NO_PTRACE);
    s->act(&victim);
    report->finished = true;
    report->pin_expired = after_act(&victim);
    _exit(0);
}

static void resume(pid_t victim, enum __ptrace_request how, long signal, int expected_stop) {
    int status;
    REQUIRE(ptrace(how, victim, 0, signal) == 0 && waitpid(victim, &status, 0) == victim);
    REQUIRE(WIFSTOPPED(status) && WSTOPSIG(status) == expected_stop);
}

static uint64_t next_instruction(pid_t victim) {
    struct __ptrace_syscall_info info;
    REQUIRE(ptrace(PTRACE_GET_SYSCALL_INFO, victim, sizeof info, &info) > 0);
    return info.instruction_pointer;
}

static void require_clean_exit(pid_t pid) {
    int status;
    REQUIRE(waitpid(pid, &status, 0) > 0 && status == 0);
}

static void finish_in_twin(pid_t victim) {
    uint64_t instruction = next_instruction(victim);
    REQUIRE(kill(victim, SIGUSR1) == 0);
    resume(victim, PTRACE_SYSCALL, 0, SIGUSR1);
    /* In and out of clone, and then of sigreturn. */
    for (int stop = 0; stop < 4; stop++)
        resume(victim, PTRACE_SYSCALL, stop ? 0 : SIGUSR1, SIGTRAP);
    REQUIRE(next_instruction(victim) == instruction);
    require_clean_exit(-1);
    report->finished = false;
}

/* ---- States of the pool ---- */

typedef struct {
    virtual_time time;
    uint8_t bytes[];
} state;

static state *save(state *into) {
    if (!into) /* shared, which a fork has no page tables to copy for */
        into = shared_memory(sizeof *into + watched);
    into->time = *timeline;
    memcpy(into->bytes, pool->base, watched);
    return into;
}

static void discard(state *s) { munmap(s, sizeof *s + watched); }

static void restore(const state *from, shmc_pool *to) {
    *timeline = from->time;
    memcpy(to->base, from->bytes, watched);
}

static state *half_done[MAX_HALF_DONE];
static size_t half_done_count;

static void crash_here(const scenario *s, const state *here, const key_set *kept) {
    restore(here, copy);
    recover_by_storing(copy, s->key, kept);
    restore(here, copy);
    recover_by_sweeping(copy, s, kept);
    *timeline = here->time;
    totals.states++;
}

static void stall_here(const scenario *s, const state *here, const key_set *kept, pid_t victim,
                       bool has_written, bool all_rivals) {
    static size_t turn;
    size_t length = strlen(context), first = all_rivals ? 0 : turn++ % RIVALS;
    for (size_t i = first; i < (all_rivals ? RIVALS : first + 1); i++) {
        snprintf(context + length, sizeof context - length, ", rival %s", RIVAL_PLANS[i].name);
        stall moment = {&rival, s->key, has_written, false};
        if (!i)
            require_reads_go_on(&rival, kept);
        RIVAL_PLANS[i].meanwhile(&moment);
        finish_in_twin(victim);
        moment.victim_pin_expired = report->pin_expired;
        require_sound(&rival);
        RIVAL_PLANS[i].afterwards(&moment);
        require_all_comes_back(&rival);
        restore(here, pool);
        totals.states++;
    }
}

/* The keys that are there both before the operation and after it. */
static key_set rehearse(const scenario *s) {
    state *start = save(NULL);
    key_set kept = keys_present(&rival);
    require_clean_exit(start_victim(s, false));
    key_set after = keys_present(&rival);
    for (size_t size = 0; size < SIZES_USED; size++)
        for (size_t number = 0; number < NUMBERS; number++)
            kept.has[size][number] &= after.has[size][number] && !(s->moves && number % 3 == 1);
    restore(start, pool);
    discard(start);
    return kept;
}

static bool is_first_visit(uint64_t instruction, uint64_t change) {
    static struct {
        uint64_t instruction, change;
    } visits[VISITS];
    size_t i = instruction % VISITS;
    bool first = visits[i].instruction != instruction || visits[i].change != change;
    visits[i].instruction = instruction;
    visits[i].change = change;
    return first;
}

static void step_through(const scenario *s, mode how) {
    static uint64_t changes;
    key_set kept = rehearse(s);
    pid_t victim = start_victim(s, true);
    int status;
    REQUIRE(waitpid(victim, &status, 0) == victim);
    if (WIFEXITED(status))
        exit(WEXITSTATUS(status));

    state *here = save(NULL);
    uint64_t changes_before = ++changes;
    for (uint64_t step = 0; !report->finished; step++, totals.steps++) {
        REQUIRE(step < MAX_STEPS);
        snprintf(context, sizeof context, "%s, after %lu instructions", s->name, step);
        bool changed = memcmp(here->bytes, pool->base, watched) != 0;
        if (changed) {
            save(here);
            changes++;
        }
        here->time = *timeline;
        if (changed && s->step_recovery &&
            (LOAD(pool->header->journal_count) || LOAD(pool->header->removing)) &&
            half_done_count < MAX_HALF_DONE)
            half_done[half_done_count++] = save(NULL);
        if (how == CRASHES && (changed || !step))
            crash_here(s, here, &kept);
        if (how == ALL_STALLS ||
            (how == STALLS && is_first_visit(next_instruction(victim), changes)))
            stall_here(s, here, &kept, victim, changes > changes_before,
                       how == ALL_STALLS || changed || s->reads_only);
        resume(victim, PTRACE_SINGLESTEP, 0, SIGTRAP);
    }
    REQUIRE(ptrace(PTRACE_DETACH, victim, 0, 0) == 0);
    require_clean_exit(victim);
    require_all_comes_back(&rival);
    discard(here);
}

/* Each half-done state becomes the pool, its author is dead, and a new victim recovers it. */
static void step_recoveries(mode how) {
    uint64_t steps = totals.steps, states = totals.states;
    size_t stride = how == CRASHES ? 1 : 25;
    for (size_t i = 0; i < half_done_count; i += stride) {
        restore(half_done[i], pool);
        /* As if somebody had waited for it already, which spares stepping the same spin again. */
        if (i)
            STORE(pool->header->stuck_lock, LOAD(pool->header->lock));
        step_through(&RECOVERY, how);
    }
    totals.recovery_steps = totals.steps - steps;
    totals.recovery_states = totals.states - states;
}

/* Tracer and victim take turns, which is much faster on one CPU. */
static void stay_on_this_cpu(void) {
    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    CPU_SET((size_t)sched_getcpu(), &cpus);
    sched_setaffinity(0, sizeof cpus, &cpus);
}

int main(int argc, char **argv) {
    REQUIRE(argc == 3);
    const scenario *s = find_scenario(argv[1]);
    mode how = !strcmp(argv[2], "crashes")  ? CRASHES
               : !strcmp(argv[2], "stalls") ? STALLS
                                            : ALL_STALLS;
    stay_on_this_cpu();
    report = shared_memory(sizeof *report);
    pool = new_pool(PAGES, TIMEOUT_MS);
    copy = new_pool(PAGES, TIMEOUT_MS);
    watched = pool->data_offset + PAGES * SHMC_PAGE;
    REQUIRE(join(&rival, pool, "main", 0) == SHMC_OK);

    s->set_up(&rival);
    if (!s->learns)
        pool->policy->stores_since_learning = 0;
    step_through(s, how);
    step_recoveries(how);
    for (size_t at = watched; at < POOL_BYTES; at++)
        REQUIRE(!pool->base[at]);
    printf("{\"steps\": %lu, \"states\": %lu, \"recovery_steps\": %lu, \"recovery_states\": %lu}\n",
           totals.steps, totals.states, totals.recovery_steps, totals.recovery_states);
    return 0;
}
