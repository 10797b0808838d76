/* The two MPI functions that libswml-mpi replaces, through MPI's profiling interface.
 *
 * Where a call goes depends only on what all ranks have in common: its count, datatype and
 * operator, and the group's agreed settings. So a failure is an error, and never a fall-back. */
#include <stdio.h>
#include <stdlib.h>

#include "group.h"
#include "reduction.h"

static const char *reduce(const struct group *group, const void *input, void *output,
                          struct reduction reduction) {
    swml_call *call;
    if (swml_allreduce_start(group->worker, input, output, reduction.count, reduction.type,
                             reduction.op, &call) != SWML_OK)
        return swml_last_error();
    while (!swml_test(call, PROGRESS_INTERVAL_US))
        make_progress(group);
    return swml_wait(call) == SWML_OK ? NULL : swml_last_error();
}

/* Another rank's buffers may be aligned, so this call cannot go to the MPI library instead. */
static const char *reduce_unaligned(const struct group *group, const void *input, void *output,
                                    struct reduction reduction) {
    size_t bytes = reduction.count * reduction.value_size;
    void *copy = malloc(bytes);
    if (!copy) {
        swml_cancel(group->worker);
        return "there is no memory for an aligned copy of the buffer";
    }
    const char *problem = reduce(group, memcpy(copy, input, bytes), copy, reduction);
    memcpy(output, copy, bytes);
    free(copy);
    return problem;
}

static int fail(MPI_Comm comm, const char *problem) {
    fprintf(stderr, "swml: MPI_Allreduce failed: %s\n", problem);
    PMPI_Comm_call_errhandler(comm, MPI_ERR_OTHER);
    return MPI_ERR_OTHER;
}

/* The MPI library has its own errors for the calls that fail this. */
static bool is_legal(const void *output, MPI_Comm comm) {
    int has_begun, has_ended;
    PMPI_Initialized(&has_begun);
    PMPI_Finalized(&has_ended);
    return has_begun && !has_ended && comm != MPI_COMM_NULL && output != MPI_IN_PLACE;
}

int MPI_Allreduce(const void *sendbuf, void *recvbuf, int count, MPI_Datatype datatype, MPI_Op op,
                  MPI_Comm comm) {
    struct reduction reduction;
    if (!is_legal(recvbuf, comm) || !translate(count, datatype, op, &reduction))
        return PMPI_Allreduce(sendbuf, recvbuf, count, datatype, op, comm);

    struct group *group;
    const char *problem = find_group(comm, &group);
    if (problem)
        return fail(comm, problem);
    if (reduction.count * reduction.value_size < group->min_bytes)
        return PMPI_Allreduce(sendbuf, recvbuf, count, datatype, op, comm);
    if ((problem = join_group(group)))
        return fail(comm, problem);

    const void *input = sendbuf == MPI_IN_PLACE ? recvbuf : sendbuf;
    bool is_aligned = ((uintptr_t)input | (uintptr_t)recvbuf) % reduction.value_size == 0;
    problem = (is_aligned ? reduce : reduce_unaligned)(group, input, recvbuf, reduction);
    return problem ? fail(comm, problem) : MPI_SUCCESS;
}

/* The jobs end last, since the program's callbacks may still reduce inside PMPI_Finalize. */
int MPI_Finalize(void) {
    int status = PMPI_Finalize();
    if (status == MPI_SUCCESS)
        leave_all_groups();
    return status;
}
