/* Clients, and who among them is alive. */
#ifndef SHMC_SYNC_LIVENESS_H
#define SHMC_SYNC_LIVENESS_H

#include "pool.h"

enum { DAEMON_BYTE = 1 };

/* Asks the kernel whether the owner of this id, or of DAEMON_BYTE, still has an address space. */
bool client_is_alive(const shmc_pool *pool, uint64_t id);
/* Can this client never again write to the pool? Frees its slot if so. Cheap to repeat, for
 * which the answer may lag a death by a few milliseconds. */
bool client_is_gone(const shmc_pool *pool, uint64_t id, uint64_t now);
/* Frees the slots of all dead clients. */
void client_reap_all(const shmc_pool *pool);
bool client_is_forked(const shmc_client *client);
/* As shmc_usable, for calls that need a namespace. */
int client_ready(const shmc_client *client);

#endif
