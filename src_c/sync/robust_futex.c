/* A client's will, which a thread signs for as long as it holds the writer lock.
 *
 * The proof of life in sync/liveness.c ends only when the kernel has freed all of a process's
 * memory, which for an engine takes seconds. A robust futex is marked before that begins. Each
 * thread has a place, set up by the C library, to name the futex that it is about to take; the
 * kernel marks that futex if it holds the dying thread's id. Only one client's threads name a will,
 * so equal ids in two PID namespaces do no harm.
 *
 * Where a thread has no such place the will is never executed, and the slower proof serves. */
#include "sync/robust_futex.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

typedef struct {
    uint32_t id;
    unsigned forks;
    struct robust_list_head *futexes;
} thread_facts;

static const thread_facts *this_thread(const shmc_client *client) {
    static _Thread_local thread_facts facts;
    if (!facts.id || facts.forks != client->forks) {
        size_t size;
        facts = (thread_facts){(uint32_t)syscall(SYS_gettid), client->forks, NULL};
        syscall(SYS_get_robust_list, 0, &facts.futexes, &size);
    }
    return &facts;
}

static void name_futex(const thread_facts *thread, _Atomic uint32_t *futex) {
    struct robust_list_head *head = thread->futexes;
    /* To the thread, its death is like a signal. */
    atomic_signal_fence(memory_order_seq_cst);
    if (head)
        head->list_op_pending = futex ? (void *)((char *)futex - head->futex_offset) : NULL;
    atomic_signal_fence(memory_order_seq_cst);
}

bool robust_futex_arm(shmc_client *client) {
    const thread_facts *thread = this_thread(client);
    uint32_t nobody = 0;
    name_futex(thread, &client->slot->robust_futex);
    if (atomic_compare_exchange_strong(&client->slot->robust_futex, &nobody, thread->id))
        return true;
    name_futex(thread, NULL);
    return false;
}

void robust_futex_disarm(shmc_client *client) {
    atomic_store_explicit(&client->slot->robust_futex, 0, memory_order_release);
    name_futex(this_thread(client), NULL);
}

/* If the slot has passed to another client, this one has gone in any case. */
bool robust_futex_owner_died(const shmc_pool *pool, uint64_t id) {
    return atomic_load(&pool->clients[id % SHMC_MAX_CLIENTS].robust_futex) & FUTEX_OWNER_DIED;
}
