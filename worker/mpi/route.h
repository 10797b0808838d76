/* What blocking and nonblocking calls have in common on their way.
 *
 * Where a call goes depends only on what all ranks have in common: its bytes, a reduction's
 * datatype and operator, and what the ranks have agreed on. So a failure is an error, and never a
 * fall-back. */
#pragma once

#include "call.h"
#include "group.h"
#include "tally.h"

struct route {
    /* The name of MPI's function. */
    const char *function;
    struct call call;
    enum way way;
    /* It is set if the way is BY_SWML. */
    struct group *group;
};

/* Finds out whether swml may take a call. It returns NULL, or why it has failed. */
const char *find_route(struct route *route, bool may_block);

/* These return an error, or MPI_SUCCESS. The MPI library must then make the call, unless its way
 * is BY_SWML. */
int offer_blocking(struct route *route);
int offer_nonblocking(struct route *route, MPI_Request *request);

void print_failure(const char *function, const char *problem);

/* Prints the problem, calls the communicator's error handler, and returns the error. */
int raise_failure(const struct route *route, const char *problem);
