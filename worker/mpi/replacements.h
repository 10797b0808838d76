/* What runs in place of MPI's functions, if the program's MPI library has our ABI. */
#pragma once

#include "library.h"

__typeof__(PMPI_Allreduce) replace_allreduce;
__typeof__(PMPI_Iallreduce) replace_iallreduce;
__typeof__(PMPI_Finalize) replace_finalize;

#if MPI_VERSION >= 4
__typeof__(PMPI_Allreduce_c) replace_allreduce_c;
__typeof__(PMPI_Iallreduce_c) replace_iallreduce_c;
#endif

#ifdef OPEN_MPI
void replace_fortran_allreduce(void *sendbuf, void *recvbuf, const MPI_Fint *count,
                               const MPI_Fint *datatype, const MPI_Fint *op, const MPI_Fint *comm,
                               MPI_Fint *ierror);
void replace_fortran_iallreduce(void *sendbuf, void *recvbuf, const MPI_Fint *count,
                                const MPI_Fint *datatype, const MPI_Fint *op, const MPI_Fint *comm,
                                MPI_Fint *request, MPI_Fint *ierror);
void replace_fortran_finalize(MPI_Fint *ierror);
#endif
