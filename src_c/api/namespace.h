/* Namespaces: their names and descriptions. */
#ifndef SHMC_API_NAMESPACE_H
#define SHMC_API_NAMESPACE_H

#include "pool.h"

/* Binds a new client to the namespace of this name, making it if need be. */
int namespace_join(shmc_client *client, const char *name);
/* Gives a new name a slot that is free, and never another name's. Needs the writer lock. Returns
 * SHMC_OK, SHMC_EXISTS or SHMC_NO_NAMESPACE. */
int namespace_add(const shmc_pool *pool, const char *name, const char *description);
/* The slot that has this name, or NULL. Without the lock, it may be renamed at any moment. */
namespace_slot *namespace_find(const shmc_pool *pool, const char *name);
/* Do the slot's extensions belong to this name, and not to an earlier one? */
bool namespace_has_extensions(const namespace_slot *ns, const char *name);
bool namespace_has_later_extensions(const namespace_slot *ns, const char *name);

#endif
