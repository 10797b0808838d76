/* MPI_Finalize. */
#include "progress.h"
#include "replacements.h"
#include "route.h"

/* The jobs end last, since the program's callbacks may still reduce inside PMPI_Finalize. */
int replace_Finalize(void) {
    int rank = -1;
    if (is_mpi_running()) {
        PMPI(Comm_rank)(MPI_COMM_WORLD, &rank);
        finish_tasks();
    }
    int status = PMPI(Finalize)();
    if (status != MPI_SUCCESS)
        return status;
    leave_all_groups();
    if (rank == 0)
        report_tally();
    return status;
}
