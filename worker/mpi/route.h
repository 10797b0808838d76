/* What blocking and nonblocking calls have in common on their way.
 *
 * Where a call goes depends only on what all ranks have in common: its count, datatype and
 * operator, and what the ranks have agreed on. So a failure is an error, and never a fall-back. */
#pragma once

#include "group.h"
#include "reduction.h"
#include "tally.h"

struct route {
    enum way way;
    /* These are set if the way is BY_SWML. */
    struct group *group;
    struct reduction reduction;
};

/* Whether MPI has been initialised, and not yet finalised. */
bool is_mpi_running(void);

/* Finds out whether swml may take a call. It returns NULL, or why it has failed. The MPI library
 * gets the calls that are illegal, and has its own errors for them. */
const char *find_route(const void *recvbuf, MPI_Count count, MPI_Datatype datatype, MPI_Op op,
                       MPI_Comm comm, bool may_block, struct route *route);

void print_failure(const char *function, const char *problem);

/* Prints the problem, calls the communicator's error handler, and returns the error. */
int raise_failure(MPI_Comm comm, const char *function, const char *problem);
