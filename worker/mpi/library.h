/* How libswml-mpi reaches the program's MPI library.
 *
 * It is preloaded into shells and into programs of any MPI library, so it must not load one itself.
 * That is why it refers to no symbol of MPI, and looks each up on its first use instead. */
#pragma once

#include <mpi.h>
#include <stdatomic.h>
#include <stdbool.h>

/* Whether the program has an MPI library of the ABI in our mpi.h. If it has another, this says so
 * once. The first call must come from the program's own call of MPI. */
bool has_our_abi(void);

/* Returns what the program would have called without libswml-mpi, or NULL. */
void *find_replaced(const char *name);

/* Returns a symbol of the program's MPI library, or NULL, and keeps it in `cache`. */
void *look_up(void *_Atomic *cache, const char *name);

#define ADDRESS_OF(symbol)                                                                         \
    __extension__({                                                                                \
        static void *_Atomic cache;                                                                \
        look_up(&cache, #symbol);                                                                  \
    })

/* PMPI(Wait) stands for PMPI_Wait. */
#define PMPI(name) ((__typeof__(&PMPI_##name))ADDRESS_OF(PMPI_##name))

/* Open MPI's handles, such as MPI_INT, are the addresses of its variables. */
#ifdef OPEN_MPI
#undef OMPI_PREDEFINED_GLOBAL
#define OMPI_PREDEFINED_GLOBAL(type, global) ((type)ADDRESS_OF(global))
#endif
