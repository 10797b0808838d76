/* The collectives' functions in C. Each offers its call to swml, or else to the MPI library. */
#include "replacements.h"

#include "route.h"

/* This takes the parentheses off a list that is one argument of a macro. */
#define LIST(...) __VA_ARGS__

#define REPLACE(Name, description, offer, parameters, arguments)                                   \
    int replace_##Name parameters {                                                                \
        struct route route = {.function = "MPI_" #Name, .call = (description)};                    \
        int status = (offer);                                                                      \
        if (status == MPI_SUCCESS && route.way != BY_SWML)                                         \
            status = PMPI(Name)(LIST arguments);                                                   \
        if (status == MPI_SUCCESS)                                                                 \
            tally(route.way, &route.call);                                                         \
        return status;                                                                             \
    }

#define REPLACE_BOTH(Name, Iname, description, parameters, arguments)                              \
    REPLACE(Name, description, offer_blocking(&route), parameters, arguments)                      \
    REPLACE(Iname, description, offer_nonblocking(&route, request),                                \
            (LIST parameters, MPI_Request *request), (LIST arguments, request))

/* MPI 4's forms for large counts have a suffix, and wider numbers. */
#define REPLACE_ALL(suffix, Count, Displacement)                                                   \
    REPLACE_BOTH(Allreduce##suffix, Iallreduce##suffix,                                            \
                 describe_allreduce(sendbuf, recvbuf, count, datatype, op, comm),                  \
                 (const void *sendbuf, void *recvbuf, Count count, MPI_Datatype datatype,          \
                  MPI_Op op, MPI_Comm comm),                                                       \
                 (sendbuf, recvbuf, count, datatype, op, comm))                                    \
    REPLACE_BOTH(Reduce_scatter_block##suffix, Ireduce_scatter_block##suffix,                      \
                 describe_reduce_scatter_block(sendbuf, recvbuf, recvcount, datatype, op, comm),   \
                 (const void *sendbuf, void *recvbuf, Count recvcount, MPI_Datatype datatype,      \
                  MPI_Op op, MPI_Comm comm),                                                       \
                 (sendbuf, recvbuf, recvcount, datatype, op, comm))                                \
    REPLACE_BOTH(                                                                                  \
        Reduce_scatter##suffix, Ireduce_scatter##suffix,                                           \
        describe_reduce_scatter(sendbuf, recvbuf, NUMBERS_OF(recvcounts), datatype, op, comm),     \
        (const void *sendbuf, void *recvbuf, const Count recvcounts[], MPI_Datatype datatype,      \
         MPI_Op op, MPI_Comm comm),                                                                \
        (sendbuf, recvbuf, recvcounts, datatype, op, comm))                                        \
    REPLACE_BOTH(                                                                                  \
        Allgather##suffix, Iallgather##suffix,                                                     \
        describe_allgather(sendbuf, sendcount, sendtype, recvbuf, recvcount, recvtype, comm),      \
        (const void *sendbuf, Count sendcount, MPI_Datatype sendtype, void *recvbuf,               \
         Count recvcount, MPI_Datatype recvtype, MPI_Comm comm),                                   \
        (sendbuf, sendcount, sendtype, recvbuf, recvcount, recvtype, comm))                        \
    REPLACE_BOTH(Allgatherv##suffix, Iallgatherv##suffix,                                          \
                 describe_allgatherv(sendbuf, sendcount, sendtype, recvbuf,                        \
                                     NUMBERS_OF(recvcounts), NUMBERS_OF(displs), recvtype, comm),  \
                 (const void *sendbuf, Count sendcount, MPI_Datatype sendtype, void *recvbuf,      \
                  const Count recvcounts[], const Displacement displs[], MPI_Datatype recvtype,    \
                  MPI_Comm comm),                                                                  \
                 (sendbuf, sendcount, sendtype, recvbuf, recvcounts, displs, recvtype, comm))

REPLACE_ALL(, int, int)
#if MPI_VERSION >= 4
REPLACE_ALL(_c, MPI_Count, MPI_Aint)
#endif
