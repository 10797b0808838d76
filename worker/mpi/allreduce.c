/* The two MPI functions that libswml-mpi replaces, through MPI's profiling interface.
 *
 * Where a call goes depends only on what all ranks have in common: its count, datatype and
 * operator, and what the ranks have agreed on. So a failure is an error, and never a fall-back. */
#include <stdio.h>
#include <stdlib.h>

#include "group.h"
#include "reduction.h"

/* Up to this size, two copies of the values take less time than a vote through the MPI library. */
enum { MAX_BYTES_WITH_VOTE = 1 << 20 };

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

static const char *lack_memory(const struct group *group) {
    swml_cancel(group->worker);
    return "there is no memory for a copy of the buffer";
}

/* Another rank's buffers may be aligned, so this call cannot go to the MPI library instead. */
static const char *reduce_unaligned(const struct group *group, const void *input, void *output,
                                    struct reduction reduction) {
    size_t bytes = reduction.count * reduction.value_size;
    void *copy = malloc(bytes);
    if (!copy)
        return lack_memory(group);
    const char *problem = reduce(group, memcpy(copy, input, bytes), copy, reduction);
    memcpy(output, copy, bytes);
    free(copy);
    return problem;
}

/* The vote travels as one more value, and so costs no round trip. `input` is NULL on a rank that
 * has GPU memory. The result is then of no use, which is why the call works on a copy. */
static const char *reduce_with_vote(struct group *group, const void *input, void *output,
                                    struct reduction reduction) {
    static const char zero[8];
    size_t bytes = reduction.count * reduction.value_size;
    char *copy = malloc(bytes + reduction.value_size);
    if (!copy)
        return lack_memory(group);
    if (input) {
        memcpy(copy, input, bytes);
        memset(copy + bytes, 0, reduction.value_size);
    } else {
        /* These bytes make -1 or NaN, and for a max a large number. No zero can hide them. */
        memset(copy, reduction.op == SWML_MAX ? 0x7f : 0xff, bytes + reduction.value_size);
    }
    reduction.count++;
    const char *problem = reduce(group, copy, copy, reduction);
    if (!problem) {
        group->had_gpu_memory = memcmp(copy + bytes, zero, reduction.value_size) != 0;
        if (input && !group->had_gpu_memory)
            memcpy(output, copy, bytes);
    }
    free(copy);
    return problem;
}

/* Makes the call through swml, unless the ranks' vote finds a buffer in GPU memory. If `is_done`
 * stays false, it does so on all ranks, and the buffers are untouched. */
static const char *attempt_call(struct group *group, const void *input, void *output,
                                struct reduction reduction, bool *is_done) {
    size_t bytes = reduction.count * reduction.value_size;
    bool is_on_host = swml_is_host_memory(output, bytes) &&
                      (input == output || swml_is_host_memory(input, bytes));
    const char *problem;
    if (group->has_tried_to_join && !group->worker)
        return "this communicator could not join its job earlier";

    /* A call on a GPU is mostly followed by another, whose values should not travel in vain. */
    if (group->worker && !group->had_gpu_memory && bytes <= MAX_BYTES_WITH_VOTE) {
        problem = reduce_with_vote(group, is_on_host ? input : NULL, output, reduction);
        *is_done = !group->had_gpu_memory;
        return problem;
    }

    problem = is_so_on_any_rank(group, !is_on_host, &group->had_gpu_memory);
    if (problem || group->had_gpu_memory)
        return problem;
    problem = join_group(group);
    if (problem || !group->worker)
        return problem;
    *is_done = true;
    bool is_aligned = ((uintptr_t)input | (uintptr_t)output) % reduction.value_size == 0;
    return (is_aligned ? reduce : reduce_unaligned)(group, input, output, reduction);
}

static int fail(MPI_Comm comm, const char *problem) {
    (void)fprintf(stderr, "swml: MPI_Allreduce failed: %s\n", problem);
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
    bool is_done = false;
    if (reduction.count * reduction.value_size >= group->min_bytes) {
        const void *input = sendbuf == MPI_IN_PLACE ? recvbuf : sendbuf;
        problem = attempt_call(group, input, recvbuf, reduction, &is_done);
        if (problem)
            return fail(comm, problem);
    }
    return is_done ? MPI_SUCCESS : PMPI_Allreduce(sendbuf, recvbuf, count, datatype, op, comm);
}

/* The jobs end last, since the program's callbacks may still reduce inside PMPI_Finalize. */
int MPI_Finalize(void) {
    int status = PMPI_Finalize();
    if (status == MPI_SUCCESS)
        leave_all_groups();
    return status;
}
