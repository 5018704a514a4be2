/* Every structure in the pool's file. A change here, or in how keys are hashed, is a change of
 * SHMC_FORMAT_VERSION.
 *
 *   header | clients | namespaces | policy, fences | tier area | index | ghosts | entries | data
 *
 * The file holds numbers, never pointers, and each is checked against its bounds before use.
 * There are three kinds of field:
 *
 *   structural  changed only under the writer lock, through the redo record (rule 4)
 *   lock-free   changed by anyone, with one atomic operation
 *   advisory    steers eviction or feeds stats; a crash may leave it stale, and that is harmless
 *
 * A field that is ever touched without the lock is atomic.
 *
 * Spare fields are zero in a new pool, and nothing reads, writes or checks them. So a later release
 * may give one a meaning within this version, if zero means "absent" and clients that ignore it do
 * no harm. Such a field is called an extension. A client that does not know an extension leaves it
 * as it is in a slot that it takes over, so each slot records whose its extensions are. An entry
 * has no spare field, because there may be millions of entries. */
#ifndef SHMC_LAYOUT_H
#define SHMC_LAYOUT_H

#include <assert.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#include "move/move.h"
#include "shmcache.h"
#include "tier/area.h"

#define MAGIC_POOL UINT64_C(0x65686361636d6873)       /* "shmcache" */
#define MAGIC_UNFINISHED UINT64_C(0x2e2e2e2e636d6873) /* "shmc...." */

enum {
    CACHE_LINE = 64,
    NONE = 0,   /* the entry number that means no entry */
    ORIGIN = 1, /* a chunk of no bytes at page 0, which owns the first gap */
    FIRST_ENTRY = 2,
    MIXED_SLAB = 0, /* the class for sizes that find no class of their own */
    JOURNAL_WRITES = 96,
    GAP_BINS = 232,
    BUCKET_SLOTS = 8,
    GHOSTS_PER_ENTRY = 8,
    CANDIDATES = 16,
    STRIPES = 8,
    KINDS = 24,
    AGES = 18,
    PERIODS = 512,
    REGIONS = 4096,
    FENCES = 720,
    CLIENT_ID_BITS = 44,
    LOCK_TURN_BITS = 64 - CLIENT_ID_BITS,
};

/* ---- Entries ---- */

typedef struct {
    uint32_t prev, next;
} list_links;

/* Every leaf is in two rings: its slab class's and its namespace's. If it has a tenant, it is also
 * in a third, whose links are in evict/ledger.h. */
typedef enum { SLAB_RING, NAMESPACE_RING, RINGS, TENANT_RING = RINGS } ring_id;

typedef struct {
    /* What a lookup needs, in one cache line. Only `word` and the mark change while the entry
     * is in use; table/entry.h has the word's bits and states. */
    alignas(CACHE_LINE) _Atomic uint64_t word;
    _Atomic uint64_t key[SHMC_KEY / 8];
    _Atomic uint32_t epoch;
    _Atomic uint32_t page;
    _Atomic uint32_t nbytes;
    _Atomic uint32_t used; /* advisory: the tick of the last hit */
    _Atomic uint16_t namespace_id;
    _Atomic uint8_t key_length;
    _Atomic uint8_t slab;
    _Atomic uint8_t mark; /* advisory, as are the next three: see evict/policy.h */
    _Atomic uint8_t kind;
    _Atomic uint8_t request_hash;
    uint8_t seen_kind;

    /* What a pin or a reservation needs. */
    _Atomic uint64_t deadline; /* of the pins, or of the reservation */
    _Atomic uint64_t lease;
    _Atomic uint64_t owner; /* the client that reserved it, and then see table/origin.h */
    _Atomic uint64_t label[SHMC_LABEL / 8];

    /* What the lock's holder needs. The last three are advisory, and the others structural. */
    list_links address; /* all chunks, by page; `next` also chains the free entries */
    list_links gap;     /* chunks followed by a gap of about the same size */
    list_links ring[RINGS];
    uint32_t parent;
    uint32_t parent_generation; /* the link holds while this matches the parent's low bits */
    uint32_t children;
    uint32_t depth;
    uint32_t index_slot; /* one more than its position in the index, or 0 */
    uint32_t last_child; /* its newest child */
    uint32_t seen_used;
    _Atomic uint32_t born; /* when it was computed, in seconds */
} entry;

/* ---- Eviction ---- */

typedef struct {
    uint32_t hand;
    uint32_t leaves;
    uint32_t candidates[CANDIDATES]; /* advisory */
} leaf_ring;

typedef struct {
    uint32_t chunks;
    uint32_t pages;
    leaf_ring ring;
} chunk_group;

/* How quickly a group's chunks are replaced under its quota. Advisory: see evict/pace.h. */
typedef struct {
    uint32_t since, pages; /* the tick at which a measurement began, and the pages stored since */
    uint16_t turnover;     /* in ticks, or 0 until it has been measured */
    uint16_t hurry;        /* the least ticks that pass as it stores its quota's worth */
} quota_pace;

/* All advisory: see evict/policy.h and evict/hit_density.c. */
typedef struct {
    alignas(CACHE_LINE) _Atomic uint32_t tick;
    alignas(CACHE_LINE) uint64_t fine_ticks;
    uint32_t learned_period;
    uint32_t stores_since_learning;
    uint32_t lru_reach; /* in ticks; this and the next three are evict/lru_duel.c's */
    float wins, losses, trust;
    float reuses[KINDS][AGES];
    float exposure[KINDS][AGES];
    float value[KINDS][AGES];
    uint32_t population[PERIODS][KINDS]; /* chunks and ghosts, by the period of their last use */
} policy_state;

/* An extension, in the rest of the policy's last page. See api/fences.h. */
typedef struct {
    _Atomic uint32_t serials[FENCES];
} fence_table;

/* ---- Clients and namespaces ---- */

typedef enum {
    COUNT_LOOKUP_HITS,
    COUNT_LOOKUP_MISSES,
    COUNT_READ_HITS,
    COUNT_READ_MISSES,
    COUNT_RECENTLY_EVICTED,
    COUNT_STORES,
    COUNT_FULL, /* the four refusals, in the order of their result codes */
    COUNT_BUSY,
    COUNT_QUOTA,
    COUNT_NO_PARENT,
    COUNTERS
} counter_id;

typedef struct {
    alignas(CACHE_LINE) _Atomic uint64_t id; /* 0 when free */
    _Atomic uint64_t listed;                 /* equals `id` while stats should show it */
    _Atomic uint64_t alive_at;
    _Atomic uint64_t found_dead_at;
    _Atomic uint64_t device_registered_bytes;
    _Atomic uint64_t device_failures;
    _Atomic uint32_t uses_dma;
    _Atomic uint32_t pid;
    _Atomic uint32_t joined_namespace; /* one more than its namespace's position, or 0 */
    _Atomic uint32_t robust_futex;     /* see sync/robust_futex.c */
    alignas(CACHE_LINE) _Atomic uint64_t pins;
    _Atomic uint64_t writing_pages;
    /* These are never reset, so the sum over all slots covers clients that have gone. */
    _Atomic uint64_t counters[COUNTERS];
    /* Extensions. They count only while `extended_id` equals `id`. */
    _Atomic uint64_t extended_id;
    _Atomic uint64_t copy_method; /* up to 8 ASCII bytes */
    _Atomic uint64_t kernel_id;   /* see pool.h */
    /* This one counts only while it equals `id`. See api/attach.c. */
    _Atomic uint64_t on_home_kernel;
    alignas(CACHE_LINE) _Atomic char name[SHMC_CLIENT_NAME];
} client_slot;

/* The fields of shmc_tokens lie in two places, since the later ones did not fit after the first. */
enum { TOKEN_COUNTERS = 6, LATER_TOKEN_COUNTERS = sizeof(shmc_tokens) / 8 - TOKEN_COUNTERS };

typedef enum { NAMESPACE_FREE, NAMESPACE_NAMED, NAMESPACE_CONTESTED } namespace_state;

typedef struct {
    alignas(CACHE_LINE) _Atomic uint64_t hits;
    _Atomic uint64_t misses;
    _Atomic uint64_t tokens[TOKEN_COUNTERS]; /* an extension */
} counter_stripe;

/* What the disk tier has of a namespace. It counts only while `name` is the low half of its scope.
 */
typedef struct {
    _Atomic uint32_t name, chunks;
    _Atomic uint64_t bytes;
} disk_share;

typedef struct {
    alignas(CACHE_LINE) _Atomic uint32_t state;
    _Atomic uint32_t epoch; /* only grows, also when the slot gets another name */
    _Atomic uint32_t quota_pages;
    /* Extensions. Those in the stripes count only while `extended_name` is the hash of `name`. */
    _Atomic uint32_t extended_name;
    _Atomic uint64_t last_occupied; /* advisory: when a client last joined or left */
    quota_pace pace;
    _Atomic uint32_t retained_pages; /* advisory: see api/retention.c */
    disk_share on_disk;
    _Atomic uint64_t announced;            /* advisory: see api/transcripts.c */
    alignas(CACHE_LINE) chunk_group group; /* chunks of older epochs too, until they are freed */
    /* More extensions. They count only while `later_name` is the hash of `name`. */
    _Atomic uint32_t later_name;
    _Atomic uint32_t token_nanoseconds; /* see shmc_share_speed */
    _Atomic uint64_t later_tokens[LATER_TOKEN_COUNTERS];
    counter_stripe stripes[STRIPES];
    _Atomic char name[SHMC_NAMESPACE_NAME];
    _Atomic char description[SHMC_NAMESPACE_DESCRIPTION];
} namespace_slot;

/* ---- The header ---- */

/* This is fixed at creation. Everything else about the file's shape is computed from it. */
typedef struct {
    uint64_t size;
    uint64_t min_chunk;
    uint64_t capacity_limit;
    uint64_t seed;
} pool_shape;

typedef struct {
    uint64_t place; /* an offset in the file; odd if the value is 64 bits wide, not 32 */
    uint64_t value;
} journal_write;

typedef struct {
    _Atomic uint64_t bytes;
    _Atomic char pattern[SHMC_NAMESPACE_NAME];
} quota_rule;

/* Who asked for one clear. It is advisory, and `serial` is 0 while the rest is being written. */
typedef struct {
    _Atomic uint64_t serial;
    _Atomic uint32_t unix_time;
    _Atomic uint32_t pid;
    _Atomic char client[48];
    _Atomic char reason[64];
    _Atomic char namespace_name[128]; /* empty if every namespace was cleared */
} clear_record;

typedef struct {
    _Atomic uint64_t words[REGIONS / 64];
} region_set;

/* See api/erase.c. Only `dirty`, `requests` and `daemon` are ever changed without the lock. */
typedef struct {
    region_set dirty, owed;
    _Atomic uint64_t requests;
    _Atomic uint64_t accepted;
    _Atomic uint64_t daemon; /* the id of the last daemon that erases */
    _Atomic uint32_t cursor; /* a page */
} erasure_state;

/* How far clears have got in the tiers. See tier/clears.c. */
typedef struct {
    _Atomic uint32_t past_tiers, unreached_tiers; /* a bit for each tier */
    _Atomic uint64_t erase_backlog[SHMC_TIERS];
} clear_progress;

/* The settings and the counters of tenants and retention. */
typedef struct {
    /* Lookups read this cache line, which is seldom written. */
    alignas(CACHE_LINE) _Atomic uint32_t max_age; /* in seconds, or 0 */
    _Atomic uint32_t quota_pages;                 /* of each tenant, or 0 */
    _Atomic uint32_t has_ledger;                  /* see evict/ledger.h */
    _Atomic uint32_t purges;                      /* see api/fences.h */

    alignas(CACHE_LINE) _Atomic uint64_t expired;
    _Atomic uint64_t next_recount; /* this and the next are advisory: see api/retention.c */
    _Atomic uint32_t retained_pages;
    _Atomic uint32_t ledger_is_doubted; /* a client before version 0.3 has had the lock */
    uint32_t bound_pages;               /* advisory: see evict/pace.h */
} tenancy_state;

typedef struct {
    _Atomic uint64_t magic;
    uint64_t version;
    pool_shape shape;
    uint64_t shape_checksum;
    uint64_t huge_page_bytes;

    /* Lock-free, and seldom written. */
    alignas(CACHE_LINE) _Atomic uint32_t pin_timeout_ms;
    _Atomic uint64_t attachments;
    _Atomic uint64_t expired_pins;
    _Atomic uint64_t dead_clients;

    /* See sync/lock.c and sync/journal.c. */
    alignas(CACHE_LINE) _Atomic uint64_t lock;
    _Atomic uint64_t stuck_lock;
    _Atomic uint32_t marking_turn; /* an extension: see alloc/dirt.h */
    alignas(CACHE_LINE) _Atomic uint32_t journal_count;
    _Atomic uint32_t removing; /* the entry whose removal may have begun */
    journal_write journal[JOURNAL_WRITES];

    /* Structural. */
    _Atomic uint32_t entries_used; /* entries from here on have never held a chunk */
    uint32_t free_entries;
    uint32_t used_pages;
    uint32_t frontier;
    uint32_t gap_bins[GAP_BINS];
    _Atomic uint32_t slab_chunk_pages[SHMC_MAX_SLABS];
    chunk_group slabs[SHMC_MAX_SLABS];

    /* Advisory. */
    uint32_t sweep_cursor;
    uint32_t orphan_watch; /* the sweep looks for stranded chunks for this many more steps */
    _Atomic uint64_t evictions;
    _Atomic uint64_t eviction_ages[SHMC_AGE_BUCKETS];
    _Atomic uint32_t quota_count;
    quota_rule quotas[SHMC_MAX_QUOTAS];

    /* Extensions, all advisory. */
    alignas(CACHE_LINE) _Atomic uint64_t tokens[TOKEN_COUNTERS];
    _Atomic uint64_t clear_count;
    clear_record clears[SHMC_RECENT_CLEARS]; /* indexed by serial, modulo their number */

    /* More extensions. */
    alignas(CACHE_LINE) erasure_state erasure;
    clear_progress progress;
    _Atomic uint64_t lock_is_wanted; /* see lock_give_way */
    tenancy_state tenancy;
    uint64_t spare[27];
    _Atomic uint64_t notes[SHMC_NOTES]; /* see move/move.h */
    _Atomic uint64_t later_tokens[LATER_TOKEN_COUNTERS];
} pool_header;

typedef struct {
    alignas(CACHE_LINE) _Atomic uint64_t slots[BUCKET_SLOTS]; /* tag << 32 | entry, or 0 */
} index_bucket;

static_assert(ATOMIC_LLONG_LOCK_FREE == 2, "atomics must work across processes");
static_assert(sizeof(entry) == 192, "the format changed");
static_assert(offsetof(entry, deadline) == 64, "a lookup must touch one cache line");
static_assert(sizeof(client_slot) == 256, "the format changed");
static_assert(sizeof(namespace_slot) == 3008, "the format changed");
static_assert(sizeof(policy_state) == 54464, "the format changed");
static_assert(sizeof(policy_state) + sizeof(fence_table) == 14 * SHMC_PAGE, "the format changed");
static_assert(sizeof(pool_header) == 5 * SHMC_PAGE, "the format changed");
static_assert(offsetof(pool_header, erasure) == 5 * SHMC_PAGE - 192 * 8, "the format changed");
static_assert(sizeof(shmc_counters) == COUNTERS * 8, "stats copy the counters as an array");

#endif
