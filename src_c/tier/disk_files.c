/* The work on the disk tier's files that Python cannot do, or cannot do a million times at
 * start-up.
 *
 * A record's file is named SCOPE-STAMP-NAME-PARENT, in lower-case hexadecimal. The stamp has no
 * leading zeros, and the other fields have a fixed width. */
#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <string.h>
#include <sys/stat.h>

#include "tier/disk_index.h"

enum { NUMBER_DIGITS = 16, NAME_DIGITS = 32, FIXED_LENGTH = NUMBER_DIGITS + 2 * NAME_DIGITS + 3 };

/* This has no branch on the digit, which could not be predicted. */
static unsigned digit_of(char c) { return (unsigned)((c & 15) + 9 * (c >> 6)); }

static uint64_t number_at(const char *text, size_t digits) {
    uint64_t number = 0;
    for (size_t i = 0; i < digits; i++)
        number = number << 4 | digit_of(text[i]);
    return number;
}

static bool is_field(const char *text, size_t digits, char end) {
    return strspn(text, "0123456789abcdef") == digits && text[digits] == end;
}

static bool parse_name(const char *text, size_t length, shmc_disk_row *row) {
    if (length <= FIXED_LENGTH || length > FIXED_LENGTH + NUMBER_DIGITS)
        return false;
    size_t stamp_digits = length - FIXED_LENGTH;
    const char *stamp = text + NUMBER_DIGITS + 1, *name = stamp + stamp_digits + 1;
    const char *parent = name + NAME_DIGITS + 1;
    if (!is_field(text, NUMBER_DIGITS, '-') || !is_field(stamp, stamp_digits, '-') ||
        !is_field(name, NAME_DIGITS, '-') || !is_field(parent, NAME_DIGITS, '\0') ||
        (stamp_digits > 1 && *stamp == '0'))
        return false;
    row->scope = number_at(text, NUMBER_DIGITS);
    row->stamp = number_at(stamp, stamp_digits);
    for (size_t i = 0; i < sizeof row->name; i++) {
        row->name[i] = (uint8_t)number_at(name + 2 * i, 2);
        row->parent[i] = (uint8_t)number_at(parent + 2 * i, 2);
    }
    return true;
}

void shmc_disk_parse_names(const char *names, shmc_disk_row *rows, size_t count) {
    for (size_t i = 0; i < count; i++, names += strlen(names) + 1) {
        rows[i] = (shmc_disk_row){0};
        rows[i].size = parse_name(names, strlen(names), &rows[i]);
    }
}

static int64_t clamp(int64_t value, int64_t least, int64_t most) {
    return value < least ? least : value > most ? most : value;
}

int shmc_disk_stat(int folder, const char *names, shmc_disk_row *rows, size_t count) {
    for (size_t i = 0; i < count; i++, names += strlen(names) + 1) {
        struct stat status;
        if (!rows[i].size)
            continue;
        if (fstatat(folder, names, &status, AT_SYMLINK_NOFOLLOW)) {
            if (errno != ENOENT)
                return errno;
            rows[i].size = 0;
            continue;
        }
        /* An empty file is damaged, and needs a row until a read or an eviction removes it. */
        rows[i].size = (uint32_t)clamp(status.st_size, 1, UINT32_MAX);
        rows[i].used =
            clamp(status.st_mtim.tv_sec, 0, UINT32_MAX) * 1000000000 + status.st_mtim.tv_nsec;
    }
    return 0;
}

/* Python has only posix_fallocate. Where the file system lacks the call, as NFS may, glibc makes up
 * for it by writing one byte to every block. */
int shmc_disk_allocate(int file, int64_t size) { return fallocate(file, 0, 0, size) ? errno : 0; }
