/* Every crash point and every stall point. stepper.c says how. */
#ifndef STEPPING_H
#define STEPPING_H

#include "harness.h"

enum {
    PAGES = 12,
    TIMEOUT_MS = 30000,
    SHORT_MS = 1000,
    SIZES_USED = 3, /* keys are of 1 to 3 pages, and numbered from 0 to NUMBERS - 1 */
    NUMBERS = 32,
    FIRST_RIVAL_NUMBER = 20,
    TENANT = SHMC_FIRST_TENANT,
};

/* ---- Time passes only when told to, or by a sleep (virtual_time.c) ---- */

typedef struct {
    uint64_t now, sleeps;
} virtual_time;

extern virtual_time *timeline; /* shared by all processes */
static inline void pass_timeouts(void) { timeline->now += 2 * TIMEOUT_MS * MILLISECOND; }

/* ---- What the victim does (scenarios.c) ---- */

typedef struct {
    const char *name;
    void (*set_up)(user *); /* fills the pool */
    void (*act)(user *);    /* the part that is stepped */
    test_key key;           /* the key that it is about */
    bool reads_only;        /* it is short, and takes no lock */
    bool learns;            /* the policy's lesson is long, so the others put it off */
    bool moves;             /* it moves a leased chunk, which misses meanwhile */
    bool erases;            /* erasure is due from the start */
    bool step_recovery;     /* also step the recovery from each half-done state that it leaves */
} scenario;

const scenario *find_scenario(const char *name);
extern const scenario RECOVERY;
/* In the victim, around the stepped part. The second fails on a wrong byte, and tells whether a
 * pin expired. */
void before_act(user *victim, const scenario *s);
bool after_act(user *victim);

/* ---- What others do about it (survivors.c) ---- */

typedef struct {
    bool has[SIZES_USED][NUMBERS];
} key_set;

key_set keys_present(user *u);
/* `copy` is the pool as a dead victim left it. `kept` are the keys that it had no business with. */
void recover_by_storing(shmc_pool *copy, test_key key, const key_set *kept);
void recover_by_sweeping(shmc_pool *copy, const scenario *s, const key_set *kept);

typedef struct {
    user *rival;
    test_key key;
    bool victim_has_written; /* before it stalled */
    bool victim_pin_expired; /* after it resumed */
} stall;

typedef struct {
    const char *name;
    void (*meanwhile)(const stall *);
    void (*afterwards)(const stall *);
} rival_plan;

enum { RIVALS = 5 };
extern const rival_plan RIVAL_PLANS[RIVALS];
/* Both hold for every plan. */
void require_reads_go_on(user *rival, const key_set *kept);
void require_all_comes_back(user *u);

#endif
