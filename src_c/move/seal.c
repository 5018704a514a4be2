/* Giving a pool's pages back to the kernel while clients, of any release, may still be attached.
 *
 * A page that was given back reads as zeros, and touching it can raise SIGBUS. So no client may
 * ever reach one:
 *
 *   1. The pool is sealed: every slot of its index is taken, and none leads to a chunk. From then
 *      on each lookup misses and each store is refused, whether or not the daemon lives.
 *   2. A chunk that has a pin or a live writer keeps its pages (rule 3).
 *   3. Any other gets a new generation first, which stops a reader that found it before the seal.
 *
 * Its entry stays, with the same handle. So a clear still shows in it, and it still names its
 * parent. */
#include "move/seal.h"

#include <errno.h>
#include <fcntl.h>

#include "sync/liveness.h"
#include "sync/lock.h"
#include "tier/handle.h"

/* As in alloc/relocate.c, this leaves the bits of the generation that handles and children know. */
#define ONE_MOVE (UINT64_C(1) << (GENERATION_SHIFT + 32))

int shmc_move_seal(shmc_client *client) {
    const shmc_pool *pool = client->pool;
    if (!lock_acquire(client))
        return SHMC_BUSY;
    atomic_store(&pool->header->notes[SHMC_NOTE_STAGE], SHMC_STAGE_SEALED);
    /* An entry that names no slot frees none when it is removed. */
    for (uint32_t number = FIRST_ENTRY; number < entries_used(pool); number++)
        entry_at(pool, number)->index_slot = 0;
    for (uint32_t bucket = 0; bucket < pool->bucket_count; bucket++)
        for (size_t i = 0; i < BUCKET_SLOTS; i++)
            STORE(pool->index[bucket].slots[i], ORIGIN);
    lock_release(client);
    return SHMC_OK;
}

static bool give_up(const shmc_pool *pool, uint64_t handle) {
    entry *e = entry_at(pool, (uint32_t)handle);
    uint64_t word = atomic_load(&e->word);
    if (!holds_chunk(word))
        return true;
    if (is_reserved(word))
        return client_is_gone(pool, LOAD(e->owner), pool_now(pool));
    if (pins_of(word) || !atomic_compare_exchange_strong(&e->word, &word, word + ONE_MOVE))
        return false;
    __atomic_store_n(&e->last_child, GIVEN_UP, __ATOMIC_SEQ_CST);
    return true;
}

static bool punch(const shmc_pool *pool, uint32_t start, uint32_t end) {
    off_t offset = (off_t)(pool->data_offset + (uint64_t)start * SHMC_PAGE);
    while (start < end && fallocate(pool->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset,
                                    (off_t)(end - start) * SHMC_PAGE) != 0)
        if (errno != EINTR)
            return false;
    return true;
}

/* Each run of free pages is punched whole, since only whole huge pages are sure to be freed. */
int shmc_move_give_back(shmc_move *move) {
    const shmc_pool *pool = move->from;
    uint32_t start = 0;
    bool has_grown = !move->has_given_back;
    for (shmc_move_row *row = move->rows; row < move->rows + move->row_count; row++) {
        if (row->state == SHMC_ROW_UNWANTED) {
            row->state = give_up(pool, row->handle) ? SHMC_ROW_GONE : SHMC_ROW_HELD;
            has_grown = true;
        }
        if (row->state == SHMC_ROW_GONE)
            continue;
        if (has_grown && !punch(pool, start, MIN(row->page, pool->capacity)))
            return SHMC_SYSTEM;
        start = MAX(start, row->page + row->pages);
        has_grown = !move->has_given_back;
    }
    move->has_given_back = true;
    return !has_grown || punch(pool, start, pool->capacity) ? SHMC_OK : SHMC_SYSTEM;
}

int shmc_move_has_late_reader(const shmc_pool *pool) {
    int64_t late = 0;
    for (size_t i = 0; i < SHMC_MAX_CLIENTS; i++)
        if (atomic_load(&pool->clients[i].id))
            late += (int64_t)LOAD(pool->clients[i].pins);
    for (uint32_t number = FIRST_ENTRY; late > 0 && number < entries_used(pool); number++)
        late -= pins_of(entry_word(entry_at(pool, number)));
    return late > 0;
}

uint32_t shmc_move_other_clients(const shmc_client *client) {
    uint32_t others = 0;
    client_reap(client->pool, SHMC_MAX_CLIENTS);
    for (size_t i = 0; i < SHMC_MAX_CLIENTS; i++) {
        uint64_t id = atomic_load(&client->pool->clients[i].id);
        others += id && id != client->id;
    }
    return others;
}
