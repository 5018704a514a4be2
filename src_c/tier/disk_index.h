/* Which records one drive of the disk tier holds, and which goes next. The build hands this file to
 * cffi. An index lies in the daemon's own memory, and is not thread-safe. */
#ifndef SHMC_TIER_DISK_INDEX_H
#define SHMC_TIER_DISK_INDEX_H

#include <stddef.h>
#include <stdint.h>

/* One record. Rows are stored in the index file as they are, so this is a stored format. */
typedef struct {
    uint8_t name[16];
    uint8_t parent[16]; /* zeros if it has none */
    uint64_t scope, stamp;
    int64_t used;   /* nanoseconds since 1970, or SHMC_DISK_CONDEMNED */
    uint32_t size;  /* of the file; 0 means that the row holds no record */
    uint32_t spare; /* zero */
    /* These are copies from the record's header. All are 0 until that has been read. */
    uint64_t tenant, computed_ms, tenant_stamp;
} shmc_disk_row;

enum {
    SHMC_DISK_CONDEMNED = -1, /* such a record goes before any other, even if it has children */
    SHMC_DISK_PAGE_ROWS = 46  /* the rows in one page of the index file */
};

/* Callers may read these fields, and clear `changed`. Adding a record can move both arrays. */
typedef struct {
    shmc_disk_row *rows;
    uint8_t *changed; /* for each page of rows, whether one of them has changed */
    uint32_t row_count;
    uint32_t records;
    uint64_t total_bytes;
    uint64_t changes; /* it rises whenever a row changes */
} shmc_disk_index;

/* ---- The index (tier/disk_index.c). A name is 16 bytes. ---- */

/* NULL if there is no memory. */
shmc_disk_index *shmc_disk_index_new(void);
void shmc_disk_index_free(shmc_disk_index *index);

/* Adds each row that has a size and whose name is new, and sets the size of those rows to 0. Rows
 * that come from the index file are `unconfirmed`. False if the memory ran out. */
int shmc_disk_add(shmc_disk_index *index, shmc_disk_row *rows, size_t count, int unconfirmed);
/* These return whether there is such a record. */
int shmc_disk_get(shmc_disk_index *index, const char *name, shmc_disk_row *row);
int shmc_disk_remove(shmc_disk_index *index, const char *name);
int shmc_disk_set_used(shmc_disk_index *index, const char *name, int64_t used);
int shmc_disk_is_leaf(shmc_disk_index *index, const char *name);
/* For each of `count` names, whether there is such a record that is not condemned. */
void shmc_disk_holds(shmc_disk_index *index, const char *names, size_t count, uint8_t *held);
/* Copies the least recently used leaf that is none of the `count` names in `spare`. */
int shmc_disk_victim(shmc_disk_index *index, const char *spare, size_t count, shmc_disk_row *row);
/* Condemns the records in these rows. */
void shmc_disk_condemn(shmc_disk_index *index, const uint32_t *numbers, size_t count);
/* Takes rows of files that exist. Those that the index has are confirmed, and get a size of 0. */
void shmc_disk_confirm(shmc_disk_index *index, shmc_disk_row *rows, size_t count);
void shmc_disk_remove_unconfirmed(shmc_disk_index *index);

/* ---- The records' files (tier/disk_files.c). `names` are `count` strings, end to end. ---- */

/* Fills each row from a file's name. Its size is 1 if the name is a record's, and otherwise 0. */
void shmc_disk_parse_names(const char *names, shmc_disk_row *rows, size_t count);
/* Gives each row that has a size its file's size and time, or a size of 0 if the file has gone.
 * Returns 0, or an errno. */
int shmc_disk_stat(int folder, const char *names, shmc_disk_row *rows, size_t count);
/* Allocates a file's blocks in one call, where its file system can. Returns 0, or an errno. */
int shmc_disk_allocate(int file, int64_t size);

#endif
