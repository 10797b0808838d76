/* The small collectives that libswml-mpi makes for itself, on the program's communicator.
 *
 * They must begin inside the program's call, as only there all ranks have them in the same order.
 * They are nonblocking, and so cannot match the blocking call of a rank that lacks this library. */
#pragma once

#include <stdint.h>

#include "library.h"

/* One that is all zeros has ended well. */
struct exchange {
    bool is_pending, has_failed;
    MPI_Request request, anchor;
};

/* Replaces each number with the greatest of all ranks. It returns whether that has worked. */
bool find_greatest(MPI_Comm comm, int64_t *numbers, int count);

/* Writes every rank's `own` bytes to `all`. It returns whether that has worked. */
bool gather(MPI_Comm comm, const void *own, void *all, int bytes_each);

void begin_finding_greatest(struct exchange *exchange, MPI_Comm comm, int64_t *numbers, int count);

void begin_gathering(struct exchange *exchange, MPI_Comm comm, const void *own, void *all,
                     int bytes_each);

/* A task may ask this, even after the program has freed the communicator. */
bool has_ended(struct exchange *exchange);
