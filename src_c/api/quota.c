/* Matching quotas to namespaces.
 *
 * An engine that has moved to a new namespace lists its earlier names as aliases, so that a quota
 * written for them still applies. They are the first field of its description, which is JSON:
 * {"_aliases":"one,two", ...}. */
#include "api/quota.h"

#include <fnmatch.h>
#include <stdio.h>
#include <string.h>

#include "sync/liveness.h"
#include "sync/lock.h"

static const char ALIASES[] = "{\"_aliases\":\"";

/* Writes a code point as UTF-8, and returns where it ends. */
static char *put_utf8(char *out, unsigned point) {
    static const unsigned LEADS[] = {0, 0xc0, 0xe0, 0xf0};
    int more = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
    *out++ = (char)(LEADS[more] | point >> 6 * more);
    while (more--)
        *out++ = (char)(0x80 | (point >> 6 * more & 0x3f));
    return out;
}

/* Decodes a JSON string in place, up to its closing quote. The text may be torn or damaged. */
static void unescape(char *text) {
    char *out = text;
    for (const char *in = text; *in && *in != '"';) {
        unsigned high, low;
        int length = 0;
        if (*in != '\\') {
            *out++ = *in++;
        } else if (sscanf(in, "\\u%4x%n", &high, &length) == 1 && length == 6) {
            in += length;
            if (high >> 10 == 0xd800 >> 10 && sscanf(in, "\\u%4x%n", &low, &length) == 1) {
                high = 0x10000 + ((high & 0x3ff) << 10 | (low & 0x3ff));
                in += length;
            }
            out = put_utf8(out, high & 0x1fffff);
        } else if (*++in) {
            *out++ = *in++;
        }
    }
    *out = '\0';
}

static bool glob_matches(const char *pattern, const char *name) {
    return strcmp(pattern, name) == 0 || fnmatch(pattern, name, 0) == 0;
}

bool quota_matches(const quota_rule *rule, const namespace_slot *ns) {
    char pattern[SHMC_NAMESPACE_NAME], text[SHMC_NAMESPACE_DESCRIPTION];
    text_load(pattern, rule->pattern, sizeof pattern);
    text_load(text, ns->name, SHMC_NAMESPACE_NAME);
    if (glob_matches(pattern, text))
        return true;
    text_load(text, ns->description, sizeof ALIASES);
    if (strcmp(text, ALIASES) != 0)
        return false;
    text_load(text, ns->description + strlen(ALIASES), sizeof text - strlen(ALIASES));
    unescape(text);
    for (char *rest = text, *alias; (alias = strsep(&rest, ","));)
        if (*alias && glob_matches(pattern, alias))
            return true;
    return false;
}

void quota_apply(const shmc_pool *pool, namespace_slot *ns) {
    const pool_header *header = pool->header;
    uint32_t count = LOAD(header->quota_count);
    uint64_t pages = 0;
    for (uint32_t i = 0; !pages && i < MIN(count, SHMC_MAX_QUOTAS); i++) {
        uint64_t bytes = LOAD(header->quotas[i].bytes);
        if (quota_matches(&header->quotas[i], ns))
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
            quota_apply(pool, &pool->namespaces[i]);
    lock_release(client);
    return SHMC_OK;
}
