#include "exchange.h"

#include <stddef.h>

/* Open MPI's collectives do not keep a freed communicator alive, but a request that is never
 * started does. */
static void note_beginning(struct exchange *exchange, MPI_Comm comm, int status) {
    if (status == MPI_SUCCESS)
        status = PMPI(Recv_init)(NULL, 0, MPI_BYTE, 0, 0, comm, &exchange->anchor);
    exchange->has_failed = status != MPI_SUCCESS;
    exchange->is_pending = !exchange->has_failed;
}

bool find_greatest(MPI_Comm comm, int64_t *numbers, int count) {
    MPI_Request request;
    return PMPI(Iallreduce)(MPI_IN_PLACE, numbers, count, MPI_INT64_T, MPI_MAX, comm, &request) ==
               MPI_SUCCESS &&
           PMPI(Wait)(&request, MPI_STATUS_IGNORE) == MPI_SUCCESS;
}

bool gather(MPI_Comm comm, const void *own, void *all, int bytes_each) {
    MPI_Request request;
    return PMPI(Iallgather)(own, bytes_each, MPI_BYTE, all, bytes_each, MPI_BYTE, comm, &request) ==
               MPI_SUCCESS &&
           PMPI(Wait)(&request, MPI_STATUS_IGNORE) == MPI_SUCCESS;
}

void begin_finding_greatest(struct exchange *exchange, MPI_Comm comm, int64_t *numbers, int count) {
    note_beginning(exchange, comm,
                   PMPI(Iallreduce)(MPI_IN_PLACE, numbers, count, MPI_INT64_T, MPI_MAX, comm,
                                    &exchange->request));
}

void begin_gathering(struct exchange *exchange, MPI_Comm comm, const void *own, void *all,
                     int bytes_each) {
    note_beginning(exchange, comm,
                   PMPI(Iallgather)(own, bytes_each, MPI_BYTE, all, bytes_each, MPI_BYTE, comm,
                                    &exchange->request));
}

/* MPICH forbids progress inside its hook, which the test of an unfinished request would make. */
static bool may_test(MPI_Request request) {
#if MPICH_NUMVERSION >= 40300000
    __typeof__(&PMPIX_Request_is_complete) is_complete = ADDRESS_OF(PMPIX_Request_is_complete);
    return !is_complete || is_complete(request);
#else
    (void)request;
    return true;
#endif
}

bool has_ended(struct exchange *exchange) {
    if (exchange->is_pending && may_test(exchange->request)) {
        int is_complete = false;
        exchange->has_failed =
            PMPI(Test)(&exchange->request, &is_complete, MPI_STATUS_IGNORE) != MPI_SUCCESS;
        exchange->is_pending = !is_complete && !exchange->has_failed;
        if (!exchange->is_pending)
            PMPI(Request_free)(&exchange->anchor);
    }
    return !exchange->is_pending;
}
