/* Numbering a trace's blocks. A block is an id after a given prefix, so the blocks form a trie. */
#include <stdlib.h>

#include "pool.h"
#include "replay/replay.h"

#define ROOT UINT32_MAX
#define UNNUMBERED UINT32_MAX

typedef struct {
    int64_t id;
    uint32_t parent;
} trie_node;

/* The nodes, and a hash table with linear probing whose slots hold a node's number plus one. */
typedef struct {
    trie_node *nodes;
    uint32_t count;
    uint32_t *slots;
    uint32_t slot_count;
} trie;

static bool is_node(const trie *t, uint32_t number, trie_node node) {
    return t->nodes[number].id == node.id && t->nodes[number].parent == node.parent;
}

static uint32_t find_or_add(trie *t, trie_node node) {
    /* Most blocks were first seen right after their parent, which saves a cache miss. */
    uint32_t next = node.parent + 1;
    if (next < t->count && is_node(t, next, node))
        return next;
    uint64_t hash =
        mix((uint64_t)node.id ^ UINT64_C(0xd1b54a32d192ed03), UINT64_C(0x9e3779b97f4a7c15));
    uint32_t slot =
        scale((uint32_t)mix(hash ^ node.parent, UINT64_C(0xaef17502108ef2d9)), t->slot_count);
    for (; t->slots[slot]; slot = (slot + 1) % t->slot_count)
        if (is_node(t, t->slots[slot] - 1, node))
            return t->slots[slot] - 1;
    t->nodes[t->count] = node;
    t->slots[slot] = ++t->count;
    return t->count - 1;
}

/* An earlier turn of the same conversation may have numbered the start of the request. */
static void number_request(trie *t, const int64_t *ids, uint32_t *blocks, uint32_t length) {
    uint32_t depth = length;
    while (depth && blocks[depth - 1] == UNNUMBERED)
        depth--;
    for (; depth < length; depth++)
        blocks[depth] = find_or_add(t, (trie_node){ids[depth], depth ? blocks[depth - 1] : ROOT});
}

int64_t shmc_replay_number(const int64_t *ids, size_t id_count, const shmc_replay_event *requests,
                           size_t request_count, uint32_t *blocks) {
    trie t = {.nodes = malloc((id_count + 1) * sizeof *t.nodes),
              .slots = calloc(2 * id_count + 1, sizeof *t.slots),
              .slot_count = (uint32_t)(2 * id_count + 1)};
    bool allocated = t.nodes && t.slots;
    for (size_t i = 0; i < id_count; i++)
        blocks[i] = UNNUMBERED;
    for (size_t i = 0; allocated && i < request_count; i++)
        number_request(&t, ids + requests[i].start, blocks + requests[i].start, requests[i].length);
    free(t.nodes);
    free(t.slots);
    return allocated ? (int64_t)t.count : SHMC_SYSTEM;
}
