/* Quotas: which of the pool's patterns limits a namespace. alloc/slab.c enforces the limit. */
#ifndef SHMC_API_QUOTA_H
#define SHMC_API_QUOTA_H

#include "pool.h"

/* Does the rule's pattern match the namespace's name, or one of its aliases? */
bool quota_matches(const quota_rule *rule, const namespace_slot *ns);
/* Gives the namespace the size of the first rule that matches it, or no limit. */
void quota_apply(const shmc_pool *pool, namespace_slot *ns);

#endif
