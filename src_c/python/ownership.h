/* Cells that own a resource, and their destructors. _pool/ownership.py explains their use. Like
 * shmcache.h, this file is handed to cffi. A destructor does nothing to an empty cell. */
#ifndef SHMC_PYTHON_OWNERSHIP_H
#define SHMC_PYTHON_OWNERSHIP_H

#include "shmcache.h"

void shmc_drop_pool(shmc_pool **cell);
void shmc_drop_client(shmc_client **cell);
/* An empty cell holds -1. */
void shmc_drop_descriptor(int *cell);

/* A mapping of a file, with a descriptor of its own. It is empty while `base` is NULL. */
typedef struct {
    int fd;
    void *base;
    size_t size;
} shmc_mapped_file;

/* SHMC_OK or SHMC_SYSTEM. */
int shmc_map_file(int fd, size_t size, shmc_mapped_file *cell);
void shmc_drop_mapped_file(shmc_mapped_file *cell);

#endif
