/* Making a new pool in a file that already has its size and its pages. */
#include <string.h>

#include "alloc/extents.h"
#include "evict/policy.h"

void shmc_format(void *base, const shmc_config *config) {
    pool_shape shape = {config->size, config->min_chunk, config->capacity_limit, config->seed};
    shmc_pool pool = {0};
    pool_lay_out(&pool, base, &shape);
    pool_header *header = pool.header;

    /* An earlier creator may have died half way through this. */
    memset(pool.base + sizeof header->magic, 0, pool.data_offset - sizeof header->magic);
    header->version = SHMC_FORMAT_VERSION;
    header->shape = shape;
    header->shape_checksum = pool_checksum(&shape);
    header->huge_page_bytes = config->huge_page_bytes;
    STORE(header->pin_timeout_ms, config->pin_timeout_ms);
    STORE(header->entries_used, FIRST_ENTRY);
    extent_format(&pool);
    policy_format(&pool);
    atomic_store(&header->magic, MAGIC_POOL);
}
