/* Open MPI's Fortran bindings call PMPI_Allreduce, past our MPI_Allreduce, so we replace them too.
 * That covers mpif.h, `use mpi` and `use mpi_f08`, whose handles are structs of one integer. */
#include <mpi.h>
#include <stddef.h>

#ifdef OPEN_MPI

/* Fortran passes MPI_IN_PLACE and MPI_BOTTOM as the addresses of these common blocks. The names,
 * like those of the functions below, are as gfortran spells them. */
extern MPI_Fint mpi_fortran_in_place_ __attribute__((weak));
extern MPI_Fint mpi_fortran_bottom_ __attribute__((weak));

static void *buffer_in_c(void *buffer) {
    if (buffer && buffer == &mpi_fortran_in_place_)
        return MPI_IN_PLACE;
    return buffer == &mpi_fortran_bottom_ ? MPI_BOTTOM : buffer;
}

/* With mpi_f08, a program may leave `ierror` out. */
static void report(MPI_Fint *ierror, int status) {
    if (ierror)
        *ierror = status;
}

void mpi_allreduce_(void *sendbuf, void *recvbuf, const MPI_Fint *count, const MPI_Fint *datatype,
                    const MPI_Fint *op, const MPI_Fint *comm, MPI_Fint *ierror) {
    report(ierror, MPI_Allreduce(buffer_in_c(sendbuf), buffer_in_c(recvbuf), *count,
                                 PMPI_Type_f2c(*datatype), PMPI_Op_f2c(*op), PMPI_Comm_f2c(*comm)));
}

void mpi_finalize_(MPI_Fint *ierror) {
    report(ierror, MPI_Finalize());
}

__typeof__(mpi_allreduce_) mpi_allreduce_f08_ __attribute__((alias("mpi_allreduce_")));
__typeof__(mpi_finalize_) mpi_finalize_f08_ __attribute__((alias("mpi_finalize_")));

#endif
