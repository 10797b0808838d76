/* What runs in place of MPI's functions, if the program's MPI library has our ABI. */
#pragma once

#include "library.h"

/* Each row has a collective's name in C and in Fortran, those of its nonblocking form, and the
 * numbers of its parameters with one more and two more. Those are a request and Fortran's error. */
#define FOR_EACH_COLLECTIVE(X)                                                                     \
    X(Allreduce, allreduce, Iallreduce, iallreduce, 6, 7, 8)                                       \
    X(Reduce_scatter_block, reduce_scatter_block, Ireduce_scatter_block, ireduce_scatter_block, 6, \
      7, 8)                                                                                        \
    X(Reduce_scatter, reduce_scatter, Ireduce_scatter, ireduce_scatter, 6, 7, 8)                   \
    X(Allgather, allgather, Iallgather, iallgather, 7, 8, 9)                                       \
    X(Allgatherv, allgatherv, Iallgatherv, iallgatherv, 8, 9, 10)

#define DECLARE(Name) __typeof__(PMPI_##Name) replace_##Name;

#define DECLARE_FORMS(Name, name, Iname, ...) DECLARE(Name) DECLARE(Iname)
FOR_EACH_COLLECTIVE(DECLARE_FORMS)
DECLARE(Finalize)

#if MPI_VERSION >= 4
#define DECLARE_LARGE_FORMS(Name, name, Iname, ...) DECLARE(Name##_c) DECLARE(Iname##_c)
FOR_EACH_COLLECTIVE(DECLARE_LARGE_FORMS)
#endif
