/* Finds and pins the chunks that a prefetch has brought, without counting them as hits. */
#include "api/prefix.h"
#include "sync/liveness.h"
#include "table/entry.h"

int64_t shmc_tier_present(shmc_client *client, const char *keys, size_t count) {
    prefix p;
    int status = prefix_open(&p, client, keys, count, SHMC_ANY_EPOCH);
    return status == SHMC_OK ? (int64_t)prefix_find(&p, 0, count, FIND_LIVE, NULL) : status;
}

int64_t shmc_tier_pin_prefix(shmc_client *client, const char *keys, size_t count, shmc_hold *pins) {
    prefix p;
    int status = prefix_open(&p, client, keys, count, SHMC_ANY_EPOCH);
    if (status != SHMC_OK)
        return status;
    size_t present = prefix_find(&p, 0, count, FIND_LIVE, NULL);
    for (size_t i = 0; i < present; i++) {
        if (pins[i].entry)
            continue;
        full_key key = prefix_key(&p, i);
        found_entry found = index_find(client->pool, &key, FIND_LIVE);
        if (!found.number || !entry_pin(client->pool, found.number, found.word, 0, &pins[i]))
            return (int64_t)i;
        ADD(client->slot->pins, 1);
    }
    return (int64_t)present;
}

void shmc_tier_renew_pins(shmc_client *client, shmc_hold *pins, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (shmc_renew(client, &pins[i]) == SHMC_EXPIRED)
            shmc_release(client, &pins[i]);
}

void shmc_tier_release_pins(shmc_client *client, shmc_hold *pins, size_t count) {
    for (size_t i = count; i-- > 0;)
        shmc_release(client, &pins[i]);
}

int64_t shmc_tier_capacity(const shmc_client *client) {
    int status = client_ready(client);
    if (status != SHMC_OK)
        return status;
    uint32_t quota = LOAD(client->ns->quota_pages), pages = client->pool->capacity;
    return (int64_t)(quota ? MIN(quota, pages) : pages) * SHMC_PAGE;
}
