/* Open MPI's Fortran bindings call PMPI_Allreduce, past our MPI_Allreduce, so we replace them too.
 * That covers mpif.h, `use mpi` and `use mpi_f08`, whose handles are structs of one integer. */
#include "fortran.h"

#ifdef OPEN_MPI

/* Fortran passes MPI_IN_PLACE and MPI_BOTTOM as the addresses of these common blocks. The names are
 * as gfortran spells them. */
static void *buffer_in_c(void *buffer) {
    if (buffer && buffer == ADDRESS_OF(mpi_fortran_in_place_))
        return MPI_IN_PLACE;
    return buffer == ADDRESS_OF(mpi_fortran_bottom_) ? MPI_BOTTOM : buffer;
}

/* With mpi_f08, a program may leave `ierror` out. */
static void report(MPI_Fint *ierror, int status) {
    if (ierror)
        *ierror = status;
}

#define REPLACE_BOTH(Name, Iname, ...)                                                             \
    void replace_fortran_##Name(FORTRAN_##Name, MPI_Fint *ierror) {                                \
        report(ierror, replace_##Name(__VA_ARGS__, PMPI(Comm_f2c)(*comm)));                        \
    }                                                                                              \
    void replace_fortran_##Iname(FORTRAN_##Name, MPI_Fint *request, MPI_Fint *ierror) {            \
        MPI_Request request_in_c;                                                                  \
        int status = replace_##Iname(__VA_ARGS__, PMPI(Comm_f2c)(*comm), &request_in_c);           \
        if (status == MPI_SUCCESS)                                                                 \
            *request = PMPI(Request_c2f)(request_in_c);                                            \
        report(ierror, status);                                                                    \
    }

#define BUFFERS buffer_in_c(sendbuf), buffer_in_c(recvbuf)
#define DATATYPE PMPI(Type_f2c)(*datatype)
#define OP PMPI(Op_f2c)(*op)
#define SENT buffer_in_c(sendbuf), *sendcount, PMPI(Type_f2c)(*sendtype)

REPLACE_BOTH(Allreduce, Iallreduce, BUFFERS, *count, DATATYPE, OP)
REPLACE_BOTH(Reduce_scatter_block, Ireduce_scatter_block, BUFFERS, *count, DATATYPE, OP)
REPLACE_BOTH(Allgather, Iallgather, SENT, buffer_in_c(recvbuf), *count, DATATYPE)
REPLACE_BOTH(Reduce_scatter, Ireduce_scatter, BUFFERS, count, DATATYPE, OP)
REPLACE_BOTH(Allgatherv, Iallgatherv, SENT, buffer_in_c(recvbuf), counts, displs, DATATYPE)

void replace_fortran_Finalize(MPI_Fint *ierror) {
    report(ierror, replace_Finalize());
}

#endif
