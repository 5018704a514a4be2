/* What the lower tiers need of the pool. The build hands this file to cffi. */
#ifndef SHMC_TIER_TIER_H
#define SHMC_TIER_TIER_H

#include "api/chunks.h"
#include "shmcache.h"

enum {
    SHMC_TIERS = 2, /* 0 is the disk, 1 the remote */
    SHMC_TIER_WINDOW = 110,
    SHMC_TIER_PENDING_CLEARS = 1024,
    SHMC_TIER_STAMPS = 2048,
    SHMC_TIER_OWED_BYTES = 4096,
    SHMC_TIER_PATH = 4096,
    SHMC_TIER_EVERYTHING = 1
};

/* ---- Switches, figures and doorbells (tier/tier.c, tier/figures.c) ---- */

enum {
    SHMC_TIER_HITS,
    SHMC_TIER_MISSES,
    SHMC_TIER_READ_BYTES,
    SHMC_TIER_WRITTEN_BYTES,
    SHMC_TIER_STORED_BYTES,
    SHMC_TIER_SKIPPED,
    SHMC_TIER_ERRORS,
    SHMC_TIER_COUNTS
};

enum { SHMC_TIER_ASKED, SHMC_TIER_ANSWERED, SHMC_TIER_CLEARED, SHMC_TIER_DOORBELLS };

typedef struct {
    char name[16];
    uint64_t hits, misses, read_bytes, written_bytes, stored_bytes, backlog, skipped, errors;
} shmc_tier_figures;

/* Fills in up to `capacity` tiers, and returns how many. */
size_t shmc_tier_stats(const shmc_pool *pool, shmc_tier_figures *tiers, size_t capacity);
void shmc_tier_add(shmc_pool *pool, unsigned tier, unsigned count, uint64_t amount);
void shmc_tier_set(shmc_pool *pool, unsigned tier, unsigned count, uint64_t value);

/* Makes this client the one that runs the tiers; SHMC_EXISTS if a live one does. */
int shmc_tier_claim(shmc_client *client);
/* `tiers` has a bit for each that is on. `folder` has a line for each drive, or is empty. */
void shmc_tier_switch(shmc_pool *pool, unsigned tiers, const char *folder);
unsigned shmc_tier_enabled(const shmc_pool *pool);
void shmc_tier_folder(const shmc_pool *pool, char folder[4096]);
/* Is a tier on, and its daemon alive? */
int shmc_tier_is_served(const shmc_pool *pool);

/* Read a doorbell, look for work, then wait: that returns at once if it has rung since. */
uint32_t shmc_tier_doorbell(const shmc_pool *pool, unsigned doorbell);
void shmc_tier_wait(const shmc_pool *pool, unsigned doorbell, uint32_t seen, uint32_t ms);
void shmc_tier_ring_doorbell(const shmc_pool *pool, unsigned doorbell);

/* ---- Writing behind (tier/commit_log.c) ---- */

/* A handle names one entry in one generation, and is never 0. */
typedef struct {
    uint64_t handle;
    int fetched; /* it came from a tier */
} shmc_tier_commit;

typedef struct {
    uint64_t parent_handle; /* 0 if it has no parent in the pool */
    shmc_origin origin;
    uint32_t nbytes;
    shmc_key key, parent;
    char namespace_name[256];
} shmc_tier_chunk;

/* Copies the oldest commits that `tier` has not dealt with, and returns how many. `lost` is how
 * many before them were overwritten. It stops at a slot that a client has yet to fill. */
size_t shmc_tier_commits(const shmc_pool *pool, unsigned tier, shmc_tier_commit *commits,
                         size_t capacity, uint64_t *lost);
uint64_t shmc_tier_backlog(const shmc_pool *pool, unsigned tier);
/* Returns once the tier has a backlog, SHMC_TIER_CLEARED is rung, or `ms` have passed. It costs the
 * next store a system call, so it is for a writer that has been idle for a while. */
void shmc_tier_wait_for_commits(shmc_pool *pool, unsigned tier, uint32_t ms);
void shmc_tier_advance(shmc_pool *pool, unsigned tier, uint64_t count);
/* SHMC_MISS if the chunk is evicted, deleted or cleared. Neither counts as a use of it. */
int shmc_tier_find(const shmc_pool *pool, uint64_t handle, shmc_tier_chunk *chunk);
/* The handle of the chunk that lies `distance` nearer to the head of the prefix, or 0. */
uint64_t shmc_tier_ancestor(const shmc_pool *pool, uint64_t handle, uint32_t distance);
int shmc_tier_pin(shmc_client *client, uint64_t handle, shmc_hold *pin);
/* Is the chunk still there for readers? */
int shmc_tier_is_current(const shmc_pool *pool, uint64_t handle);
/* From now on, this client's commits count as chunks that came from a tier. */
void shmc_tier_become_loader(shmc_client *client);

/* ---- Chunks that are older than a tier (tier/backfill.c) ---- */

/* Call it once the tier is on, so that each chunk is either walked or in the ring. */
void shmc_tier_begin_backfill(shmc_pool *pool, unsigned tier);
/* About how many chunks the backfill has yet to deal with. */
uint64_t shmc_tier_backfill_left(const shmc_pool *pool, unsigned tier);
/* Copies the handles of the next chunks, and returns how many. If there is none, it is over. */
size_t shmc_tier_backfill_next(shmc_pool *pool, unsigned tier, uint64_t *handles, size_t capacity);
/* Moves past the first `count` of those handles, of which there must be at least one. */
void shmc_tier_backfill_advance(shmc_pool *pool, unsigned tier, const uint64_t *handles,
                                size_t count);
/* A hash of where the tier's records go, by which a daemon tells a new tier. 0 means unknown. */
uint64_t shmc_tier_destination(const shmc_pool *pool, unsigned tier);
void shmc_tier_set_destination(shmc_pool *pool, unsigned tier, uint64_t destination);

/* ---- Hits (tier/hits.c) ---- */

/* Notes the chunks that were hit since the last call, and says whether there were any. Of a prefix
 * it notes only the last chunk that was hit. `seen` is the caller's memory for the first
 * `seen_count` entries, and starts as zeros. */
int shmc_tier_scan_hits(const shmc_pool *pool, uint32_t *seen, size_t seen_count);
/* Copies the handles of noted chunks that `tier` has not taken yet, and returns how many. Each call
 * goes on where the last one left `cursor`. Fewer than `capacity` means that none is left. */
size_t shmc_tier_take_hits(const shmc_pool *pool, uint32_t *seen, size_t seen_count, unsigned tier,
                           uint32_t *cursor, uint64_t *handles, size_t capacity);

/* ---- Requests (tier/requests.c) ---- */

typedef struct {
    uint64_t count;
    uint32_t is_delete;
    char namespace_name[256];
    shmc_key keys[110];
} shmc_tier_request;

/* A request's options. The lowest SHMC_TIERS bits name the tiers that must not be read. Clients
 * before version 0.3 also set 8, which means nothing. */
enum { SHMC_TIER_DELETE = 4, SHMC_TIER_NOT_PINNED = 16 };

/* Why the daemon stopped reading. */
enum { SHMC_TIER_EXHAUSTED, SHMC_TIER_NO_ROOM, SHMC_TIER_DEFERRED };

/* The two counts are of the request's leading keys. */
typedef struct {
    uint8_t before_remote; /* were present before the remote tier was asked */
    uint8_t reached;       /* were present when the daemon answered */
    uint8_t outcome;
} shmc_tier_reply;

/* Asks for up to SHMC_TIER_WINDOW keys. Returns a ticket, 0 for a full queue, or an error. */
int64_t shmc_tier_ask(shmc_client *client, const char *keys, size_t count, unsigned options);
/* Is the request neither answered nor withdrawn? */
int shmc_tier_is_open(const shmc_pool *pool, uint64_t ticket);
/* Answers or withdraws it. */
void shmc_tier_finish(shmc_pool *pool, uint64_t ticket);
/* Takes the oldest request that nobody serves. Returns its ticket, or 0. */
uint64_t shmc_tier_take(shmc_pool *pool, shmc_tier_request *request, unsigned *options);
void shmc_tier_set_reply(shmc_pool *pool, uint64_t ticket, const shmc_tier_reply *reply);
/* False if the request has no reply, or a later one has overwritten it. */
int shmc_tier_get_reply(const shmc_pool *pool, uint64_t ticket, shmc_tier_reply *reply);
/* Frees the slots that dead clients were filling. */
void shmc_tier_sweep(shmc_pool *pool);
/* SHMC_TIER_OWED_BYTES that only the daemon uses (see shmcache/_tiers/remote/owed.py). */
uint8_t *shmc_tier_owed_removals(shmc_pool *pool);

/* ---- Reading ahead (tier/read_ahead.c). Nothing here counts or marks a hit. ---- */

/* How many leading keys are present, or an error. */
int64_t shmc_tier_present(shmc_client *client, const char *keys, size_t count);
/* Pins each present leading key whose element of `pins` is not yet a pin. Returns how many leading
 * keys are present, or an error. */
int64_t shmc_tier_pin_prefix(shmc_client *client, const char *keys, size_t count, shmc_hold *pins);
/* A pin whose chunk was recycled is released instead of renewed. */
void shmc_tier_renew_pins(shmc_client *client, shmc_hold *pins, size_t count);
void shmc_tier_release_pins(shmc_client *client, shmc_hold *pins, size_t count);
/* Makes the chunk at `position` and all its ancestors part of the store's request, as they would be
 * if the store had every key of the prefix. Making room for its chunks then spares them. */
void shmc_tier_spare_prefix(shmc_client *client, const shmc_prefix_store *store, size_t position);
/* Keeps one chunk, which may still be being written, from eviction for `ms`. */
void shmc_tier_lease(shmc_client *client, const char *key, uint32_t ms);
/* The most bytes that the client's namespace can hold, or an error. */
int64_t shmc_tier_capacity(const shmc_client *client);

/* ---- Warming, and the disk's namespaces (tier/warming.c) ---- */

/* From now on, this client's stores evict nothing, and count as no use of any chunk. */
void shmc_tier_become_warmer(shmc_client *client);
/* Does a client wait for a prefetch or a delete? */
int shmc_tier_has_requests(const shmc_pool *pool);
/* Makes a namespace if a slot is free. SHMC_OK, SHMC_EXISTS, SHMC_BUSY or SHMC_NO_NAMESPACE. */
int shmc_tier_name(shmc_client *client, const char *name, const char *description);
/* False if the pool has no such namespace. */
int shmc_tier_set_on_disk(shmc_pool *pool, const char *name, uint32_t chunks, uint64_t bytes);
void shmc_tier_reset_on_disk(shmc_pool *pool);

/* ---- Clears (tier/clears.c; shmcache/_tiers/invalidation.py says why they hold) ---- */

/* The number by which clears name a namespace. Tiers store it, so it never changes. */
uint64_t shmc_tier_scope(const char *name);
/* The same for a tenant. These are the highest scopes, in the order of their tenants. */
uint64_t shmc_tier_tenant_scope(uint64_t tenant);
/* Copies the name of a namespace that has this scope. False if the pool has none. */
int shmc_tier_scope_name(const shmc_pool *pool, uint64_t scope, char name[256]);
void shmc_tier_note_clear(shmc_pool *pool, uint64_t scope);
int shmc_tier_has_pending_clears(const shmc_pool *pool);
/* Copies the pending scopes, at most SHMC_TIER_PENDING_CLEARS + 1, and returns how many. They
 * stay until the next function drops them, so that a crash in between loses none. */
size_t shmc_tier_read_pending_clears(shmc_pool *pool, uint64_t *scopes);
void shmc_tier_drop_read_clears(shmc_pool *pool);
/* Counts of clears: those noted, and those that the daemon has done its best for. */
uint64_t shmc_tier_clears_asked(const shmc_pool *pool);
uint64_t shmc_tier_clears_settled(const shmc_pool *pool, int *everywhere);
void shmc_tier_settle_clears(shmc_pool *pool, uint64_t count, int everywhere);
/* The tiers that those clears have not reached, a bit for each. Daemons before version 0.3 leave it
 * as it is. */
unsigned shmc_tier_unreached(const shmc_pool *pool);
void shmc_tier_set_unreached(shmc_pool *pool, unsigned tiers);
/* The tiers that the pool has or once had. Call the second before they are switched. */
unsigned shmc_tier_past(const shmc_pool *pool);
void shmc_tier_note_past(shmc_pool *pool);
/* How many clears and deletes the tier has yet to erase. */
uint64_t shmc_tier_erase_backlog(const shmc_pool *pool, unsigned tier);
void shmc_tier_set_erase_backlog(shmc_pool *pool, unsigned tier, uint64_t count);
/* Empties the namespaces in `scope` with no pending clear, as for one from another node. */
void shmc_tier_empty(shmc_pool *pool, uint64_t scope);
/* A row is a scope or 0, a value, and a published value. */
void shmc_tier_load_stamp(const shmc_pool *pool, size_t position, uint64_t row[3]);
void shmc_tier_store_stamp(shmc_pool *pool, size_t position, const uint64_t row[3]);

/* ---- The codec's byte planes (tier/byte_shuffle.c) ---- */

void shmc_tier_split(const void *from, size_t count, unsigned width, unsigned rotation, void *lower,
                     void *top);
void shmc_tier_join(const void *lower, const void *top, size_t count, unsigned width,
                    unsigned rotation, void *to);

#endif
