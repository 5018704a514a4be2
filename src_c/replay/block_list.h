/* Lists of blocks in order of use, for the simulated caches. A block is in at most one list. */
#ifndef SHMC_REPLAY_BLOCK_LIST_H
#define SHMC_REPLAY_BLOCK_LIST_H

#include <stdint.h>

typedef struct block_node block_node;

typedef struct {
    block_node *oldest, *newest;
    uint32_t length;
} block_list;

struct block_node {
    block_list *list; /* NULL if it is in none */
    block_node *older, *newer;
};

static inline void block_remove(block_node *node) {
    block_list *list = node->list;
    if (!list)
        return;
    *(node->older ? &node->older->newer : &list->oldest) = node->newer;
    *(node->newer ? &node->newer->older : &list->newest) = node->older;
    list->length--;
    node->list = NULL;
}

static inline void block_make_newest(block_list *list, block_node *node) {
    block_remove(node);
    *node = (block_node){list, list->newest, NULL};
    *(list->newest ? &list->newest->newer : &list->oldest) = node;
    list->newest = node;
    list->length++;
}

static inline void block_make_oldest(block_list *list, block_node *node) {
    block_remove(node);
    *node = (block_node){list, NULL, list->oldest};
    *(list->oldest ? &list->oldest->older : &list->newest) = node;
    list->oldest = node;
    list->length++;
}

#endif
