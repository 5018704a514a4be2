/* Namespaces: their names, epochs and quotas. */
#ifndef SHMC_API_NAMESPACE_H
#define SHMC_API_NAMESPACE_H

#include "pool.h"

/* Binds a new client to the namespace of this name, making it if need be. */
int namespace_join(shmc_client *client, const char *name);

#endif
