/* An MPI program that knows nothing of swml. Each of its two ranks sends 1 MiB. */
#include <mpi.h>

enum { COUNT = 262144 };

int main(void) {
    static int values[COUNT];
    values[COUNT - 1] = 1;
    MPI_Init(0, 0);
    MPI_Allreduce(MPI_IN_PLACE, values, COUNT, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    MPI_Finalize();
    return values[COUNT - 1] != 2;
}
