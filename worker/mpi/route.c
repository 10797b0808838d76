#include "route.h"

#include <stdio.h>

#include "progress.h"

bool is_mpi_running(void) {
    int has_begun, has_ended;
    PMPI(Initialized)(&has_begun);
    PMPI(Finalized)(&has_ended);
    return has_begun && !has_ended;
}

const char *find_route(const void *recvbuf, MPI_Count count, MPI_Datatype datatype, MPI_Op op,
                       MPI_Comm comm, bool may_block, struct route *route) {
    route->way = UNSUPPORTED;
    if (!is_mpi_running() || comm == MPI_COMM_NULL || recvbuf == MPI_IN_PLACE ||
        !translate(count, datatype, op, &route->reduction))
        return NULL;
    route->way = NO_HOOK;
    if (!may_block && !has_progress_hook())
        return NULL;

    const char *problem = find_group(comm, may_block, &route->group);
    if (problem)
        return problem;
    if (route->group->stage == DECLINED)
        route->way = NO_JOB;
    else
        route->way = bytes_of(route->reduction) < route->group->min_bytes ? SMALL : BY_SWML;
    return NULL;
}

void print_failure(const char *function, const char *problem) {
    (void)fprintf(stderr, "swml: %s failed: %s\n", function, problem);
}

int raise_failure(MPI_Comm comm, const char *function, const char *problem) {
    print_failure(function, problem);
    PMPI(Comm_call_errhandler)(comm, MPI_ERR_OTHER);
    return MPI_ERR_OTHER;
}
