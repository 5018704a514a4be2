/* The ledger's two tables: a membership for each entry, and then the accounts. */
#include "evict/ledger.h"

#include <string.h>

#include "table/entry.h"
#include "table/origin.h"

#define NAME_SEAL (~TENANT_MASK)
/* A ghost has a fingerprint from this bit up, so one that replaces a count makes it absurd. */
#define MOST_COUNTED (UINT64_C(1) << 38)

enum {
    ENTRIES_PER_ACCOUNT = 8,
    PROBES = 8, /* a tenant's account is one of so many in a row */
    MEMBER_SEAL = 3,
    GENERATIONS = 128,
    EDITIONS = 256,
};

/* The seal lies in the top bits of a ghost's kind, which no kind sets together. */
typedef struct {
    uint64_t position : 25, generation : 7, is_listed : 1, unused : 2, seal : 2, pages : 19,
        edition : 8;
} membership;

typedef struct {
    _Atomic uint64_t membership;
    list_links links;
} member;

static_assert(sizeof(membership) == 8 && KINDS <= MEMBER_SEAL << 3, "a ghost could be a member");
static_assert(sizeof(member) + sizeof(tenant_account) / ENTRIES_PER_ACCOUNT ==
                  GHOSTS_PER_ENTRY / 2 * 8,
              "the ledger takes half of the ghosts' table");

static member *members(const shmc_pool *pool) {
    return (member *)(pool->ghosts + pool->ghost_count / 2);
}

static member *member_at(const shmc_pool *pool, uint32_t number) {
    return &members(pool)[number < pool->entry_count ? number : NONE];
}

/* ---- Accounts ---- */

/* A table of so few ghosts does not fill its page, so the least number of accounts fits too. */
uint32_t ledger_size(const shmc_pool *pool) {
    return MAX(pool->entry_count / ENTRIES_PER_ACCOUNT, PROBES);
}

tenant_account *ledger_at(const shmc_pool *pool, uint32_t position) {
    return (tenant_account *)(members(pool) + pool->entry_count) + position;
}

uint64_t ledger_tenant(const tenant_account *a) {
    uint64_t name = LOAD(a->name);
    return (name & NAME_SEAL) == NAME_SEAL ? name & TENANT_MASK : 0;
}

static bool is_open(const shmc_pool *pool, const tenant_account *a) {
    return ledger_tenant(a) && LOAD(a->opened_for) == LOAD(a->name) &&
           LOAD(a->pages) <= pool->capacity;
}

uint32_t ledger_pages(const shmc_pool *pool, const tenant_account *a) {
    return is_open(pool, a) ? LOAD(a->pages) : 0;
}

/* The tenant's account if it has one, and otherwise the one that it should take. */
static tenant_account *probe(const shmc_pool *pool, uint64_t tenant) {
    uint32_t bits = (uint32_t)mix(tenant ^ pool->seed, UINT64_C(0x9e3779b97f4a7c15));
    tenant_account *first = ledger_at(pool, scale(bits, ledger_size(pool) - PROBES + 1));
    for (tenant_account *a = first; a < first + PROBES; a++)
        if (ledger_tenant(a) == tenant)
            return a;
    tenant_account *least = first;
    for (tenant_account *a = first; a < first + PROBES; a++) {
        if (!ledger_tenant(a))
            return a;
        if (ledger_pages(pool, a) < ledger_pages(pool, least))
            least = a;
    }
    return least;
}

tenant_account *ledger_find(const shmc_pool *pool, uint64_t tenant) {
    tenant_account *a = tenant && ledger_exists(pool) ? probe(pool, tenant) : NULL;
    return a && ledger_tenant(a) == tenant ? a : NULL;
}

/* As ledger_find, but a tenant with no account takes one that holds at most `most_pages`. */
static tenant_account *claim(const shmc_pool *pool, uint64_t tenant, uint32_t most_pages) {
    if (!ledger_exists(pool))
        STORE(pool->header->tenancy.has_ledger, true);
    tenant_account *a = probe(pool, tenant);
    if (ledger_tenant(a) == tenant)
        return a;
    if (ledger_pages(pool, a) > most_pages)
        return NULL;
    STORE(a->opened_for, 0);
    STORE(a->hits, 0);
    STORE(a->misses, 0);
    STORE(a->name, NAME_SEAL | tenant);
    return a;
}

uint64_t ledger_counted(const _Atomic uint64_t *counter) {
    uint64_t count = LOAD(*counter);
    return count < MOST_COUNTED ? count : 0;
}

static void add_count(_Atomic uint64_t *counter, uint64_t amount) {
    if (amount && ADD(*counter, amount) >= MOST_COUNTED)
        STORE(*counter, amount);
}

void ledger_count(const shmc_pool *pool, uint64_t tenant, uint64_t hits, uint64_t misses) {
    tenant_account *a = claim(pool, tenant, 0);
    if (a) {
        add_count(&a->hits, hits);
        add_count(&a->misses, misses);
    }
}

static void reopen(tenant_account *a) {
    STORE(a->opened_for, 0);
    STORE(a->edition, LOAD(a->edition) + 1);
    STORE(a->pages, 0);
    STORE(a->retained_pages, 0);
    a->pace = (quota_pace){0};
    a->ring = (leaf_ring){0};
    STORE(a->opened_for, LOAD(a->name));
}

/* ---- Members ---- */

static membership membership_of(const shmc_pool *pool, uint32_t number) {
    uint64_t word = LOAD(member_at(pool, number)->membership);
    membership m;
    memcpy(&m, &word, sizeof m);
    return m;
}

static void set_membership(const shmc_pool *pool, uint32_t number, membership m) {
    uint64_t word;
    memcpy(&word, &m, sizeof m);
    STORE(member_at(pool, number)->membership, word);
}

/* The account that counts this membership, or NULL. */
static tenant_account *account_of(const shmc_pool *pool, membership m) {
    if (m.seal != MEMBER_SEAL || m.position >= ledger_size(pool))
        return NULL;
    tenant_account *a = ledger_at(pool, m.position);
    return is_open(pool, a) && m.edition == LOAD(a->edition) % EDITIONS ? a : NULL;
}

/* Does the entry still hold the chunk that the account counts? */
static bool stands(const shmc_pool *pool, uint32_t number, membership m, const tenant_account *a) {
    const entry *e = entry_at(pool, number);
    uint64_t word = entry_word(e);
    return holds_chunk(word) && m.generation == generation_of(word) % GENERATIONS &&
           (state_of(word) != LIVE || entry_tenant(e) == ledger_tenant(a));
}

static bool is_listed_in(const shmc_pool *pool, uint32_t number, const tenant_account *a) {
    membership m = membership_of(pool, number);
    return m.is_listed && account_of(pool, m) == a;
}

list_links *ledger_links(const shmc_pool *pool, uint32_t number) {
    return &member_at(pool, number)->links;
}

static bool is_linked(const shmc_pool *pool, uint32_t number, const tenant_account *a) {
    list_links links = *ledger_links(pool, number);
    return is_listed_in(pool, number, a) && is_listed_in(pool, links.prev, a) &&
           is_listed_in(pool, links.next, a) && ledger_links(pool, links.prev)->next == number &&
           ledger_links(pool, links.next)->prev == number;
}

/* A new leaf goes just behind the hand, as in evict/clock.c. False if the ring is broken. */
static bool list_leaf(const shmc_pool *pool, uint32_t number, tenant_account *a) {
    uint32_t next = a->ring.hand;
    if (next && !is_linked(pool, next, a))
        return false;
    list_links links = {next ? ledger_links(pool, next)->prev : number, next ? next : number};
    ledger_links(pool, links.prev)->next = ledger_links(pool, links.next)->prev = number;
    *ledger_links(pool, number) = links;
    a->ring.hand = links.next;
    a->ring.leaves = next ? a->ring.leaves + 1 : 1;
    return true;
}

static bool unlist_leaf(const shmc_pool *pool, uint32_t number, tenant_account *a) {
    if (!is_linked(pool, number, a))
        return false;
    list_links links = *ledger_links(pool, number);
    ledger_links(pool, links.prev)->next = links.next;
    ledger_links(pool, links.next)->prev = links.prev;
    if (a->ring.hand == number)
        a->ring.hand = links.next == number ? NONE : links.next;
    a->ring.leaves -= a->ring.leaves > 1 || !a->ring.hand;
    return true;
}

static void set_listed(const shmc_pool *pool, uint32_t number, tenant_account *a, bool is_listed) {
    membership m = membership_of(pool, number);
    if (m.is_listed == is_listed)
        return;
    if (!(is_listed ? list_leaf : unlist_leaf)(pool, number, a))
        reopen(a);
    m.is_listed = is_listed;
    set_membership(pool, number, m);
}

/* Here and in `withdraw`, the order of the writes makes a crash count too little, not too much. */
static void enrol(const shmc_pool *pool, uint32_t number, tenant_account *a) {
    const entry *e = entry_at(pool, number);
    if (!is_open(pool, a))
        reopen(a);
    membership m = {.position = (uint32_t)(a - ledger_at(pool, 0)) & 0x1ffffff,
                    .generation = generation_of(entry_word(e)) % GENERATIONS,
                    .seal = MEMBER_SEAL,
                    .pages = pages_of(e) & 0x7ffff,
                    .edition = LOAD(a->edition) % EDITIONS};
    set_membership(pool, number, m);
    STORE(a->pages, LOAD(a->pages) + m.pages);
    if (entry_is_tagged(e) && retention_left(e, pool_now(pool))) /* It is enrolled once more. */
        ADD(a->retained_pages, m.pages);
    set_listed(pool, number, a, !e->children);
}

static void withdraw(const shmc_pool *pool, uint32_t number, tenant_account *a) {
    uint32_t pages = LOAD(a->pages), own = membership_of(pool, number).pages;
    STORE(a->pages, pages - MIN(pages, own));
    set_listed(pool, number, a, false);
}

tenant_account *ledger_open(const shmc_pool *pool, uint64_t tenant) {
    tenant_account *a = claim(pool, tenant, UINT32_MAX);
    /* With no leaf, nothing that it counts could ever be evicted for its quota. */
    if (!is_open(pool, a) || (a->ring.hand ? !is_listed_in(pool, a->ring.hand, a) : LOAD(a->pages)))
        reopen(a);
    return a;
}

void ledger_add(const shmc_pool *pool, uint32_t number, uint64_t tenant) {
    ledger_review(pool, number);
    if (tenant)
        enrol(pool, number, claim(pool, tenant, UINT32_MAX));
}

static bool has_children(const entry *e) { return __atomic_load_n(&e->children, __ATOMIC_RELAXED); }

/* The tenant of a chunk that readers can find, or 0. */
static uint64_t live_tenant(const entry *e) {
    return state_of(entry_word(e)) == LIVE ? entry_tenant(e) : 0;
}

void ledger_begin_review(const shmc_pool *pool) {
    _Atomic uint32_t *is_doubted = &pool->header->tenancy.ledger_is_doubted;
    if (!ledger_exists(pool) || !LOAD(*is_doubted) || !atomic_exchange(is_doubted, false))
        return;
    for (uint32_t position = 0; position < ledger_size(pool); position++)
        STORE(ledger_at(pool, position)->opened_for, 0);
}

bool ledger_is_behind(const shmc_pool *pool, uint32_t number) {
    const entry *e = entry_at(pool, number);
    membership m = membership_of(pool, number);
    const tenant_account *a = account_of(pool, m);
    if (a)
        return !stands(pool, number, m, a) || m.is_listed == has_children(e);
    uint64_t tenant = live_tenant(e);
    if (!tenant)
        return false;
    a = probe(pool, tenant);
    return ledger_tenant(a) == tenant || !ledger_pages(pool, a);
}

void ledger_review(const shmc_pool *pool, uint32_t number) {
    if (!number || !ledger_exists(pool))
        return;
    ASSERT(writer_lock_is_taken(pool));
    const entry *e = entry_at(pool, number);
    membership m = membership_of(pool, number);
    tenant_account *a = account_of(pool, m);
    if (a && stands(pool, number, m, a)) {
        set_listed(pool, number, a, !e->children);
        return;
    }
    if (a)
        withdraw(pool, number, a);
    set_membership(pool, number, (membership){0});
    uint64_t tenant = live_tenant(e);
    if (tenant && (a = claim(pool, tenant, 0)))
        enrol(pool, number, a);
}

leaf_ring *ledger_ring_of(const shmc_pool *pool, uint32_t number) {
    membership m = membership_of(pool, number);
    tenant_account *a = account_of(pool, m);
    return a && stands(pool, number, m, a) ? &a->ring : NULL;
}
