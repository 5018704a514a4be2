/* Threads of this process that help with a large copy. */
#ifndef SHMC_COPY_THREADS_H
#define SHMC_COPY_THREADS_H

/* Does pieces of a job until none is left to take. Up to `threads` run it at once. */
typedef void copy_task(void *job, unsigned threads);

/* Runs the task here, and on each helper that comes in time. Returns when all have finished. */
void copy_threads_run(copy_task *task, void *job);

#endif
