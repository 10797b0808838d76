#include "call.h"

#include <limits.h>

bool is_mpi_running(void) {
    int has_begun, has_ended;
    PMPI(Initialized)(&has_begun);
    PMPI(Finalized)(&has_ended);
    return has_begun && !has_ended;
}

/* Returns 0 unless this is an intra-communicator. */
static int count_ranks(MPI_Comm comm) {
    int is_inter, size = 0;
    if (is_mpi_running() && comm != MPI_COMM_NULL &&
        PMPI(Comm_test_inter)(comm, &is_inter) == MPI_SUCCESS && !is_inter)
        PMPI(Comm_size)(comm, &size);
    return size;
}

/* Returns the count that every rank has, or else 0. */
static MPI_Count find_common_count(struct numbers counts, MPI_Comm comm) {
    int ranks = counts.first ? count_ranks(comm) : 0;
    for (int at = 1; at < ranks; at++) {
        if (number_at(counts, at) != number_at(counts, 0))
            return 0;
    }
    return ranks ? number_at(counts, 0) : 0;
}

static struct call describe_reduction(enum pattern pattern, int segments, const void *sendbuf,
                                      void *recvbuf, MPI_Count count, MPI_Datatype datatype,
                                      MPI_Op op, MPI_Comm comm) {
    struct call call = {.pattern = pattern, .comm = comm};
    call.is_supported = segments && recvbuf != MPI_IN_PLACE &&
                        translate(count, datatype, op, &call.reduction) &&
                        bytes_of(call.reduction) <= (size_t)(PTRDIFF_MAX / segments);
    call.input = call.output = (struct buffer){.base = recvbuf,
                                               .datatype = datatype,
                                               .segments = 1,
                                               .count = count,
                                               .segment_bytes = bytes_of(call.reduction)};
    call.input.segments = segments;
    if (sendbuf != MPI_IN_PLACE)
        call.input.base = (char *)sendbuf;
    return call;
}

struct call describe_allreduce(const void *sendbuf, void *recvbuf, MPI_Count count,
                               MPI_Datatype datatype, MPI_Op op, MPI_Comm comm) {
    int segments = is_mpi_running() && comm != MPI_COMM_NULL;
    return describe_reduction(ALLREDUCE, segments, sendbuf, recvbuf, count, datatype, op, comm);
}

struct call describe_reduce_scatter_block(const void *sendbuf, void *recvbuf, MPI_Count count,
                                          MPI_Datatype datatype, MPI_Op op, MPI_Comm comm) {
    return describe_reduction(REDUCE_SCATTER, count_ranks(comm), sendbuf, recvbuf, count, datatype,
                              op, comm);
}

struct call describe_reduce_scatter(const void *sendbuf, void *recvbuf, struct numbers counts,
                                    MPI_Datatype datatype, MPI_Op op, MPI_Comm comm) {
    return describe_reduce_scatter_block(sendbuf, recvbuf, find_common_count(counts, comm),
                                         datatype, op, comm);
}

/* Returns whether MPI_Pack could take a segment, which any rank's datatype may call for. */
static bool measure(struct buffer *buffer) {
    MPI_Count size;
    if (buffer->count < 0 || buffer->count > INT_MAX || !buffer->datatype ||
        buffer->datatype == MPI_DATATYPE_NULL ||
        PMPI(Type_size_x)(buffer->datatype, &size) != MPI_SUCCESS || size > INT_MAX)
        return false;
    buffer->segment_bytes = (size_t)(buffer->count * size);
    return buffer->segment_bytes <= INT_MAX;
}

/* Ranks may pass different datatypes and counts, so only the number of bytes decides. */
static struct call describe_gathering(const void *sendbuf, MPI_Count sendcount,
                                      MPI_Datatype sendtype, struct buffer output, MPI_Comm comm) {
    struct call call = {.pattern = ALL_GATHER, .comm = comm, .output = output};
    call.output.segments = count_ranks(comm);
    if (!call.output.segments || output.base == MPI_IN_PLACE || !measure(&call.output) ||
        !call.output.segment_bytes)
        return call;
    size_t bytes = call.output.segment_bytes;
    call.reduction = (struct reduction){.type = SWML_BYTE, .count = bytes, .value_size = 1};
    if (sendbuf == MPI_IN_PLACE) {
        int rank;
        PMPI(Comm_rank)(comm, &rank);
        call.input = segment_of(&call.output, rank);
        call.is_supported = true;
    } else {
        call.input = (struct buffer){
            .base = (char *)sendbuf, .datatype = sendtype, .segments = 1, .count = sendcount};
        /* MPI libraries let one rank send too little, and it must go the same way as the rest. */
        call.is_supported = measure(&call.input) && call.input.segment_bytes <= bytes;
    }
    return call;
}

struct call describe_allgather(const void *sendbuf, MPI_Count sendcount, MPI_Datatype sendtype,
                               void *recvbuf, MPI_Count count, MPI_Datatype datatype,
                               MPI_Comm comm) {
    struct buffer output = {.base = recvbuf, .datatype = datatype, .count = count};
    return describe_gathering(sendbuf, sendcount, sendtype, output, comm);
}

struct call describe_allgatherv(const void *sendbuf, MPI_Count sendcount, MPI_Datatype sendtype,
                                void *recvbuf, struct numbers counts, struct numbers displacements,
                                MPI_Datatype datatype, MPI_Comm comm) {
    struct buffer output = {.base = recvbuf,
                            .datatype = datatype,
                            .count = displacements.first ? find_common_count(counts, comm) : 0,
                            .displacements = displacements};
    return describe_gathering(sendbuf, sendcount, sendtype, output, comm);
}

const struct buffer *whole_of(const struct call *call) {
    return call->pattern == ALL_GATHER ? &call->output : &call->input;
}

bool has_gpu_memory(const struct call *call) {
    const struct buffer *whole = whole_of(call);
    const struct buffer *part = whole == &call->input ? &call->output : &call->input;
    return !is_on_host(whole) ||
           (part->base != whole->base && part->segment_bytes && !is_on_host(part));
}
