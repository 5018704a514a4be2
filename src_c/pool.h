/* A process's private handles on the pool, and the helpers that every file uses. */
#ifndef SHMC_POOL_H
#define SHMC_POOL_H

#include "api/chunks.h"
#include "debug.h"
#include "layout.h"

#define LOAD(field) atomic_load_explicit(&(field), memory_order_relaxed)
#define STORE(field, value) atomic_store_explicit(&(field), (value), memory_order_relaxed)
#define ADD(field, amount) atomic_fetch_add_explicit(&(field), (amount), memory_order_relaxed)
#define SUBTRACT(field, amount) atomic_fetch_sub_explicit(&(field), (amount), memory_order_relaxed)
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

#define MILLISECOND UINT64_C(1000000)
#define SECOND (1000 * MILLISECOND)

/* One mapping. The bounds are kept here, in private memory, where a damaged file cannot change
 * them. */
struct shmc_pool {
    uint8_t *base;
    pool_header *header;
    client_slot *clients;
    namespace_slot *namespaces;
    policy_state *policy;
    fence_table *fences;
    tier_area *tier;
    index_bucket *index;
    _Atomic uint64_t *ghosts;
    entry *entries;
    uint64_t size;
    uint64_t data_offset;
    uint64_t seed;
    uint32_t namespace_count;
    uint32_t bucket_count;
    uint32_t ghost_count;
    uint32_t entry_count;
    uint32_t capacity;     /* in pages */
    uint32_t region_shift; /* a region of alloc/dirt.h has 2 to this power of pages */
    int fd;
    uint64_t device, inode; /* of the file that `fd` named when the pool was opened */
    int64_t clock_offset;
    uint64_t kernel_id;  /* a hash of the kernel's boot id, or 0 if that is unknown */
    bool on_home_kernel; /* the file is in this kernel's own memory: see api/attach.c */
    _Atomic unsigned references;
};

/* A byte of the file, locked for as long as this process's address space lives. */
typedef struct {
    void *page;
    size_t length;
} liveness_lock;

struct shmc_client {
    shmc_pool *pool;
    client_slot *slot;
    namespace_slot *ns; /* NULL for a client that only maintains the pool */
    counter_stripe *stripe;
    uint64_t id;
    uint16_t namespace_id;
    unsigned forks; /* fork_count() at the time of attaching */
    _Atomic bool retired;
    bool loads_from_tier; /* its commits are chunks that the daemon read from a tier */
    bool warms;           /* see tier/warming.c */
    liveness_lock own_lock;
    liveness_lock daemon_lock;
};

/* Fills in the addresses and bounds of a pool of this shape that is mapped at `base`. */
void pool_lay_out(shmc_pool *pool, void *base, const pool_shape *shape);
uint64_t pool_checksum(const pool_shape *shape);

/* For assertions in functions that need the writer lock. It does not say which client holds it. */
static inline bool writer_lock_is_taken(const shmc_pool *pool) {
    return LOAD(pool->header->lock) >> LOCK_TURN_BITS != 0;
}

/* Nanoseconds on a clock that all time namespaces share. */
uint64_t pool_now(const shmc_pool *pool);

/* How long a hold of `ms` lasts. 0, or anything longer, means the pin timeout. */
static inline uint64_t pool_hold_time(const shmc_pool *pool, uint32_t ms) {
    uint32_t longest = LOAD(pool->header->pin_timeout_ms);
    return (ms && ms < longest ? ms : longest) * MILLISECOND;
}

static inline uint64_t pool_deadline(const shmc_pool *pool, uint32_t ms) {
    return pool_now(pool) + pool_hold_time(pool, ms);
}

/* Is the deadline still ahead? One that is further off than any client could have set comes from
 * another boot or from damage, and counts as passed. */
static inline bool is_running(const shmc_pool *pool, uint64_t deadline, uint64_t now) {
    uint64_t longest = LOAD(pool->header->pin_timeout_ms) * MILLISECOND;
    return deadline > now && deadline - now <= longest + 3600 * SECOND;
}

/* A number out of range gives the unused entry 0, so damage cannot lead outside the file. */
static inline entry *entry_at(const shmc_pool *pool, uint32_t number) {
    return &pool->entries[number < pool->entry_count ? number : NONE];
}

static inline uint32_t entries_used(const shmc_pool *pool) {
    uint32_t used = LOAD(pool->header->entries_used);
    return MIN(used, pool->entry_count);
}

static inline namespace_slot *namespace_of(const shmc_pool *pool, const entry *e) {
    return &pool->namespaces[LOAD(e->namespace_id) & (pool->namespace_count - 1)];
}

static inline chunk_group *slab_of(const shmc_pool *pool, const entry *e) {
    return &pool->header->slabs[LOAD(e->slab) % SHMC_MAX_SLABS];
}

static inline uint32_t pages_for(uint64_t nbytes) {
    return nbytes ? (uint32_t)((nbytes + SHMC_PAGE - 1) / SHMC_PAGE) : 1;
}

static inline uint32_t pages_of(const entry *e) { return pages_for(LOAD(e->nbytes)); }

static inline void count_event(shmc_client *client, counter_id counter, uint64_t amount) {
    if (amount)
        ADD(client->slot->counters[counter], amount);
}

/* Multiplies, and folds the high half into the low. */
static inline uint64_t mix(uint64_t a, uint64_t b) {
    __uint128_t product = (__uint128_t)a * b;
    return (uint64_t)product ^ (uint64_t)(product >> 64);
}

/* Maps 32 random bits evenly onto 0 to limit - 1. */
static inline uint32_t scale(uint32_t bits, uint32_t limit) {
    return (uint32_t)((uint64_t)bits * limit >> 32);
}

/* These copy text to and from the file. Both truncate it to fit, and end it with a NUL. */
void text_store(_Atomic char *shared, const char *text, size_t size);
void text_load(char *text, const _Atomic char *shared, size_t size);

#endif
