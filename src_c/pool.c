/* The file: where its parts lie and how it is opened. */
#include "pool.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <time.h>
#include <unistd.h>

#include "memory.h"

#define MIN_POOL (UINT64_C(16) << 20)
#define MAX_POOL (UINT64_C(4) << 40)
#define MAX_ENTRIES (UINT64_C(1) << 28)

static void *next_region(shmc_pool *pool, uint64_t bytes) {
    void *part = pool->base + pool->data_offset;
    pool->data_offset += (bytes + SHMC_PAGE - 1) / SHMC_PAGE * SHMC_PAGE;
    return part;
}

void pool_lay_out(shmc_pool *pool, void *base, const pool_shape *shape) {
    pool->base = base;
    pool->size = shape->size;
    pool->seed = shape->seed;
    uint64_t usable = shape->capacity_limit ? MIN(shape->capacity_limit, shape->size) : shape->size;
    uint64_t chunks = MIN(usable / shape->min_chunk, MAX_ENTRIES);
    pool->entry_count = (uint32_t)MAX(chunks, 1) + FIRST_ENTRY;
    pool->bucket_count = pool->entry_count * 2 / BUCKET_SLOTS + 8;
    pool->ghost_count = pool->entry_count * GHOSTS_PER_ENTRY;
    pool->namespace_count = shape->size < (UINT64_C(512) << 20) ? 128 : SHMC_MAX_NAMESPACES;

    pool->data_offset = 0;
    pool->header = next_region(pool, sizeof(pool_header));
    pool->clients = next_region(pool, SHMC_MAX_CLIENTS * sizeof(client_slot));
    pool->namespaces = next_region(pool, pool->namespace_count * sizeof(namespace_slot));
    pool->policy = next_region(pool, sizeof(policy_state) + sizeof(fence_table));
    pool->fences = (fence_table *)(pool->policy + 1);
    pool->tier = next_region(pool, TIER_AREA_BYTES);
    pool->index = next_region(pool, pool->bucket_count * sizeof(index_bucket));
    pool->ghosts = next_region(pool, pool->ghost_count * sizeof(uint64_t));
    pool->entries = next_region(pool, pool->entry_count * sizeof(entry));
    pool->capacity = (uint32_t)(MIN(usable, shape->size - pool->data_offset) / SHMC_PAGE);
    pool->region_shift = 0;
    while (pool->capacity >> pool->region_shift >= REGIONS)
        pool->region_shift++;
}

uint64_t pool_checksum(const pool_shape *shape) {
    const uint64_t fields[] = {shape->size, shape->min_chunk, shape->capacity_limit, shape->seed};
    uint64_t sum = MAGIC_POOL;
    for (size_t i = 0; i < sizeof fields / sizeof *fields; i++)
        sum = mix(sum ^ fields[i], UINT64_C(0x9e3779b97f4a7c15));
    return sum;
}

static bool lies_on(int fd, uint32_t file_system) {
    struct statfs system;
    return fstatfs(fd, &system) == 0 && (uint32_t)system.f_type == file_system;
}

static bool on_hugetlbfs(int fd) { return lies_on(fd, HUGETLBFS_MAGIC); }

int shmc_begin(int fd) {
    const uint64_t magic = MAGIC_UNFINISHED;
    if (!on_hugetlbfs(fd))
        return pwrite(fd, &magic, sizeof magic, 0) == sizeof magic ? SHMC_OK : SHMC_SYSTEM;

    /* hugetlbfs has no write(). There, a file with no page also counts as unfinished. */
    struct stat file;
    if (fstat(fd, &file) != 0)
        return SHMC_SYSTEM;
    void *page = shmc_map(fd, (size_t)file.st_blksize);
    if (!page)
        return SHMC_SYSTEM;
    memcpy(page, &magic, sizeof magic);
    shmc_unmap(page, (size_t)file.st_blksize);
    return SHMC_OK;
}

typedef struct {
    uint64_t magic, version;
    pool_shape shape;
    uint64_t checksum;
} preamble;

static int read_shape(int fd, pool_shape *shape, uint64_t *found) {
    preamble first = {0};
    struct stat file;
    /* The magic number is read before the rest, which is complete once it is there. */
    uint64_t magic = 0;
    ssize_t length = pread(fd, &magic, sizeof magic, 0);
    if (length < 0 || fstat(fd, &file) != 0)
        return SHMC_SYSTEM;
    if (length == 0 || magic == MAGIC_UNFINISHED || (file.st_blocks == 0 && on_hugetlbfs(fd)))
        return SHMC_UNFINISHED;
    if (magic != MAGIC_POOL)
        return SHMC_NOT_A_POOL;
    if (pread(fd, &first, sizeof first, 0) != sizeof first)
        return SHMC_DAMAGED;
    *found = first.version;
    if (first.version != SHMC_FORMAT_VERSION)
        return SHMC_BAD_VERSION;
    *shape = first.shape;
    if (first.checksum != pool_checksum(shape) || shape->size < MIN_POOL ||
        shape->size > MAX_POOL || shape->min_chunk < SHMC_PAGE)
        return SHMC_DAMAGED;
    *found = shape->size;
    return shape->size == (uint64_t)file.st_size ? SHMC_OK : SHMC_BAD_SIZE;
}

/* How far this time namespace's monotonic clock runs ahead of the machine's. */
static int64_t read_clock_offset(void) {
    long long seconds = 0, nanoseconds = 0;
    FILE *offsets = fopen("/proc/self/timens_offsets", "re");
    if (!offsets)
        return 0;
    int fields = fscanf(offsets, "%*s %lld %lld", &seconds, &nanoseconds);
    fclose(offsets);
    return fields == 2 ? seconds * (int64_t)SECOND + nanoseconds : 0;
}

static uint64_t read_kernel_id(void) {
    FILE *boot_id = fopen("/proc/sys/kernel/random/boot_id", "re");
    if (!boot_id)
        return 0;
    uint64_t hash = 0;
    for (int c; (c = fgetc(boot_id)) != EOF;)
        hash = mix(hash ^ (uint64_t)c, UINT64_C(0x9e3779b97f4a7c15));
    fclose(boot_id);
    return hash;
}

int shmc_open(int fd, shmc_pool **opened, uint64_t *found) {
    pool_shape shape;
    int status = read_shape(fd, &shape, found);
    if (status != SHMC_OK)
        return status;
    shmc_pool *pool = calloc(1, sizeof *pool);
    if (!pool)
        return SHMC_SYSTEM;
    pool->fd = fcntl(fd, F_DUPFD_CLOEXEC, 3);
    struct stat file;
    void *base = pool->fd < 0 || fstat(fd, &file) != 0 ? NULL : shmc_map(fd, shape.size);
    if (!base) {
        int cause = errno;
        if (pool->fd >= 0)
            close(pool->fd);
        free(pool);
        errno = cause;
        return SHMC_SYSTEM;
    }
    pool_lay_out(pool, base, &shape);
    pool->device = file.st_dev;
    pool->inode = file.st_ino;
    pool->clock_offset = read_clock_offset();
    pool->kernel_id = read_kernel_id();
    pool->on_home_kernel = lies_on(fd, TMPFS_MAGIC) || on_hugetlbfs(fd);
    pool->references = 1;
    *opened = pool;
    return SHMC_OK;
}

void shmc_close(shmc_pool *pool) {
    if (atomic_fetch_sub(&pool->references, 1) > 1)
        return;
    shmc_unmap(pool->base, pool->size);
    close(pool->fd);
    free(pool);
}

void *shmc_base(const shmc_pool *pool) { return pool->base; }
uint64_t shmc_size(const shmc_pool *pool) { return pool->size; }
uint64_t shmc_id(const shmc_pool *pool) { return pool->seed; }

void shmc_set_pin_timeout(shmc_pool *pool, uint32_t ms) { STORE(pool->header->pin_timeout_ms, ms); }

uint64_t pool_now(const shmc_pool *pool) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * SECOND + (uint64_t)now.tv_nsec - (uint64_t)pool->clock_offset;
}

void text_store(_Atomic char *shared, const char *text, size_t size) {
    size_t length = strnlen(text, size - 1);
    for (size_t i = 0; i < length; i++)
        STORE(shared[i], text[i]);
    STORE(shared[length], '\0');
}

void text_load(char *text, const _Atomic char *shared, size_t size) {
    size_t length = 0;
    while (length < size - 1 && (text[length] = LOAD(shared[length])))
        length++;
    text[length] = '\0';
}
