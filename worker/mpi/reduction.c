#include "reduction.h"

enum family { SIGNED, UNSIGNED, REAL, COMPLEX };

/* The table is not static, since Open MPI's handles are looked up. */
static bool find_family(MPI_Datatype datatype, enum family *family) {
    const struct {
        MPI_Datatype datatype;
        enum family family;
    } datatypes[] = {
        {MPI_FLOAT, REAL},
        {MPI_DOUBLE, REAL},
        {MPI_INT, SIGNED},
        {MPI_LONG, SIGNED},
        {MPI_LONG_LONG, SIGNED},
        {MPI_INT32_T, SIGNED},
        {MPI_INT64_T, SIGNED},
        {MPI_UNSIGNED, UNSIGNED},
        {MPI_UNSIGNED_LONG, UNSIGNED},
        {MPI_UNSIGNED_LONG_LONG, UNSIGNED},
        {MPI_UINT32_T, UNSIGNED},
        {MPI_UINT64_T, UNSIGNED},
        {MPI_C_FLOAT_COMPLEX, COMPLEX},
        {MPI_C_DOUBLE_COMPLEX, COMPLEX},
        {MPI_CXX_FLOAT_COMPLEX, COMPLEX},
        {MPI_CXX_DOUBLE_COMPLEX, COMPLEX},
        {MPI_INTEGER, SIGNED},
        {MPI_REAL, REAL},
        {MPI_DOUBLE_PRECISION, REAL},
        {MPI_COMPLEX, COMPLEX},
        {MPI_DOUBLE_COMPLEX, COMPLEX},
/* Open MPI has these only if it was built with a Fortran compiler. */
#ifdef MPI_REAL8
        {MPI_INTEGER4, SIGNED},
        {MPI_INTEGER8, SIGNED},
        {MPI_REAL4, REAL},
        {MPI_REAL8, REAL},
        {MPI_COMPLEX8, COMPLEX},
        {MPI_COMPLEX16, COMPLEX},
#endif
    };
    for (size_t at = 0; at < sizeof datatypes / sizeof *datatypes; at++) {
        *family = datatypes[at].family;
        if (datatypes[at].datatype == datatype)
            return datatype && datatype != MPI_DATATYPE_NULL;
    }
    return false;
}

bool translate(MPI_Count count, MPI_Datatype datatype, MPI_Op op, struct reduction *reduction) {
    enum family family;
    int size;
    /* Sizes are asked for, since those of Fortran's types depend on how the library was built. */
    if (count <= 0 || !find_family(datatype, &family) ||
        PMPI(Type_size)(datatype, &size) != MPI_SUCCESS || size <= 0 || count > PTRDIFF_MAX / size)
        return false;

    /* An unsigned sum has the bits of a signed one, but unsigned values have another order. */
    bool has_our_order = family == SIGNED || family == REAL;
    if (op != MPI_SUM && !(has_our_order && (op == MPI_MIN || op == MPI_MAX)))
        return false;
    reduction->op = op == MPI_SUM ? SWML_SUM : op == MPI_MIN ? SWML_MIN : SWML_MAX;

    size_t parts = family == COMPLEX ? 2 : 1;
    reduction->count = (size_t)count * parts;
    reduction->value_size = (size_t)size / parts;
    if (family == REAL || family == COMPLEX)
        reduction->type = reduction->value_size == 4 ? SWML_F32 : SWML_F64;
    else
        reduction->type = reduction->value_size == 4 ? SWML_I32 : SWML_I64;
    return reduction->value_size == 4 || reduction->value_size == 8;
}

size_t bytes_of(struct reduction reduction) {
    return reduction.count * reduction.value_size;
}
