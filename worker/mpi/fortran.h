/* What runs in place of Open MPI's Fortran bindings. */
#pragma once

#include "replacements.h"

#ifdef OPEN_MPI

/* Each collective's parameters, without the request and the error. */
#define FORTRAN_Allreduce                                                                          \
    void *sendbuf, void *recvbuf, const MPI_Fint *count, const MPI_Fint *datatype,                 \
        const MPI_Fint *op, const MPI_Fint *comm
#define FORTRAN_Reduce_scatter_block FORTRAN_Allreduce
#define FORTRAN_Reduce_scatter FORTRAN_Allreduce
#define FORTRAN_Allgather                                                                          \
    void *sendbuf, const MPI_Fint *sendcount, const MPI_Fint *sendtype, void *recvbuf,             \
        const MPI_Fint *count, const MPI_Fint *datatype, const MPI_Fint *comm
#define FORTRAN_Allgatherv                                                                         \
    void *sendbuf, const MPI_Fint *sendcount, const MPI_Fint *sendtype, void *recvbuf,             \
        const MPI_Fint *counts, const MPI_Fint *displs, const MPI_Fint *datatype,                  \
        const MPI_Fint *comm

#define DECLARE_FORTRAN(Name, name, Iname, ...)                                                    \
    void replace_fortran_##Name(FORTRAN_##Name, MPI_Fint *ierror);                                 \
    void replace_fortran_##Iname(FORTRAN_##Name, MPI_Fint *request, MPI_Fint *ierror);
FOR_EACH_COLLECTIVE(DECLARE_FORTRAN)

void replace_fortran_Finalize(MPI_Fint *ierror);

#endif
