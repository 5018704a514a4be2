/* The pool: immutable chunks in one shared-memory file, used by many processes at once.
 *
 * Any process may be killed or stopped at any instruction. Five rules make that safe, and
 * comments cite them by number:
 *
 *   1. Only the generation makes a read safe. Counts, deadlines and leases just steer eviction.
 *   2. No process decrements a count for another.
 *   3. Nothing that a live process may still write to is taken from it: not the lock, not a
 *      reservation.
 *   4. Each structural change is one small redo record that anyone can finish.
 *   5. The daemon is an ordinary client that also creates the file.
 *
 * Read on in this order: layout.h, table/entry.h (which explains the lock-free protocol),
 * api/read.c, sync/lock.c, sync/journal.h, api/store.c and table/chunk.c. No file calls back into a
 * file that calls it. Every function here is thread-safe. The build hands this file to cffi
 * without its preprocessor lines, so constants are enums. */
#ifndef SHMCACHE_H
#define SHMCACHE_H

#include <stddef.h>
#include <stdint.h>

enum {
    SHMC_FORMAT_VERSION = 1,
    SHMC_PAGE = 4096,
    SHMC_MAX_CHUNK = 1073741824,
    SHMC_MAX_CLIENTS = 1024,
    SHMC_MAX_NAMESPACES = 1024,
    SHMC_MAX_SLABS = 64,
    SHMC_MAX_QUOTAS = 32,
    SHMC_CLIENT_NAME = 64, /* the three text sizes count the final NUL */
    SHMC_NAMESPACE_NAME = 256,
    SHMC_NAMESPACE_DESCRIPTION = 2048,
    SHMC_LABEL = 40,
    SHMC_LABEL_DTYPE = 16,
    SHMC_KEY = 32,
    SHMC_DIGEST = 255,
    SHMC_AGE_BUCKETS = 32,
    SHMC_RECENT_CLEARS = 8,
    SHMC_TENANT_BITS = 46,
    SHMC_UNKNOWN_AGE = 1, /* as a `computed_ms`, it is older than any limit */
    SHMC_ANY_EPOCH = -1
};

/* Outcomes are zero or more; errors are negative. */
enum {
    SHMC_OK = 0,
    SHMC_EXISTS = 1,
    SHMC_FULL = 2,
    SHMC_BUSY = 3,
    SHMC_QUOTA = 4,
    SHMC_NO_PARENT = 5,
    SHMC_MISS = 6,
    SHMC_EXPIRED = 7,
    SHMC_DECLINED = 8, /* an engine's save is worth less than what it would evict */
    SHMC_PARTLY_CHECKED = 30,
    SHMC_MORE = 31, /* a pass is not over */

    SHMC_SYSTEM = -1, /* see errno */
    SHMC_CLOSED = -2,
    SHMC_FORKED = -3,
    SHMC_BAD_KEY = -4,
    SHMC_MISMATCH = -5, /* the destination's size or dtype is not the chunk's */
    SHMC_NO_SLOT = -6,  /* the table of clients is full */
    SHMC_NO_NAMESPACE = -7,
    SHMC_UNFINISHED = -8, /* the file is empty, or its creator has not finished */
    SHMC_NOT_A_POOL = -9,
    SHMC_BAD_VERSION = -10,
    SHMC_BAD_SIZE = -11,
    SHMC_DAMAGED = -12,
    SHMC_OTHER_KERNEL = -30 /* this process cannot see the file locks of the other clients */
};

typedef struct shmc_pool shmc_pool;     /* one mapping of the file */
typedef struct shmc_client shmc_client; /* one attachment, in one namespace */

/* A key is 1 to SHMC_KEY bytes, or the SHMC_KEY-byte digest of a longer one, whose length is
 * then given as SHMC_DIGEST. Calls on one key take (bytes, length). Calls on a prefix take an
 * array of these. `bytes` has one byte to spare, so that a key that was cut to fit has a length of
 * 33, and is refused with SHMC_BAD_KEY. */
typedef struct {
    uint8_t length;
    uint8_t bytes[33];
} shmc_key;

typedef struct {
    uint64_t address;
    uint64_t length;
} shmc_span;

/* The caller's side of a copy. `data` is nbytes in a row or, if span_count is not zero, that
 * many shmc_span whose lengths add up to nbytes. `label` is NULL or SHMC_LABEL bytes, kept with
 * the chunk. Its first SHMC_LABEL_DTYPE bytes name a dtype, which a read must match unless
 * either side's is empty. */
typedef struct {
    const void *data;
    size_t nbytes;
    size_t span_count;
    const char *label;
} shmc_value;

/* Whose a chunk is, and how old. It keeps both wherever it goes. */
typedef struct {
    uint64_t tenant;      /* a hash of SHMC_TENANT_BITS bits, or 0 for none */
    uint64_t computed_ms; /* since 1970; a store takes 0 for the present */
} shmc_origin;

/* A pin or a reservation: `nbytes` at `offset` in the file. */
typedef struct {
    uint64_t offset;
    uint64_t nbytes;
    uint64_t word;
    uint32_t entry;
    uint32_t timeout_ms;
    char label[40];
    uint64_t tenant; /* of a reservation, with the epoch that it was made in */
    int64_t epoch;
} shmc_hold;

/* ---- The file (pool.c, api/format.c) ---- */

typedef struct {
    uint64_t size;
    uint64_t min_chunk;
    uint64_t capacity_limit; /* 0, or leave all capacity beyond this many bytes unused */
    uint64_t huge_page_bytes;
    uint64_t seed;
    uint32_t pin_timeout_ms;
} shmc_config;

/* Marks an empty file as an unfinished pool, so that no other file is ever overwritten. */
int shmc_begin(int fd);
/* Makes a pool in `base`, a mapping of the whole file. The magic number is written last. */
void shmc_format(void *base, const shmc_config *config);
/* Maps the pool and keeps a descriptor of its own. `found` gets the version or the size that
 * the header claims, for SHMC_BAD_VERSION and SHMC_BAD_SIZE. */
int shmc_open(int fd, shmc_pool **pool, uint64_t *found);
/* The mapping stays until its last client has detached. */
void shmc_close(shmc_pool *pool);
void *shmc_base(const shmc_pool *pool);
uint64_t shmc_size(const shmc_pool *pool);
/* Returns a number that differs for every pool ever made. */
uint64_t shmc_id(const shmc_pool *pool);
void shmc_set_pin_timeout(shmc_pool *pool, uint32_t ms);

/* ---- Clients and namespaces (api/attach.c, api/namespace.c, api/clear.c) ---- */

/* With a NULL namespace the client may only maintain the pool, and stats list it only once
 * it has called shmc_note_device. */
int shmc_attach(shmc_pool *pool, const char *namespace_name, const char *name,
                shmc_client **client);
/* Refuses new work. What is under way, and pins already held, may still finish. */
void shmc_retire(shmc_client *client);
/* Frees the client. No call on it may be running. */
void shmc_detach(shmc_client *client);
/* Returns SHMC_OK, SHMC_CLOSED or SHMC_FORKED. */
int shmc_usable(const shmc_client *client);
/* Makes this client the daemon until it detaches or dies; SHMC_EXISTS if there is one. */
int shmc_claim_daemon(shmc_client *client);

/* The low 32 bits count the namespace's clears, and the others the pool's purges of tenants. */
int64_t shmc_epoch(const shmc_client *client);
/* Empties the client's namespace, or all of them if it has none. Takes no lock. */
int shmc_clear(shmc_client *client);
/* Like shmc_clear, and records `reason` beside who asked. Unless `name` is NULL, it empties the
 * namespace of that name instead, which the pool need not know: the tiers may still hold it. */
int shmc_clear_for(shmc_client *client, const char *name, const char *reason);
int shmc_describe(shmc_client *client, const char *description);
/* Copies the name and the description of the first namespace from `position` on that has one.
 * Returns the position after it, or 0 if there is none. */
uint32_t shmc_next_description(const shmc_pool *pool, uint32_t position, char name[256],
                               char description[2048]);

typedef struct {
    uint64_t bytes;
    char pattern[256];
} shmc_quota;

/* Replaces the quotas. A namespace gets the first whose glob matches its name. */
int shmc_set_quotas(shmc_client *client, const shmc_quota *quotas, size_t count);
/* Copies the quotas, at most SHMC_MAX_QUOTAS, and returns how many. */
size_t shmc_read_quotas(const shmc_client *client, shmc_quota *quotas);
/* Chooses one namespace's quota again. Those whose bits are set count as matching its name. */
void shmc_apply_quotas(shmc_client *client, const char *name, uint32_t also_matching);

/* ---- What engines report (api/reports.c) ---- */

/* Records the client's device registrations and its copy method, of up to 8 ASCII bytes. Any
 * method but "host" also records that DMA may briefly outlive the client. */
int shmc_note_device(shmc_client *client, uint64_t registered_bytes, uint64_t failures,
                     const char *method);

/* Prompt tokens that an engine's own cache missed: those that the pool served, and the rest by the
 * reason that it did not. The last field is the time that computing the served ones would take. */
typedef struct {
    uint64_t served, never_seen, evicted, too_short, skipped, too_late;
    uint64_t declined, elsewhere, incomplete, not_kept, saved_microseconds;
} shmc_tokens;

int shmc_report_tokens(shmc_client *client, const shmc_tokens *tokens);
/* Records an engine's prefill time for one token in its namespace, unless that is given as 0.
 * Returns the last time that was recorded there, or 0, or an error. */
int64_t shmc_share_speed(shmc_client *client, uint32_t nanoseconds);
/* Remembers for a while that a request had these keys, whether or not they are stored. */
int shmc_note_seen(shmc_client *client, const char *keys, size_t count);
/* Returns one more than the position of the last key that is remembered so, or 0, or an error. */
int64_t shmc_find_last_seen(shmc_client *client, const char *keys, size_t count);
/* Given the keys of a prefix from its first miss on, returns how many leading ones missed because
 * of a recent eviction, or an error. It changes nothing. `keys` is an array of shmc_key. */
int64_t shmc_count_evicted(shmc_client *client, const char *keys, size_t count);

/* ---- Copying (copy/copy.c, copy/kernels.c) ---- */

/* How many threads of this process share a large copy, the caller included. */
void shmc_set_copy_threads(unsigned count);
/* Forces "avx512", "avx2" or "portable" on copies of every size; NULL restores the choice at
 * run time. SHMC_MISS if this CPU lacks the loop. */
int shmc_force_copy_loop(const char *name);

/* ---- Erasure (api/erase.c, which says in which order to call these) ---- */

/* May the pool hold bytes that were cleared or deleted? */
int shmc_erasure_is_due(const shmc_pool *pool);
/* Does a daemon run that sees to it? Those before version 0.3 do not. */
int shmc_daemon_erases(const shmc_pool *pool);
/* Has the bytes that evicted chunks have left erased too. */
void shmc_request_erasure(shmc_pool *pool);
uint64_t shmc_erasure_demand(const shmc_pool *pool);
int shmc_erase_begin(shmc_client *client, uint64_t demand);
/* Zeroes up to `slices` slices. Returns SHMC_OK at the end of the pass, and SHMC_MORE before it.
 * `*hint` is 0 at first, and then helps the next call to find its place. */
int shmc_erase(shmc_client *client, uint32_t *hint, uint32_t slices);

/* ---- Maintenance (api/sweep.c, api/check.c, api/stats.c) ---- */

/* Visits up to `count` entries from `*cursor`: expires leaked pins and reservations, and frees
 * what is cleared, deleted or left by the dead. `*cursor` is 0 at the start and end of a pass. */
int shmc_sweep(shmc_client *client, uint32_t *cursor, uint32_t count);
/* Verifies every invariant, holding the writer lock for about a millisecond at a time. SHMC_DAMAGED
 * comes with a `problem`. SHMC_PARTLY_CHECKED means that no fault was found, but that other writers
 * changed the pool meanwhile, so its totals could not be verified. */
int shmc_check(shmc_client *client, char *problem, size_t size);

typedef struct {
    uint64_t lookup_hits, lookup_misses, read_hits, read_misses, recently_evicted_misses;
    uint64_t stores, full, busy, quota, no_parent;
} shmc_counters;

typedef struct {
    uint64_t id, pid, pins, writing_bytes, device_registered_bytes, device_failures;
    int32_t namespace_id; /* its position in `namespaces`, or -1 if it has none */
    char name[64];
    char copy_method[8]; /* padded with NULs */
} shmc_client_stats;

typedef struct {
    uint64_t chunks, bytes, hits, misses, quota_bytes, disk_chunks, disk_bytes;
    shmc_tokens tokens;
    char name[256];          /* empty for an unused position */
    const char *description; /* in the pool, so it may be torn and lack its NUL */
} shmc_namespace_stats;

typedef struct {
    uint64_t chunk_bytes, chunks, bytes; /* chunk_bytes is 0 for the class of mixed sizes */
} shmc_slab_stats;

typedef struct {
    uint64_t serial, unix_time, pid; /* serial is 0 for an unused or half-written record */
    char client[48], reason[64], namespace_name[128];
} shmc_clear_stats;

typedef struct {
    uint64_t bytes, namespaces; /* how many its pattern matches */
    char pattern[256];
} shmc_quota_stats;

typedef struct {
    uint64_t size_bytes, capacity_bytes, huge_page_bytes, min_chunk_bytes, pin_timeout_ms;
    uint64_t evictable_bytes, pinned_bytes, writing_bytes, unerased_bytes;
    uint64_t chunks, evictions, expired_pins, dead_clients, daemon_alive;
    uint64_t eviction_ages[32]; /* bucket b: stored under 2^b seconds before its eviction */
    shmc_counters counters;
    shmc_tokens tokens;
    uint64_t clears;
    shmc_clear_stats recent_clears[8];
    uint32_t quota_count;
    shmc_quota_stats quotas[32];
    uint32_t client_count, namespace_count;
    shmc_client_stats clients[1024];
    shmc_namespace_stats namespaces[1024];
    shmc_slab_stats slabs[64];
} shmc_stats;

/* Needs no client, takes no lock and changes nothing. */
void shmc_read_stats(const shmc_pool *pool, shmc_stats *stats);
/* A number that changes when a client comes, goes or does anything. It visits no chunk. */
uint64_t shmc_activity(const shmc_pool *pool);

#endif
