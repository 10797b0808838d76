/* The symbols that libswml-mpi replaces. Each goes on to our function, or else to the program's.
 *
 * A handle is an int in MPICH and a pointer in Open MPI. So arguments pass through here as whole
 * words, which is how the calling conventions of Linux carry both. */
#include <stdio.h>

#include "replacements.h"

typedef void *word;

static void *choose(void *_Atomic *chosen, const char *name, void *replacement) {
    if (!*chosen)
        *chosen = has_our_abi() ? replacement : find_replaced(name);
    if (!*chosen)
        (void)fprintf(stderr, "swml: %s was called, but no loaded MPI library has it\n", name);
    return *chosen;
}

#define PARAMETERS_0 void
#define PARAMETERS_1 word a
#define PARAMETERS_6 word a, word b, word c, word d, word e, word f
#define PARAMETERS_7 PARAMETERS_6, word g
#define PARAMETERS_8 PARAMETERS_7, word h
#define ARGUMENTS_0
#define ARGUMENTS_1 a
#define ARGUMENTS_6 a, b, c, d, e, f
#define ARGUMENTS_7 ARGUMENTS_6, g
#define ARGUMENTS_8 ARGUMENTS_7, h

/* The label gives the symbol its name without contradicting the prototype in mpi.h. */
#define EXPORT(name, arity, replacement)                                                           \
    int export_##name(PARAMETERS_##arity) __asm__(#name);                                          \
    int export_##name(PARAMETERS_##arity) {                                                        \
        static void *_Atomic chosen;                                                               \
        __typeof__(&export_##name) function = choose(&chosen, #name, replacement);                 \
        return function ? function(ARGUMENTS_##arity) : MPI_ERR_OTHER;                             \
    }

EXPORT(MPI_Allreduce, 6, replace_allreduce)
EXPORT(MPI_Iallreduce, 7, replace_iallreduce)
EXPORT(MPI_Finalize, 0, replace_finalize)

#if MPI_VERSION >= 4
EXPORT(MPI_Allreduce_c, 6, replace_allreduce_c)
EXPORT(MPI_Iallreduce_c, 7, replace_iallreduce_c)
#endif

/* These names are as gfortran spells them. Fortran ignores what they return. */
#ifdef OPEN_MPI
EXPORT(mpi_allreduce_, 7, replace_fortran_allreduce)
EXPORT(mpi_allreduce_f08_, 7, replace_fortran_allreduce)
EXPORT(mpi_iallreduce_, 8, replace_fortran_iallreduce)
EXPORT(mpi_iallreduce_f08_, 8, replace_fortran_iallreduce)
EXPORT(mpi_finalize_, 1, replace_fortran_finalize)
EXPORT(mpi_finalize_f08_, 1, replace_fortran_finalize)
#endif
