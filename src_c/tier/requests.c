/* The queue of requests to the daemon. tier/area.h has a slot's states. */
#include <string.h>

#include "sync/liveness.h"

enum { BODY_WORDS = sizeof(shmc_tier_request) / 8, OPTION_BITS = 8, REPLY_BITS = 24 };

typedef union {
    shmc_tier_request request;
    uint64_t words[BODY_WORDS];
} request_body;

static uint64_t word_for(uint64_t about, request_state state) { return about << 2 | state; }

/* A ticket's remainder is its slot. */
static request_slot *slot_of(const shmc_pool *pool, uint64_t ticket) {
    return &pool->tier->requests[ticket % TIER_REQUESTS];
}

int64_t shmc_tier_ask(shmc_client *client, const char *keys, size_t count, unsigned options) {
    int status = client_ready(client);
    if (status != SHMC_OK)
        return status;
    if (!count || count > SHMC_TIER_WINDOW)
        return SHMC_BAD_KEY;
    request_body body = {.request = {.count = count, .is_delete = !!(options & SHMC_TIER_DELETE)}};
    text_load(body.request.namespace_name, client->ns->name, sizeof body.request.namespace_name);
    memcpy(body.request.keys, keys, count * sizeof(shmc_key));

    tier_area *area = client->pool->tier;
    for (size_t i = 0; i < TIER_REQUESTS; i++) {
        request_slot *slot = &area->requests[i];
        uint64_t free_word = REQUEST_FREE;
        if (!atomic_compare_exchange_strong(&slot->word, &free_word,
                                            word_for(client->id, REQUEST_FILLING)))
            continue;
        /* A daemon that sees any of the new body then sees that the word has changed. */
        atomic_thread_fence(memory_order_release);
        for (size_t w = 0; w < BODY_WORDS; w++)
            STORE(slot->body[w], body.words[w]);
        uint64_t ticket = (ADD(area->tickets, 1) + 1) * TIER_REQUESTS + i;
        STORE(area->options[i], ticket << OPTION_BITS | (uint8_t)options);
        atomic_store(&slot->word, word_for(ticket, REQUEST_ASKED));
        shmc_tier_ring_doorbell(client->pool, SHMC_TIER_ASKED);
        return (int64_t)ticket;
    }
    return 0;
}

int shmc_tier_is_open(const shmc_pool *pool, uint64_t ticket) {
    uint64_t word = atomic_load(&slot_of(pool, ticket)->word);
    return word == word_for(ticket, REQUEST_ASKED) || word == word_for(ticket, REQUEST_SERVING);
}

void shmc_tier_finish(shmc_pool *pool, uint64_t ticket) {
    _Atomic uint64_t *word = &slot_of(pool, ticket)->word;
    uint64_t seen = atomic_load(word);
    while (seen == word_for(ticket, REQUEST_ASKED) || seen == word_for(ticket, REQUEST_SERVING))
        if (atomic_compare_exchange_weak(word, &seen, REQUEST_FREE)) {
            shmc_tier_ring_doorbell(pool, SHMC_TIER_ANSWERED);
            return;
        }
}

static request_slot *oldest_asked(const shmc_pool *pool, uint64_t *its_word) {
    request_slot *oldest = NULL;
    for (size_t i = 0; i < TIER_REQUESTS; i++) {
        uint64_t word = atomic_load(&pool->tier->requests[i].word);
        if (word % 4 == REQUEST_ASKED && (!oldest || word < *its_word)) {
            oldest = &pool->tier->requests[i];
            *its_word = word;
        }
    }
    return oldest;
}

uint64_t shmc_tier_take(shmc_pool *pool, shmc_tier_request *request, unsigned *options) {
    uint64_t word = 0;
    for (request_slot *slot; (slot = oldest_asked(pool, &word));) {
        request_body body;
        for (size_t w = 0; w < BODY_WORDS; w++)
            body.words[w] = LOAD(slot->body[w]);
        uint64_t ticket = word >> 2;
        uint64_t tagged_options = LOAD(pool->tier->options[slot - pool->tier->requests]);
        atomic_thread_fence(memory_order_acquire);
        if (!atomic_compare_exchange_strong(&slot->word, &word, word_for(ticket, REQUEST_SERVING)))
            continue;
        *request = body.request;
        request->count = MIN(request->count, SHMC_TIER_WINDOW);
        request->namespace_name[sizeof request->namespace_name - 1] = '\0';
        *options = tagged_options >> OPTION_BITS == ticket ? (uint8_t)tagged_options : 0;
        return ticket;
    }
    return 0;
}

static _Atomic uint64_t *reply_word(const shmc_pool *pool, uint64_t ticket) {
    return &pool->tier->replies[ticket / TIER_REQUESTS % TIER_REPLIES];
}

void shmc_tier_set_reply(shmc_pool *pool, uint64_t ticket, const shmc_tier_reply *reply) {
    uint64_t fields = (uint64_t)(reply->outcome << 16 | reply->reached << 8 | reply->before_remote);
    atomic_store(reply_word(pool, ticket), ticket << REPLY_BITS | fields);
}

int shmc_tier_get_reply(const shmc_pool *pool, uint64_t ticket, shmc_tier_reply *reply) {
    uint64_t word = atomic_load(reply_word(pool, ticket));
    *reply = (shmc_tier_reply){(uint8_t)word, (uint8_t)(word >> 8), (uint8_t)(word >> 16)};
    return (word ^ ticket << REPLY_BITS) >> REPLY_BITS == 0;
}

void shmc_tier_sweep(shmc_pool *pool) {
    for (size_t i = 0; i < TIER_REQUESTS; i++) {
        _Atomic uint64_t *word = &pool->tier->requests[i].word;
        uint64_t seen = atomic_load(word);
        /* Rule 3: a client that is only stopped keeps its slot. */
        if (seen % 4 == REQUEST_FILLING && !client_is_alive(pool, seen >> 2))
            atomic_compare_exchange_strong(word, &seen, REQUEST_FREE);
    }
}

uint8_t *shmc_tier_owed_removals(shmc_pool *pool) { return pool->tier->owed_removals; }
