/* Destructors for the cells into which shmc_open and shmc_attach write a handle. Python gives a
 * cell its destructor before the call, so the handle has an owner from the moment it exists. Like
 * shmcache.h, this file is handed to cffi. */
#ifndef SHMC_PYTHON_CELLS_H
#define SHMC_PYTHON_CELLS_H

#include "shmcache.h"

void shmc_close_cell(shmc_pool **cell);
void shmc_detach_cell(shmc_client **cell);

#endif
