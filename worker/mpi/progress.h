/* Keeps both sides moving: the MPI library while a rank waits for swml, and our unfinished work
 * while it waits in the MPI library. */
#pragma once

#include <stdint.h>

#include "library.h"

/* Work that needs MPI calls, which only the program's threads may make. */
struct task {
    /* Does what it can without waiting, and returns whether the task has ended. It may then have
     * freed the task. One thread at a time runs the tasks, in the order of their adding. */
    bool (*advance)(struct task *task);
    struct task *next;
};

/* Whether the MPI library can run our tasks inside its own calls. MPI has no standard way. */
bool has_progress_hook(void);

/* A task advances in make_progress. If it `outlasts_call`, which needs the hook, it also advances
 * in every call of the MPI library that moves messages. */
void add_task(struct task *task, bool outlasts_call);

/* Advances the tasks, and lets the MPI library move this rank's other messages. */
void make_progress(MPI_Comm comm);

/* Makes progress until `is_over`, which may sleep for up to `timeout_us` to see that happen. */
void wait_until(MPI_Comm comm, bool (*is_over)(void *subject, uint64_t timeout_us), void *subject);

void finish_tasks(void);
