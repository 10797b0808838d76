/* The symbols that libswml-mpi replaces. Each goes on to our function, or else to the program's.
 *
 * A handle is an int in MPICH and a pointer in Open MPI. So arguments pass through here as whole
 * words, which is how the calling conventions of Linux carry both. */
#include <stdio.h>

#include "fortran.h"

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
#define PARAMETERS_9 PARAMETERS_8, word i
#define PARAMETERS_10 PARAMETERS_9, word j
#define ARGUMENTS_0
#define ARGUMENTS_1 a
#define ARGUMENTS_6 a, b, c, d, e, f
#define ARGUMENTS_7 ARGUMENTS_6, g
#define ARGUMENTS_8 ARGUMENTS_7, h
#define ARGUMENTS_9 ARGUMENTS_8, i
#define ARGUMENTS_10 ARGUMENTS_9, j

/* The label gives the symbol its name without contradicting the prototype in mpi.h. */
#define EXPORT(name, arity, replacement)                                                           \
    int export_##name(PARAMETERS_##arity) __asm__(#name);                                          \
    int export_##name(PARAMETERS_##arity) {                                                        \
        static void *_Atomic chosen;                                                               \
        __typeof__(&export_##name) function = choose(&chosen, #name, replacement);                 \
        return function ? function(ARGUMENTS_##arity) : MPI_ERR_OTHER;                             \
    }

#define EXPORT_FORMS(Name, name, Iname, iname, arity, with_one, with_two)                          \
    EXPORT(MPI_##Name, arity, replace_##Name)                                                      \
    EXPORT(MPI_##Iname, with_one, replace_##Iname)
FOR_EACH_COLLECTIVE(EXPORT_FORMS)
EXPORT(MPI_Finalize, 0, replace_Finalize)

#if MPI_VERSION >= 4
#define EXPORT_LARGE_FORMS(Name, name, Iname, ...)                                                 \
    EXPORT_FORMS(Name##_c, name, Iname##_c, __VA_ARGS__)
FOR_EACH_COLLECTIVE(EXPORT_LARGE_FORMS)
#endif

/* These names are as gfortran spells them. Fortran ignores what they return. */
#ifdef OPEN_MPI
#define EXPORT_FORTRAN(Name, name, arity)                                                          \
    EXPORT(mpi_##name##_, arity, replace_fortran_##Name)                                           \
    EXPORT(mpi_##name##_f08_, arity, replace_fortran_##Name)
#define EXPORT_FORTRAN_FORMS(Name, name, Iname, iname, arity, with_one, with_two)                  \
    EXPORT_FORTRAN(Name, name, with_one)                                                           \
    EXPORT_FORTRAN(Iname, iname, with_two)
FOR_EACH_COLLECTIVE(EXPORT_FORTRAN_FORMS)
EXPORT_FORTRAN(Finalize, finalize, 1)
#endif
