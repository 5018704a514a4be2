/* Finding a prompt's keys, and telling the eviction policy that they were used. */
#include "api/prefix.h"

#include "api/reservation.h"
#include "evict/ghosts.h"
#include "sync/liveness.h"
#include "table/entry.h"

enum {
    ON_STACK = 2048, /* the entries that are remembered; later ones are found a second time */
    GHOST_GAP = 8,   /* ghosts get overwritten, so a run of them may have gaps of this length */
};

static uint32_t epoch_or_current(const shmc_client *client, int64_t epoch) {
    return epoch == SHMC_ANY_EPOCH ? atomic_load(&client->ns->epoch) : (uint32_t)epoch;
}

int key_open(full_key *key, shmc_client *client, const char *bytes, size_t length, int64_t epoch) {
    int status = client_ready(client);
    if (status != SHMC_OK)
        return status;
    if (!key_length_is_valid(length))
        return SHMC_BAD_KEY;
    *key = key_from_bytes(client, epoch_or_current(client, epoch), bytes, length);
    return SHMC_OK;
}

int prefix_open(prefix *p, shmc_client *client, const char *keys, size_t length, int64_t epoch) {
    int status = client_ready(client);
    if (status != SHMC_OK)
        return status;
    *p = (prefix){client, (const shmc_key *)keys, length, epoch_or_current(client, epoch)};
    for (size_t i = 0; i < length; i++)
        if (!key_length_is_valid(p->keys[i].length))
            return SHMC_BAD_KEY;
    return SHMC_OK;
}

full_key prefix_key(const prefix *p, size_t position) {
    const shmc_key *key = &p->keys[position];
    return key_from_bytes(p->client, p->epoch, key->bytes, key->length);
}

static size_t find_live(const prefix *p, size_t start, size_t end, uint32_t *numbers) {
    return start +
           index_find_run(p->client, p->epoch, p->keys + start, end - start, FIND_LIVE, numbers);
}

size_t prefix_find(const prefix *p, size_t start, size_t end, search wanted, uint32_t *numbers) {
    const shmc_pool *pool = p->client->pool;
    size_t position = find_live(p, start, end, numbers);
    /* From the first chunk that is not committed on, each writer must be checked. Without a
     * daemon, nobody else would notice that one has died. */
    for (uint64_t alive = p->client->id; wanted != FIND_LIVE && position < end; position++) {
        full_key key = prefix_key(p, position);
        found_entry found = index_find(pool, &key, wanted);
        if (!found.number || (state_of(found.word) == WRITING &&
                              !reservation_is_valid(pool, found, pool_now(pool), &alive)))
            break;
        if (numbers)
            numbers[position - start] = found.number;
    }
    return position;
}

static void classify(const prefix *p, prefix_use *use, search wanted, shmc_usage usage) {
    const shmc_pool *pool = p->client->pool;
    full_key key = prefix_key(p, p->length - 1);
    uint8_t request_hash = policy_request_hash(&key);
    request_info last = {0};
    size_t known = use->present;
    if (known) {
        key = prefix_key(p, known - 1);
        last = policy_request_of(entry_at(pool, index_find(pool, &key, wanted).number));
    }
    bool seen_before = known && last.request_hash == request_hash;
    for (size_t i = known; i < MIN(p->length, known + GHOST_GAP); i++) {
        key = prefix_key(p, i);
        ghost g;
        if (!ghost_find(pool, &key, &g))
            continue;
        known = i + 1;
        use->evicted++;
        last =
            (request_info){g.kind, (uint8_t)~request_hash, g.was_in_use ? SHMC_IN_USE : SHMC_PLAIN};
    }
    /* A store of a prompt that is all present is no new turn. Nor is a later call of a request that
     * has said that its prefix is in use. */
    bool is_store = wanted != FIND_LIVE;
    bool stores_nothing = is_store && seen_before && use->present == p->length;
    bool continues = usage != SHMC_PLAIN && last.usage == SHMC_IN_USE && 2 * known > p->length &&
                     (is_store || seen_before);
    use->request =
        stores_nothing || continues ? last : policy_classify(p->length, known, last, request_hash);
    use->request.request_hash = request_hash;
    use->request = policy_with_usage(use->request, usage);
}

static void mark_chunk(const shmc_pool *pool, entry *e, request_info request,
                       prefix_purpose purpose) {
    request_info last = policy_request_of(e);
    bool same_request = last.request_hash == request.request_hash;
    bool continues = request.usage == SHMC_IN_USE && last.usage == SHMC_IN_USE &&
                     (same_request || purpose == FOR_STORE);
    /* A request is one hit, however many calls it makes. Its lookup has counted that hit. */
    if (request.usage >= SHMC_ENDED || continues)
        policy_continue(pool, e, request);
    else if (purpose == FOR_LOOKUP || !same_request)
        policy_mark(pool, e, request);
    else
        policy_refresh(pool, e);
}

prefix_use prefix_mark(const prefix *p, prefix_purpose purpose, shmc_usage usage,
                       uint32_t lease_ms) {
    const shmc_pool *pool = p->client->pool;
    search wanted = purpose == FOR_LOOKUP ? FIND_LIVE : FIND_LIVE_OR_WRITING;
    uint32_t numbers[ON_STACK];
    prefix_use use = {.present = prefix_find(p, 0, MIN(p->length, ON_STACK), wanted, numbers)};
    if (use.present == ON_STACK)
        use.present = prefix_find(p, ON_STACK, p->length, wanted, NULL);
    if (p->length)
        classify(p, &use, wanted, usage);

    /* A prefix in use times out from the end of its lease, so it needs one, however short. */
    uint64_t lease = lease_ms ? pool_deadline(pool, lease_ms) : 0;
    if (!lease && usage == SHMC_IN_USE)
        lease = pool_now(pool);

    /* An entry may have been reused since it was found. That is safe, as marks and leases only
     * guide eviction (rule 1). */
    for (size_t start = 0; start < use.present; start += ON_STACK) {
        size_t end = MIN(use.present, start + ON_STACK);
        if (start)
            end = prefix_find(p, start, end, wanted, numbers);
        for (size_t i = 0; i < end - start; i++) {
            entry *e = entry_at(pool, numbers[i]);
            if (lease)
                entry_lease(pool, e, lease);
            mark_chunk(pool, e, use.request, purpose);
        }
    }
    return use;
}
