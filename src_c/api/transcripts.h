/* Transcripts, from which engines tell routers what the pool holds. This file is handed to cffi. */
#ifndef SHMC_API_TRANSCRIPTS_H
#define SHMC_API_TRANSCRIPTS_H

#include "shmcache.h"

/* A chunk's id is the first word of its key, without the lowest 8 bits. A survey uses those. */
enum { SHMC_ID_SHIFT = 8, SHMC_SURVEY_TRANSCRIPT = 128 };

/* ---- Whether some engine announces a namespace ---- */

/* The client's namespace counts as announced for this long. Zero also ends its listing below. */
int shmc_announce(shmc_client *client, uint32_t seconds);
/* Returns 1, 0 or an error. */
int shmc_is_announced(const shmc_client *client);
/* Copies the name of the first namespace from `position` on that is or was announced. Returns the
 * position after it, or 0 if there is none. */
uint32_t shmc_next_announced(const shmc_pool *pool, uint32_t position, char name[256]);
/* Keeps the client out of stats, so that nobody takes it for a user of the pool. */
void shmc_unlist(shmc_client *client);

/* ---- The transcripts of the client's namespace ---- */

/* Stores a transcript under that of `parent`, or under none if that is 0. `chunk` is a key of
 * SHMC_KEY bytes. The results are those of a put, and SHMC_MISS if that chunk is absent. */
int shmc_transcript_put(shmc_client *client, uint64_t id, uint64_t parent, const char *chunk,
                        const char *data, size_t nbytes);
/* How many leading ids have a transcript, or an error. */
int64_t shmc_transcript_count(shmc_client *client, const uint64_t *ids, size_t count);
/* Returns its size, 0 if it is absent, or an error. It is copied only if it fits. */
int64_t shmc_transcript_get(shmc_client *client, uint64_t id, char *data, size_t capacity);
/* Removes it and zeroes its bytes. SHMC_OK, SHMC_MISS, SHMC_BUSY or an error. */
int shmc_transcript_drop(shmc_client *client, uint64_t id);
/* Records which parts of the chunk the disk has, in up to 7 bits. The results are as for a drop. */
int shmc_transcript_set_on_disk(shmc_client *client, uint64_t id, unsigned parts);
/* How many transcripts may outlast their chunks in the pool, or an error. */
int64_t shmc_transcript_allowance(const shmc_client *client);

/* Describes each of the first `capacity` entries in one word, and renews the transcripts' leases.
 * Returns how many entries the pool has used, or an error.
 *
 *   a transcript             its id | SHMC_SURVEY_TRANSCRIPT | the parts that the disk has
 *   a chunk, but no tail     its id | the lowest 7 bits of its generation
 *   anything else            0 */
int64_t shmc_survey(shmc_client *client, uint64_t *words, size_t capacity);

#endif
