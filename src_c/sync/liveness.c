/* Clients, and who among them is alive.
 *
 * Process ids mean nothing across PID namespaces, so a client proves that it lives by holding a
 * lock on the byte of the file whose offset is its id. Ids are never reused. The lock belongs to
 * an open file description that only one mapping refers to, and a fork leaves that mapping out:
 * the lock lasts exactly as long as the address space that could still write to the pool. */
#include "sync/liveness.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define PROBE_INTERVAL (5 * MILLISECOND)
/* A device may finish a dead process's transfers after its address space has gone. */
#define DMA_GRACE SECOND

/* This is held while a liveness lock's descriptor is open, so that no child inherits it. */
static pthread_mutex_t fork_mutex = PTHREAD_MUTEX_INITIALIZER;
static unsigned forks;

static void block_forks(void) { pthread_mutex_lock(&fork_mutex); }
static void allow_forks(void) { pthread_mutex_unlock(&fork_mutex); }

static void enter_child(void) {
    forks++;
    allow_forks();
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(block_forks, allow_forks, enter_child);
}

static struct flock lock_on(uint64_t byte) {
    return (struct flock){.l_type = F_WRLCK, .l_start = (off_t)byte, .l_len = 1};
}

/* A program may close descriptors that it does not own, and another file then gets the number. */
static bool descriptor_is_intact(const shmc_pool *pool) {
    struct stat file;
    return fstat(pool->fd, &file) == 0 && file.st_dev == pool->device && file.st_ino == pool->inode;
}

static int lock_and_map(int fd, uint64_t byte, liveness_lock *held) {
    struct flock lock = lock_on(byte);
    struct stat file;
    if (fcntl(fd, F_OFD_SETLK, &lock) != 0)
        return errno == EAGAIN || errno == EACCES ? SHMC_EXISTS : SHMC_SYSTEM;
    if (fstat(fd, &file) != 0)
        return SHMC_SYSTEM;
    size_t length = (size_t)file.st_blksize;
    void *page = mmap(NULL, length, PROT_NONE, MAP_SHARED, fd, 0);
    if (page == MAP_FAILED)
        return SHMC_SYSTEM;
    if (madvise(page, length, MADV_DONTFORK) != 0) {
        munmap(page, length);
        return SHMC_SYSTEM;
    }
    *held = (liveness_lock){page, length};
    return SHMC_OK;
}

int liveness_take(const shmc_pool *pool, uint64_t byte, liveness_lock *held) {
    if (!descriptor_is_intact(pool)) {
        errno = EBADF;
        return SHMC_SYSTEM;
    }
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", pool->fd);
    block_forks();
    int fd = open(path, O_RDWR | O_CLOEXEC);
    int status = fd < 0 ? SHMC_SYSTEM : lock_and_map(fd, byte, held);
    int cause = errno;
    if (fd >= 0)
        close(fd);
    allow_forks();
    errno = cause;
    return status;
}

void liveness_drop(liveness_lock *held) {
    if (held->page)
        munmap(held->page, held->length);
    held->page = NULL;
}

/* The lock is a shared one, so that two callers do not take each other for the client. */
bool liveness_can_take(const shmc_pool *pool, uint64_t id) {
    struct flock lock = lock_on(id % (UINT64_C(1) << CLIENT_ID_BITS));
    lock.l_type = F_RDLCK;
    if (!descriptor_is_intact(pool) || fcntl(pool->fd, F_OFD_SETLK, &lock) != 0)
        return false;
    lock.l_type = F_UNLCK;
    fcntl(pool->fd, F_OFD_SETLK, &lock);
    return true;
}

/* The home kernel grants a write lease only to the file's sole user, and counts a sandbox as one.
 * An open that meets the lease sends a signal, so one is chosen that is ignored by default. */
void liveness_note_if_alone(const shmc_pool *pool) {
    if (!pool->on_home_kernel || !descriptor_is_intact(pool) ||
        fcntl(pool->fd, F_SETSIG, SIGURG) != 0 || fcntl(pool->fd, F_SETLEASE, F_WRLCK) != 0)
        return;
    for (size_t i = 0; i < SHMC_MAX_CLIENTS; i++)
        STORE(pool->clients[i].on_home_kernel, atomic_load(&pool->clients[i].id));
    fcntl(pool->fd, F_SETLEASE, F_UNLCK);
}

bool client_is_alive(const shmc_pool *pool, uint64_t id) {
    struct flock lock = lock_on(id % (UINT64_C(1) << CLIENT_ID_BITS));
    /* Rule 3: if the kernel cannot be asked, the client counts as alive. */
    return fcntl(pool->fd, F_OFD_GETLK, &lock) != 0 || lock.l_type != F_UNLCK ||
           !descriptor_is_intact(pool);
}

bool client_free_slot(const shmc_pool *pool, uint64_t id) {
    client_slot *slot = &pool->clients[id % SHMC_MAX_CLIENTS];
    uint32_t joined = LOAD(slot->joined_namespace);
    if (joined && joined <= pool->namespace_count)
        STORE(pool->namespaces[joined - 1].last_occupied, pool_now(pool));
    return atomic_compare_exchange_strong(&slot->id, &id, 0);
}

bool client_is_gone(const shmc_pool *pool, uint64_t id, uint64_t now) {
    client_slot *slot = &pool->clients[id % SHMC_MAX_CLIENTS];
    if (atomic_load(&slot->id) != id)
        return true;
    if (now - LOAD(slot->alive_at) < PROBE_INTERVAL)
        return false;
    if (client_is_alive(pool, id)) {
        STORE(slot->alive_at, now);
        STORE(slot->found_dead_at, 0); /* a stalled caller may have set it for the last owner */
        /* Its lock can be seen from home, so it is at home. Clients before version 0.3 do not
         * record that. */
        if (pool->on_home_kernel)
            STORE(slot->on_home_kernel, id);
        return false;
    }
    if (LOAD(slot->uses_dma)) {
        uint64_t found_at = 0;
        now = pool_now(pool); /* the caller may have read the clock before the death */
        if (atomic_compare_exchange_strong(&slot->found_dead_at, &found_at, now) ||
            is_running(pool, found_at + DMA_GRACE, now))
            return false;
    }
    if (client_free_slot(pool, id))
        ADD(pool->header->dead_clients, 1);
    return true;
}

void client_reap(const shmc_pool *pool, size_t most) {
    uint64_t now = pool_now(pool);
    for (size_t i = 0; i < SHMC_MAX_CLIENTS && most; i++) {
        uint64_t id = atomic_load(&pool->clients[i].id);
        if (id && !client_is_gone(pool, id, now))
            most--;
    }
}

unsigned fork_count(void) { return forks; }

bool client_is_forked(const shmc_client *client) { return client->forks != forks; }

int shmc_usable(const shmc_client *client) {
    if (client && client_is_forked(client))
        return SHMC_FORKED;
    return client && !LOAD(client->retired) ? SHMC_OK : SHMC_CLOSED;
}

int client_ready(const shmc_client *client) {
    int status = shmc_usable(client);
    return status == SHMC_OK && !client->ns ? SHMC_NO_NAMESPACE : status;
}
