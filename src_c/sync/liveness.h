/* Clients, and who among them is alive. */
#ifndef SHMC_SYNC_LIVENESS_H
#define SHMC_SYNC_LIVENESS_H

#include "pool.h"

enum { DAEMON_BYTE = 1 };

/* Locks one byte of the file for as long as this address space lives. Returns SHMC_OK,
 * SHMC_EXISTS if the byte is already locked, or SHMC_SYSTEM. */
int liveness_take(const shmc_pool *pool, uint64_t byte, liveness_lock *held);
void liveness_drop(liveness_lock *held);
/* Takes the lock of this client for an instant, which succeeds only if the client has gone. */
bool liveness_can_take(const shmc_pool *pool, uint64_t id);
/* If nobody else has the file open, every client is dead, and is recorded as at home so that
 * all can tell. Only the file's owner can find that out. */
void liveness_note_if_alone(const shmc_pool *pool);
/* Asks the kernel whether the owner of this id, or of DAEMON_BYTE, still has an address space. */
bool client_is_alive(const shmc_pool *pool, uint64_t id);
/* Is it certain that this client will never write to the pool again? If so, frees its slot. The
 * kernel's answer is cached, so this may lag a death by a few milliseconds. */
bool client_is_gone(const shmc_pool *pool, uint64_t id, uint64_t now);
/* Frees the slots of dead clients, and stops once it has met `most` live ones. */
void client_reap(const shmc_pool *pool, size_t most);
/* Frees the slot of a client that detaches or has died. False if that had been done already. */
bool client_free_slot(const shmc_pool *pool, uint64_t id);
/* How many forks lie between this process and the one that loaded the library. */
unsigned fork_count(void);
bool client_is_forked(const shmc_client *client);
/* Like shmc_usable, for calls that need a namespace. */
int client_ready(const shmc_client *client);

#endif
