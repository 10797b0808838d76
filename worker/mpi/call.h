/* One description for all of the collectives that libswml-mpi replaces. */
#pragma once

#include "buffer.h"
#include "reduction.h"

enum pattern { ALLREDUCE, REDUCE_SCATTER, ALL_GATHER, PATTERNS };

struct call {
    enum pattern pattern;
    MPI_Comm comm;
    /* Whether swml has such a call. It is the same on all ranks of a legal one. */
    bool is_supported;
    /* It is that of one segment. An all-gather's values are bytes. */
    struct reduction reduction;
    struct buffer input, output;
};

/* Whether MPI has been initialised, and not yet finalised. */
bool is_mpi_running(void);

/* These take the arguments of MPI's functions. The MPI library gets the calls that are illegal,
 * and has its own errors for them. */
struct call describe_allreduce(const void *sendbuf, void *recvbuf, MPI_Count count,
                               MPI_Datatype datatype, MPI_Op op, MPI_Comm comm);
struct call describe_reduce_scatter_block(const void *sendbuf, void *recvbuf, MPI_Count count,
                                          MPI_Datatype datatype, MPI_Op op, MPI_Comm comm);
struct call describe_reduce_scatter(const void *sendbuf, void *recvbuf, struct numbers counts,
                                    MPI_Datatype datatype, MPI_Op op, MPI_Comm comm);
struct call describe_allgather(const void *sendbuf, MPI_Count sendcount, MPI_Datatype sendtype,
                               void *recvbuf, MPI_Count count, MPI_Datatype datatype,
                               MPI_Comm comm);
struct call describe_allgatherv(const void *sendbuf, MPI_Count sendcount, MPI_Datatype sendtype,
                                void *recvbuf, struct numbers counts, struct numbers displacements,
                                MPI_Datatype datatype, MPI_Comm comm);

/* The buffer that has all of the call's values, and not only this rank's segment. */
const struct buffer *whole_of(const struct call *call);

bool has_gpu_memory(const struct call *call);
