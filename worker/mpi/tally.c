#include "tally.h"

#include <swml.h>

static const char *const ADVICE[WAYS] = {
    [UNSUPPORTED] = "most have a datatype or an operator that swml lacks: see docs/guides/mpi.md",
    [NO_JOB] = "most are on communicators that have no job: see docs/guides/mpi.md",
    [SMALL] = "most are in small calls: fuse them, or lower SWML_MPI_MIN_BYTES",
    [ON_GPU] = "most are in GPU memory: copy them to host memory first",
    [EARLY] = "most are in nonblocking calls before a job has formed: begin with MPI_Allreduce",
    [NO_HOOK] = "most are in nonblocking calls, which need Open MPI, or MPICH 4.3 or later",
};

static _Atomic uint64_t bytes[WAYS];

/* Other calls than allreduce often gain nothing, and would then only cause a needless warning. */
void tally(enum way way, const struct call *call) {
    MPI_Count size;
    if (way == BY_SWML || way == ON_GPU || way == EARLY)
        bytes[way] += bytes_in(whole_of(call));
    else if (call->pattern == ALLREDUCE && call->output.count > 0 &&
             PMPI(Type_size_x)(call->output.datatype, &size) == MPI_SUCCESS)
        bytes[way] += (uint64_t)call->output.count * (uint64_t)size;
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
