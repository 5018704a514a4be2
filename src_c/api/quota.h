/* Quotas: which of the pool's patterns limits a namespace. alloc/slab.c enforces the limit. */
#ifndef SHMC_API_QUOTA_H
#define SHMC_API_QUOTA_H

#include "pool.h"

/* Does the rule's pattern match the namespace's name? */
bool quota_matches(const quota_rule *rule, const namespace_slot *ns);
/* Gives the namespace the size of the first rule that matches it, or no limit. The rules whose
 * bits are set in `also_matching` count as matches. */
void quota_apply(const shmc_pool *pool, namespace_slot *ns, uint32_t also_matching);

#endif
