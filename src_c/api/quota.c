/* Matching quotas to the names of namespaces. shmcache/_pool/quotas.py matches them to models. */
#include "api/quota.h"

#include <fnmatch.h>
#include <string.h>

#include "sync/liveness.h"
#include "sync/lock.h"

static_assert(SHMC_MAX_QUOTAS <= 32, "a set of quotas is a 32-bit mask");

static uint32_t quota_count(const shmc_pool *pool) {
    uint32_t count = LOAD(pool->header->quota_count);
    return MIN(count, SHMC_MAX_QUOTAS);
}

bool quota_matches(const quota_rule *rule, const namespace_slot *ns) {
    char pattern[SHMC_NAMESPACE_NAME], name[SHMC_NAMESPACE_NAME];
    text_load(pattern, rule->pattern, sizeof pattern);
    text_load(name, ns->name, sizeof name);
    return strcmp(pattern, name) == 0 || fnmatch(pattern, name, 0) == 0;
}

void quota_apply(const shmc_pool *pool, namespace_slot *ns, uint32_t also_matching) {
    const pool_header *header = pool->header;
    uint64_t pages = 0;
    for (uint32_t i = 0; !pages && i < quota_count(pool); i++) {
        uint64_t bytes = LOAD(header->quotas[i].bytes);
        if (also_matching >> i & 1 || quota_matches(&header->quotas[i], ns))
            pages = MAX(bytes / SHMC_PAGE, 1);
    }
    STORE(ns->quota_pages, (uint32_t)MIN(pages, UINT32_MAX));
}

int shmc_set_quotas(shmc_client *client, const shmc_quota *quotas, size_t count) {
    int status = shmc_usable(client);
    if (status != SHMC_OK)
        return status;
    if (!lock_acquire(client))
        return SHMC_BUSY;
    const shmc_pool *pool = client->pool;
    pool_header *header = pool->header;
    count = MIN(count, SHMC_MAX_QUOTAS);
    for (size_t i = 0; i < count; i++) {
        STORE(header->quotas[i].bytes, quotas[i].bytes);
        text_store(header->quotas[i].pattern, quotas[i].pattern, SHMC_NAMESPACE_NAME);
    }
    STORE(header->quota_count, (uint32_t)count);
    for (uint32_t i = 0; i < pool->namespace_count; i++)
        if (LOAD(pool->namespaces[i].state) != NAMESPACE_FREE)
            quota_apply(pool, &pool->namespaces[i], 0);
    lock_release(client);
    return SHMC_OK;
}

size_t shmc_read_quotas(const shmc_client *client, shmc_quota *quotas) {
    size_t count = shmc_usable(client) == SHMC_OK ? quota_count(client->pool) : 0;
    for (size_t i = 0; i < count; i++) {
        const quota_rule *rule = &client->pool->header->quotas[i];
        quotas[i].bytes = LOAD(rule->bytes);
        text_load(quotas[i].pattern, rule->pattern, sizeof quotas[i].pattern);
    }
    return count;
}
