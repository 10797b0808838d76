/* Which of MPI's datatypes and operators swml reduces. */
#pragma once

#include <swml.h>

#include "library.h"

struct reduction {
    swml_type type;
    swml_op op;
    size_t count; /* A complex number counts as two values. */
    size_t value_size;
};

/* Returns whether swml can do this call. MPI has every rank pass the same three arguments. */
bool translate(MPI_Count count, MPI_Datatype datatype, MPI_Op op, struct reduction *reduction);

size_t bytes_of(struct reduction reduction);
