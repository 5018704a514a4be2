#include "python/ownership.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

#include "memory.h"

void shmc_drop_pool(shmc_pool **cell) {
    if (*cell)
        shmc_close(*cell);
}

void shmc_drop_client(shmc_client **cell) {
    if (*cell)
        shmc_detach(*cell);
}

void shmc_drop_descriptor(int *cell) {
    if (*cell >= 0)
        close(*cell);
}

int shmc_map_file(int fd, size_t size, shmc_mapped_file *cell) {
    int own = fcntl(fd, F_DUPFD_CLOEXEC, 0);
    *cell = (shmc_mapped_file){own, own < 0 ? NULL : shmc_map(own, size), size};
    if (cell->base)
        return SHMC_OK;
    int cause = errno;
    shmc_drop_descriptor(&own);
    errno = cause;
    return SHMC_SYSTEM;
}

void shmc_drop_mapped_file(shmc_mapped_file *cell) {
    if (cell->base) {
        shmc_unmap(cell->base, cell->size);
        close(cell->fd);
    }
}
