/* What the proofs' programs share: pools to test, and payloads that check themselves. */
#ifndef HARNESS_H
#define HARNESS_H

#include "api/tenants.h"
#include "pool.h"

/* Ends the process with status 1, and says where, unless the condition holds. */
#define REQUIRE(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
#define COUNT(array) (sizeof(array) / sizeof *(array))
#define POOL_BYTES (UINT64_C(16) << 20)

_Noreturn void fail(const char *file, int line, const char *what);
/* Added to the message of a failure. */
extern char context[256];

/* Zeroed memory that stays shared with child processes. */
void *shared_memory(size_t size);
uint64_t random_below(uint64_t *state, uint64_t limit);

/* A new pool in a file with no name, with room for this many pages and as many chunks. */
shmc_pool *new_pool(uint32_t pages, uint32_t pin_timeout_ms);
shmc_pool *open_pool(int fd);
/* The id of the client that holds the writer lock, or 0. */
uint64_t lock_holder(const shmc_pool *pool);
/* Valid until this thread's next call. */
const shmc_stats *stats_of(const shmc_pool *pool);

/* A key tells the size of its value. */
typedef uint32_t test_key;
enum { MAX_PAGES = 64, MAX_VALUE = MAX_PAGES * SHMC_PAGE, NO_KEY = 0 };
static inline test_key key_for(uint32_t pages, uint32_t number) { return pages << 24 | number; }
static inline size_t size_of(test_key key) { return ((key >> 24) - 1) * SHMC_PAGE + 256; }
shmc_key packed(test_key key);

/* A client. Its payloads depend on the namespace, on the key and on which store it was, so that
 * another key's bytes, half a chunk, or a blend of two stores of one key are all caught. */
typedef struct {
    shmc_client *client;
    uint64_t scope;
    uint64_t random;
    uint64_t *buffer; /* MAX_VALUE bytes */
    uint64_t tenant;  /* of what `put` stores, or 0 */
} user;

int join(user *u, shmc_pool *pool, const char *name, uint64_t seed);
void leave(user *u);
void fill(user *u, test_key key, void *to);
bool is_payload(const user *u, test_key key, const void *bytes);

int put(user *u, test_key key, test_key parent);
int reserve(user *u, test_key key, test_key parent, shmc_hold *reservation);
int pin(user *u, test_key key, uint32_t timeout_ms, shmc_hold *hold);
int erase(user *u, test_key key);
bool contains(user *u, test_key key);
void *bytes_of(const user *u, const shmc_hold *hold);
/* False for a miss. Fails on a wrong byte. */
bool get(user *u, test_key key);

void sweep(user *u);
/* One pass of erasure. Returns the result of the call at which it ended. */
int erase_bytes(user *u);
/* With nothing held and the lock free, a pass must leave no byte outside the live chunks. */
void require_erased(user *u);
void require_sound(user *u);
/* With nothing held, one chunk must be able to take every byte of the pool. Empties it. */
void require_no_byte_is_lost(user *u);

#endif
