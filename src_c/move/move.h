/* Moving a pool's contents into a new pool, which has no other client yet. shmcache/_pool/move
 * says in which order to call these. The build hands this file to cffi. */
#ifndef SHMC_MOVE_MOVE_H
#define SHMC_MOVE_MOVE_H

#include "shmcache.h"

/* ---- Notes: words in the header that only the daemon writes (move/state.c) ---- */

enum {
    SHMC_NOTE_PLACEMENT,    /* the huge pages and NUMA nodes that the pool was asked to have */
    SHMC_NOTE_SIZE_REQUEST, /* how its size was last asked for: in bytes, or as which share */
    SHMC_NOTE_STAGE,        /* one of the stages below */
    SHMC_NOTE_FALSE_TIER,   /* its disk tier was switched on only for the relay */
    SHMC_NOTE_WARMED_FROM,  /* the destination of the disk from which warming has finished */
    SHMC_NOTE_WARMED_BYTES,
    SHMC_NOTE_BYTES_TO_WARM,
    SHMC_NOTES = 8
};

enum {
    SHMC_STAGE_WHOLE,
    SHMC_STAGE_SEALED, /* it takes no chunk, finds none, and may lack pages */
    SHMC_STAGE_FILLED  /* it has all that its predecessor had to give, but may lack pages */
};

uint64_t shmc_note(const shmc_pool *pool, unsigned note);
void shmc_set_note(shmc_pool *pool, unsigned note, uint64_t value);

/* ---- The chunks (move/chunks.c) ---- */

enum {
    SHMC_ROW_GONE,     /* its pages may be given back */
    SHMC_ROW_UNWANTED, /* it is copied already, or will never be */
    SHMC_ROW_WANTED,
    SHMC_ROW_HELD /* a reader or a writer was using its bytes, so they stay */
};

/* One chunk of the old pool. */
typedef struct {
    uint64_t handle;
    uint32_t page, pages;
    float heat;
    uint32_t depth;
    uint32_t rank; /* the pages of this chunk and of all hotter ones that are wanted */
    uint32_t state;
} shmc_move_row;

typedef struct {
    shmc_pool *from;
    shmc_client *to; /* NULL while there is no new pool */
    shmc_move_row *rows;
    uint32_t row_count;
    uint32_t next_row;
    int has_given_back;
    /* For each namespace of the old pool, its epoch, and one more than its slot in the new. */
    uint32_t epochs[1024];
    uint16_t slots[1024];
} shmc_move;

/* How many rows a plan of this pool needs. */
uint32_t shmc_move_row_count(const shmc_pool *pool);
/* Fills in up to `row_count` rows, in the order of their addresses. It wants the hottest chunks
 * that the new pool lacks and has room for, and never a chunk without its ancestors. */
void shmc_move_plan(shmc_move *move);
/* Gives up the coldest `bytes` of the wanted chunks. */
void shmc_move_want_less(shmc_move *move, uint64_t bytes);
/* Copies about `bytes` of the wanted chunks, and touches the new file only below `limit`. Returns
 * SHMC_OK once none is left, SHMC_FULL if the limit stopped it, and otherwise SHMC_MORE. */
int shmc_move_copy(shmc_move *move, uint64_t bytes, uint64_t limit);
/* Removes each copy whose original has gone, and gives the others their parents and their ages. */
int shmc_move_settle(shmc_move *move);

/* ---- Giving the old pool's pages back (move/seal.c) ---- */

/* SHMC_BUSY means that nothing was changed. */
int shmc_move_seal(shmc_client *client);
/* Frees the pages of a sealed pool, except those of wanted and held rows. */
int shmc_move_give_back(shmc_move *move);
/* Does a client hold a pin that has timed out? Nobody knows which pages it may still read. */
int shmc_move_has_late_reader(const shmc_pool *pool);
/* How many clients other than this one may still use the pool. */
uint32_t shmc_move_other_clients(const shmc_client *client);

/* ---- All that is not a chunk (move/state.c) ---- */

uint64_t shmc_metadata_bytes(const shmc_config *config);
void shmc_set_huge_page_bytes(shmc_pool *pool, uint64_t bytes);
/* Names the old pool's namespaces in the new one, as far as it has slots. */
void shmc_move_namespaces(shmc_move *move);
/* Copies what the tiers keep in the pool. The old pool's pending clears then count as read. */
void shmc_move_tier_state(shmc_move *move);
/* Copies the counters, the quotas and the namespaces' descriptions. */
void shmc_move_counters(shmc_move *move);
/* Between these two, the pool's clients send their clears and deletes to this one, as to a tier. */
int shmc_move_begin_relay(shmc_client *client);
void shmc_move_end_relay(shmc_client *client);

#endif
