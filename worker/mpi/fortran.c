/* Open MPI's Fortran bindings call PMPI_Allreduce, past our MPI_Allreduce, so we replace them too.
 * That covers mpif.h, `use mpi` and `use mpi_f08`, whose handles are structs of one integer. */
#include "replacements.h"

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

void replace_fortran_allreduce(void *sendbuf, void *recvbuf, const MPI_Fint *count,
                               const MPI_Fint *datatype, const MPI_Fint *op, const MPI_Fint *comm,
                               MPI_Fint *ierror) {
    report(ierror,
           replace_allreduce(buffer_in_c(sendbuf), buffer_in_c(recvbuf), *count,
                             PMPI(Type_f2c)(*datatype), PMPI(Op_f2c)(*op), PMPI(Comm_f2c)(*comm)));
}

void replace_fortran_iallreduce(void *sendbuf, void *recvbuf, const MPI_Fint *count,
                                const MPI_Fint *datatype, const MPI_Fint *op, const MPI_Fint *comm,
                                MPI_Fint *request, MPI_Fint *ierror) {
    MPI_Request request_in_c;
    int status = replace_iallreduce(buffer_in_c(sendbuf), buffer_in_c(recvbuf), *count,
                                    PMPI(Type_f2c)(*datatype), PMPI(Op_f2c)(*op),
                                    PMPI(Comm_f2c)(*comm), &request_in_c);
    if (status == MPI_SUCCESS)
        *request = PMPI(Request_c2f)(request_in_c);
    report(ierror, status);
}

void replace_fortran_finalize(MPI_Fint *ierror) {
    report(ierror, replace_finalize());
}

#endif
