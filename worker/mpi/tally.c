#include "tally.h"

#include <swml.h>

static const char *const ADVICE[WAYS] = {
    [UNSUPPORTED] = "most have a datatype or an operator that swml lacks: see docs/guides/mpi.md",
    [NO_JOB] = "most are on communicators that have no job: see docs/guides/mpi.md",
    [SMALL] = "most are in small calls: fuse them, or lower SWML_MPI_MIN_BYTES",
    [ON_GPU] = "most are in GPU memory: copy them to host memory first",
    [EARLY] = "most are in MPI_Iallreduce before a job has formed: begin with MPI_Allreduce",
    [NO_HOOK] = "most are in MPI_Iallreduce, which needs Open MPI, or MPICH 4.3 or later",
};

static _Atomic uint64_t bytes[WAYS];

void tally(enum way way, MPI_Count count, MPI_Datatype datatype) {
    MPI_Count size;
    if (count > 0 && PMPI(Type_size_x)(datatype, &size) == MPI_SUCCESS)
        bytes[way] += (uint64_t)count * (uint64_t)size;
}

void report_tally(void) {
    uint64_t bypassed = 0;
    int likeliest = UNSUPPORTED;
    for (int way = UNSUPPORTED; way < WAYS; way++) {
        bypassed += bytes[way];
        likeliest = bytes[way] > bytes[likeliest] ? way : likeliest;
    }
    swml_report(bytes[BY_SWML], bypassed, "MPI", ADVICE[likeliest]);
}
