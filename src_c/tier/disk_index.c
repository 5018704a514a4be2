/* The index is an array of rows, a chained hash table over their names, and a binary heap of the
 * leaves by their last use. That takes 108 bytes for each record.
 *
 * A leaf is a record with no child on this drive. Only leaves are evicted, so a prefix is worn down
 * from its tail. Children are counted by their parent's name. If the parent is absent, a row with
 * no size holds the count, so that a parent which arrives after its children finds them.
 *
 * Row 0 is never used, and its number means "none". Places in the heap count from 1. */
#include "tier/disk_index.h"

#include <assert.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

enum { NAME_BYTES = 16, FIRST_CAPACITY = 1024, MAX_CAPACITY = 1 << 30 };

static_assert(sizeof(shmc_disk_row) == 88, "the format changed");

typedef struct {
    uint32_t next;  /* in its bucket, or among the free rows */
    uint32_t place; /* in the heap, or 0 */
    uint32_t children : 31;
    uint32_t unconfirmed : 1;
} links;

typedef struct {
    shmc_disk_index shown;
    links *links;
    uint32_t *buckets, *heap;
    uint32_t capacity, leaves, first_free;
} table;

static const uint8_t ROOT[NAME_BYTES];

static table *table_of(shmc_disk_index *index) { return (table *)index; }
static shmc_disk_row *row_at(const table *t, uint32_t number) { return &t->shown.rows[number]; }
static bool same_name(const void *a, const void *b) { return !memcmp(a, b, NAME_BYTES); }

static void note_change(table *t, uint32_t number) {
    t->shown.changed[number / SHMC_DISK_PAGE_ROWS] = 1;
    t->shown.changes++;
}

/* ---- The hash table. A name is a hash already. ---- */

static uint32_t *bucket_of(const table *t, const void *name) {
    uint32_t hash;
    memcpy(&hash, name, sizeof hash);
    return &t->buckets[hash & (t->capacity - 1)];
}

/* The link that leads to the name's row, or the one that ends its bucket. */
static uint32_t *link_to(const table *t, const void *name) {
    uint32_t *link = bucket_of(t, name);
    while (*link && !same_name(row_at(t, *link)->name, name))
        link = &t->links[*link].next;
    return link;
}

static uint32_t find_record(const table *t, const void *name) {
    uint32_t number = *link_to(t, name);
    return row_at(t, number)->size ? number : 0;
}

static void push_to_bucket(table *t, uint32_t number) {
    uint32_t *bucket = bucket_of(t, row_at(t, number)->name);
    t->links[number].next = *bucket;
    *bucket = number;
}

/* Resizes an array, or leaves it as it is and clears `ok`. */
static void *resized(void *array, size_t nbytes, bool *ok) {
    void *larger = realloc(array, nbytes);
    *ok &= larger != NULL;
    return larger ? larger : array;
}

static bool grow(table *t) {
    uint32_t capacity = t->capacity ? 2 * t->capacity : FIRST_CAPACITY;
    bool ok = true;
    if (capacity > MAX_CAPACITY)
        return false;
    t->shown.rows = resized(t->shown.rows, capacity * sizeof *t->shown.rows, &ok);
    t->shown.changed = resized(t->shown.changed, capacity / SHMC_DISK_PAGE_ROWS + 1, &ok);
    t->links = resized(t->links, capacity * sizeof *t->links, &ok);
    t->heap = resized(t->heap, capacity * sizeof *t->heap, &ok);
    t->buckets = resized(t->buckets, capacity * sizeof *t->buckets, &ok);
    if (!ok)
        return false;
    t->capacity = capacity;
    memset(t->buckets, 0, capacity * sizeof *t->buckets);
    for (uint32_t number = 1; number < t->shown.row_count; number++)
        if (row_at(t, number)->size || t->links[number].children)
            push_to_bucket(t, number);
    return true;
}

static void clear_row(table *t, uint32_t number) {
    *row_at(t, number) = (shmc_disk_row){0};
    t->links[number] = (links){0};
    note_change(t, number);
}

/* The name's row, which is made if there is none. The caller has made sure of the capacity. */
static uint32_t claim_row(table *t, const uint8_t *name) {
    uint32_t number = *link_to(t, name);
    if (number)
        return number;
    if ((number = t->first_free))
        t->first_free = t->links[number].next;
    else
        number = t->shown.row_count++;
    clear_row(t, number);
    memcpy(row_at(t, number)->name, name, NAME_BYTES);
    push_to_bucket(t, number);
    return number;
}

static void free_row_if_unused(table *t, uint32_t number) {
    if (row_at(t, number)->size || t->links[number].children)
        return;
    *link_to(t, row_at(t, number)->name) = t->links[number].next;
    clear_row(t, number);
    t->links[number].next = t->first_free;
    t->first_free = number;
}

/* ---- The heap ---- */

static bool is_older(const table *t, uint32_t a, uint32_t b) {
    return row_at(t, a)->used < row_at(t, b)->used;
}

static void set_place(table *t, uint32_t place, uint32_t number) {
    t->heap[place] = number;
    t->links[number].place = place;
}

/* Puts the row where it belongs, starting from a vacant place. */
static void sift(table *t, uint32_t place, uint32_t number) {
    for (; place > 1 && is_older(t, number, t->heap[place / 2]); place /= 2)
        set_place(t, place, t->heap[place / 2]);
    for (uint32_t below; (below = 2 * place) <= t->leaves; place = below) {
        below += below < t->leaves && is_older(t, t->heap[below + 1], t->heap[below]);
        if (!is_older(t, t->heap[below], number))
            break;
        set_place(t, place, t->heap[below]);
    }
    set_place(t, place, number);
}

/* Brings the heap up to date after a change to one row's size, time or children. */
static void reconsider(table *t, uint32_t number) {
    const shmc_disk_row *row = row_at(t, number);
    uint32_t place = t->links[number].place;
    if (row->size && (!t->links[number].children || row->used == SHMC_DISK_CONDEMNED)) {
        sift(t, place ? place : ++t->leaves, number);
    } else if (place) {
        uint32_t last = t->heap[t->leaves--];
        t->links[number].place = 0;
        if (last != number)
            sift(t, place, last);
    }
}

static bool is_spared(const table *t, uint32_t number, const char *spare, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (same_name(row_at(t, number)->name, spare + i * NAME_BYTES))
            return true;
    return false;
}

/* The oldest leaf at or below `place` that is not spared. It looks below only those that are. */
static uint32_t oldest_leaf(const table *t, uint32_t place, const char *spare, size_t count) {
    if (place > t->leaves)
        return 0;
    if (!is_spared(t, t->heap[place], spare, count))
        return t->heap[place];
    uint32_t left = oldest_leaf(t, 2 * place, spare, count);
    uint32_t right = oldest_leaf(t, 2 * place + 1, spare, count);
    return !left || (right && is_older(t, right, left)) ? right : left;
}

/* ---- Records ---- */

shmc_disk_index *shmc_disk_index_new(void) {
    table *t = calloc(1, sizeof *t);
    if (!t)
        return NULL;
    if (!grow(t)) {
        shmc_disk_index_free(&t->shown);
        return NULL;
    }
    clear_row(t, t->shown.row_count++);
    return &t->shown;
}

void shmc_disk_index_free(shmc_disk_index *index) {
    table *t = table_of(index);
    free(index->rows);
    free(index->changed);
    free(t->links);
    free(t->heap);
    free(t->buckets);
    free(t);
}

int shmc_disk_add(shmc_disk_index *index, shmc_disk_row *rows, size_t count, int unconfirmed) {
    table *t = table_of(index);
    for (shmc_disk_row *row = rows; row < rows + count; row++) {
        if (!row->size || find_record(t, row->name))
            continue;
        if (index->row_count + 2 > t->capacity && !grow(t))
            return false;
        uint32_t number = claim_row(t, row->name);
        *row_at(t, number) = *row;
        t->links[number].unconfirmed = unconfirmed != 0;
        note_change(t, number);
        if (!same_name(row->parent, ROOT)) {
            uint32_t parent = claim_row(t, row->parent);
            t->links[parent].children++;
            if (parent != number)
                reconsider(t, parent);
        }
        reconsider(t, number);
        index->records++;
        index->total_bytes += row->size;
        row->size = 0;
    }
    return true;
}

static void remove_record(table *t, uint32_t number) {
    shmc_disk_row *row = row_at(t, number);
    uint32_t parent = same_name(row->parent, ROOT) ? 0 : *link_to(t, row->parent);
    t->shown.records--;
    t->shown.total_bytes -= row->size;
    row->size = 0;
    note_change(t, number);
    reconsider(t, number);
    if (parent) {
        t->links[parent].children--;
        reconsider(t, parent);
        free_row_if_unused(t, parent);
    }
    if (parent != number)
        free_row_if_unused(t, number);
}

static void set_used(table *t, uint32_t number, int64_t used) {
    row_at(t, number)->used = used;
    note_change(t, number);
    reconsider(t, number);
}

int shmc_disk_get(shmc_disk_index *index, const char *name, shmc_disk_row *row) {
    uint32_t number = find_record(table_of(index), name);
    *row = index->rows[number];
    return number != 0;
}

void shmc_disk_holds(shmc_disk_index *index, const char *names, size_t count, uint8_t *held) {
    for (size_t i = 0; i < count; i++) {
        uint32_t number = find_record(table_of(index), names + i * sizeof index->rows->name);
        held[i] = number && index->rows[number].used != SHMC_DISK_CONDEMNED;
    }
}

int shmc_disk_remove(shmc_disk_index *index, const char *name) {
    uint32_t number = find_record(table_of(index), name);
    if (number)
        remove_record(table_of(index), number);
    return number != 0;
}

int shmc_disk_set_used(shmc_disk_index *index, const char *name, int64_t used) {
    uint32_t number = find_record(table_of(index), name);
    if (number)
        set_used(table_of(index), number, used);
    return number != 0;
}

int shmc_disk_is_leaf(shmc_disk_index *index, const char *name) {
    table *t = table_of(index);
    return t->links[find_record(t, name)].place != 0;
}

int shmc_disk_victim(shmc_disk_index *index, const char *spare, size_t count, shmc_disk_row *row) {
    table *t = table_of(index);
    uint32_t victim = oldest_leaf(t, 1, spare, count);
    /* Keys that are stored again under other parents can form a loop, which has no leaf. */
    for (uint32_t number = 1; !t->leaves && !victim && number < index->row_count; number++)
        if (index->rows[number].size && !is_spared(t, number, spare, count))
            victim = number;
    *row = index->rows[victim];
    return victim != 0;
}

void shmc_disk_condemn(shmc_disk_index *index, const uint32_t *numbers, size_t count) {
    for (size_t i = 0; i < count; i++)
        set_used(table_of(index), numbers[i], SHMC_DISK_CONDEMNED);
}

void shmc_disk_confirm(shmc_disk_index *index, shmc_disk_row *rows, size_t count) {
    table *t = table_of(index);
    for (shmc_disk_row *row = rows; row < rows + count; row++) {
        uint32_t number = row->size ? find_record(t, row->name) : 0;
        if (number && !memcmp(row, row_at(t, number), offsetof(shmc_disk_row, used))) {
            t->links[number].unconfirmed = false;
            row->size = 0;
        }
    }
}

void shmc_disk_remove_unconfirmed(shmc_disk_index *index) {
    table *t = table_of(index);
    for (uint32_t number = 1; number < index->row_count; number++)
        if (t->links[number].unconfirmed && index->rows[number].size)
            remove_record(t, number);
}
