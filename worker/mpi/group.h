/* What libswml-mpi keeps for each communicator: where its calls go, and its swml job.
 *
 * The functions that return a text return NULL, or why they have failed. */
#pragma once

#include <mpi.h>
#include <swml.h>

/* How long a rank waits for swml before it lets the MPI library work again. */
#define PROGRESS_INTERVAL_US 500

struct group {
    MPI_Comm comm;
    int rank, size;
    /* Calls with fewer bytes go to the MPI library. It is the same on all ranks. */
    uint64_t min_bytes;
    /* Whether any rank had GPU memory in the latest call that swml could have taken. */
    bool had_gpu_memory;
    bool has_tried_to_join;
    swml_worker *worker;
    struct group *next;
};

/* The first use with a communicator is collective. */
const char *find_group(MPI_Comm comm, struct group **group);

/* Finds out whether `is_so_here` holds on any rank. It is collective. */
const char *is_so_on_any_rank(const struct group *group, bool is_so_here, bool *is_so);

/* Gives the group a worker, or else leaves all of its calls to the MPI library on all ranks. The
 * first use with a group is collective. */
const char *join_group(struct group *group);

/* Lets the MPI library move this rank's other messages, without which a peer may never come. */
void make_progress(const struct group *group);

/* Leaves the jobs of the communicators that were never freed. It makes no MPI call. */
void leave_all_groups(void);
