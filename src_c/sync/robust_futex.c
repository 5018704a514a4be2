/* Fast detection of a thread that dies while it holds the writer lock.
 *
 * The liveness lock of sync/liveness.c is released only when the kernel has freed all of a
 * process's memory, which takes seconds for an engine. The kernel marks a robust futex before that
 * begins. So a thread arms the futex in its client's slot for as long as it holds the writer lock.
 *
 * The C library registers a robust list for each thread. Its field `list_op_pending` names one
 * futex, on which the kernel sets FUTEX_OWNER_DIED if it holds the dying thread's id. Only one
 * client's threads ever name a given futex, so equal ids in two PID namespaces do no harm.
 *
 * If a thread has no robust list, its futex is never marked, and waiters use the liveness lock. */
#include "sync/robust_futex.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

typedef struct {
    uint32_t id;
    unsigned forks;
    struct robust_list_head *futexes;
} thread_info;

static const thread_info *this_thread(const shmc_client *client) {
    static _Thread_local thread_info info;
    if (!info.id || info.forks != client->forks) {
        size_t size;
        info = (thread_info){(uint32_t)syscall(SYS_gettid), client->forks, NULL};
        syscall(SYS_get_robust_list, 0, &info.futexes, &size);
    }
    return &info;
}

static void set_pending(const thread_info *thread, _Atomic uint32_t *futex) {
    struct robust_list_head *head = thread->futexes;
    /* The kernel reads this in the thread's own context, as a signal handler would. */
    atomic_signal_fence(memory_order_seq_cst);
    if (head)
        head->list_op_pending = futex ? (void *)((char *)futex - head->futex_offset) : NULL;
    atomic_signal_fence(memory_order_seq_cst);
}

bool robust_futex_arm(shmc_client *client) {
    const thread_info *thread = this_thread(client);
    uint32_t unarmed = 0;
    set_pending(thread, &client->slot->robust_futex);
    if (atomic_compare_exchange_strong(&client->slot->robust_futex, &unarmed, thread->id))
        return true;
    set_pending(thread, NULL);
    return false;
}

void robust_futex_disarm(shmc_client *client) {
    atomic_store_explicit(&client->slot->robust_futex, 0, memory_order_release);
    set_pending(this_thread(client), NULL);
}

/* If the slot now belongs to another client, then client `id` has gone, so a true answer is right.
 */
bool robust_futex_owner_died(const shmc_pool *pool, uint64_t id) {
    return atomic_load(&pool->clients[id % SHMC_MAX_CLIENTS].robust_futex) & FUTEX_OWNER_DIED;
}
