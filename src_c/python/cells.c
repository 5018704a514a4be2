#include "python/cells.h"

void shmc_close_cell(shmc_pool **cell) {
    if (*cell)
        shmc_close(*cell);
}

void shmc_detach_cell(shmc_client **cell) {
    if (*cell)
        shmc_detach(*cell);
}
