/* The baseline for a whole allreduce: usage `mpi_allreduce ELEMENTS CALLS`.
 * Rank 0 prints the seconds of each call after a first that warms up. Every sum is checked. */

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv)
{
    int rank, ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    int elements = atoi(argv[1]), calls = atoi(argv[2]);
    float *values = malloc(elements * sizeof *values);

    for (int call = 0; call <= calls; call++) {
        for (int i = 0; i < elements; i++)
            values[i] = (i + call) % 65536 * (rank + 1);
        MPI_Barrier(MPI_COMM_WORLD);
        double start = MPI_Wtime();
        MPI_Allreduce(MPI_IN_PLACE, values, elements, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
        MPI_Barrier(MPI_COMM_WORLD);
        if (rank == 0 && call > 0)
            printf("%.9f\n", MPI_Wtime() - start);
        for (int i = 0; i < elements; i++)
            if (values[i] != (i + call) % 65536 * (ranks * (ranks + 1) / 2))
                MPI_Abort(MPI_COMM_WORLD, 1);
    }
    return MPI_Finalize();
}
