/* MPI_Allreduce, in which the ranks can vote on a call's way. */
#include <stdlib.h>

#include "exchange.h"
#include "join.h"
#include "progress.h"
#include "replacements.h"
#include "route.h"

/* Up to this size, two copies of the values take less time than a vote through the MPI library. */
enum { MAX_BYTES_WITH_VOTE = 1 << 20 };

static bool has_call_ended(void *call, uint64_t timeout_us) {
    return swml_test(call, timeout_us);
}

static const char *reduce(const struct group *group, const void *input, void *output,
                          struct reduction reduction) {
    swml_call *call;
    if (swml_allreduce_start(group->worker, input, output, reduction.count, reduction.type,
                             reduction.op, &call) != SWML_OK)
        return swml_last_error();
    wait_until(group->comm, has_call_ended, call);
    return swml_wait(call) == SWML_OK ? NULL : swml_last_error();
}

static const char *lack_memory(const struct group *group) {
    swml_cancel(group->worker);
    return "there is no memory for a copy of the buffer";
}

/* Another rank's buffers may be aligned, so this call cannot go to the MPI library instead. */
static const char *reduce_unaligned(const struct group *group, const void *input, void *output,
                                    struct reduction reduction) {
    size_t bytes = bytes_of(reduction);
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
    size_t bytes = bytes_of(reduction);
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

/* Makes the call through swml, unless the ranks find a buffer in GPU memory or get no job. The way
 * then changes on all ranks, and the buffers are untouched. */
static const char *attempt_call(struct route *route, const void *input, void *output) {
    struct group *group = route->group;
    struct reduction reduction = route->reduction;
    /* Only afterwards do all ranks know the outcome of a join that a nonblocking call began. */
    if (group->stage != UNASKED)
        await_job(group);
    bool has_host_memory = is_on_host(input, output, reduction);

    /* A call on a GPU is mostly followed by another, whose values should not travel in vain. */
    if (group->worker && !group->had_gpu_memory && bytes_of(reduction) <= MAX_BYTES_WITH_VOTE) {
        const char *problem =
            reduce_with_vote(group, has_host_memory ? input : NULL, output, reduction);
        route->way = group->had_gpu_memory ? ON_GPU : BY_SWML;
        return problem;
    }

    if (group->stage == UNASKED || group->stage == JOINED) {
        int64_t has_gpu_memory = !has_host_memory;
        if (!find_greatest(group->comm, &has_gpu_memory, 1))
            return "the MPI library could not ask the other ranks";
        group->had_gpu_memory = has_gpu_memory;
        if (has_gpu_memory) {
            route->way = ON_GPU;
            return NULL;
        }
    }
    if (group->stage == UNASKED) {
        begin_joining(group, false);
        await_job(group);
    }
    if (group->stage != JOINED) {
        route->way = NO_JOB;
        return group->stage == FAILED ? group->problem : NULL;
    }
    return (is_aligned(input, output, reduction) ? reduce : reduce_unaligned)(group, input, output,
                                                                              reduction);
}

static int pass_on(const void *sendbuf, void *recvbuf, MPI_Count count, MPI_Datatype datatype,
                   MPI_Op op, MPI_Comm comm) {
    return PMPI(Allreduce)(sendbuf, recvbuf, (int)count, datatype, op, comm);
}

static int allreduce(__typeof__(pass_on) *by_mpi, const void *sendbuf, void *recvbuf,
                     MPI_Count count, MPI_Datatype datatype, MPI_Op op, MPI_Comm comm) {
    struct route route;
    const char *problem = find_route(recvbuf, count, datatype, op, comm, true, &route);
    if (route.way == BY_SWML)
        problem = attempt_call(&route, sendbuf == MPI_IN_PLACE ? recvbuf : sendbuf, recvbuf);
    if (problem)
        return raise_failure(comm, "MPI_Allreduce", problem);
    int status =
        route.way == BY_SWML ? MPI_SUCCESS : by_mpi(sendbuf, recvbuf, count, datatype, op, comm);
    if (status == MPI_SUCCESS)
        tally(route.way, count, datatype);
    return status;
}

int replace_allreduce(const void *sendbuf, void *recvbuf, int count, MPI_Datatype datatype,
                      MPI_Op op, MPI_Comm comm) {
    return allreduce(pass_on, sendbuf, recvbuf, count, datatype, op, comm);
}

#if MPI_VERSION >= 4
int replace_allreduce_c(const void *sendbuf, void *recvbuf, MPI_Count count, MPI_Datatype datatype,
                        MPI_Op op, MPI_Comm comm) {
    return allreduce(PMPI(Allreduce_c), sendbuf, recvbuf, count, datatype, op, comm);
}
#endif
