/* What libswml-mpi keeps for each communicator: where its calls go, and its swml job.
 *
 * The functions that return a text return NULL, or why they have failed. */
#pragma once

#include "call.h"

/* The most ranks of a job, and the most that are sure to fit one. */
enum { MAX_RANKS = 1024, MAX_PLAIN_RANKS = 128 };
enum { MAX_PROBLEM = 1024 };

/* All ranks come to the same stage, but after a nonblocking call at different times. */
enum stage {
    UNASKED,
    JOINING,
    JOINED,
    DECLINED, /* All calls stay with the MPI library. */
    FAILED
};

/* Whether calls of one pattern are faster through swml. It is the same on all ranks. */
enum verdict { NOT_NEEDED, NEEDED, GAINS, GAINS_NOTHING };

struct group {
    MPI_Comm comm;
    int rank, size;
    /* Allreduces with fewer bytes go to the MPI library. It is the same on all ranks. */
    uint64_t min_bytes;
    /* Whether the settings allow a job. Unlike the stage, it is always the same on all ranks. */
    bool can_have_job;
    /* An allreduce needs none. */
    enum verdict verdicts[PATTERNS];
    /* Whether this rank had GPU memory in a call that waits for its verdict. */
    bool asked_with_gpu_memory;
    /* Whether any rank had GPU memory in the latest blocking call that swml could have taken. */
    bool had_gpu_memory;
    /* Whether a blocking call has seen the end of joining. It is the same on all ranks. */
    bool has_awaited_job;
    /* The nonblocking calls that have stayed with the MPI library to give joining time. */
    int early_calls;
    /* The reduce-scatters and all-gathers that have stayed with it before any joining. */
    int segment_calls;
    /* Nonblocking calls may be made before there is a worker, and then start in their order. */
    _Atomic uint64_t calls_made, calls_started;
    _Atomic enum stage stage;
    swml_worker *worker;
    /* Why the stage is DECLINED or FAILED. */
    char problem[MAX_PROBLEM];
    atomic_int holders;
    struct group *next;
};

/* The first use with a communicator is collective. Unless it `may_block`, it relies on this rank's
 * settings, and ends the program later if the others' differ. */
const char *find_group(MPI_Comm comm, bool may_block, struct group **group);

/* Leaves all of a communicator's calls to the MPI library. It says why once in a process. */
void stay_with_mpi(struct group *group, const char *reason);

/* A group outlives MPI_Comm_free while it is held. The last release leaves its job. */
struct group *hold_group(struct group *group);
void release_group(struct group *group);

/* Leaves the jobs of the communicators that were never freed. It makes no MPI call. */
void leave_all_groups(void);
