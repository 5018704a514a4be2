// The interface between the driver and a module that ptx.py has compiled.
#pragma once

#include <stdint.h>

struct ptx_thread {
    uint32_t tid[3], ntid[3], ctaid[3], nctaid[3];
    // Returns 0 if the thread may access these bytes of global memory, and else a CUresult.
    int (*check)(uint64_t address, unsigned size, int write);
};

// A module exports one of these for each entry, under the entry's name with "ptx_" in front.
struct ptx_kernel {
    int (*run)(const struct ptx_thread *thread, void *const *parameters);
    const unsigned *parameter_sizes; // ends with 0
    unsigned max_threads;
};
