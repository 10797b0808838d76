/* The baseline for whole calls: usage `mpi_calls ELEMENTS CALLS [reduce_scatter | allgather]`.
 * Rank 0 prints the seconds of each call after a first that warms up. Every result is checked. */

#include <mpi.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int main(int argc, char **argv)
{
    int rank, ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    int elements = atoi(argv[1]), calls = atoi(argv[2]), segment = elements / ranks;
    bool scatters = argc > 3 && !strcmp(argv[3], "reduce_scatter");
    bool gathers = argc > 3 && !strcmp(argv[3], "allgather");
    float *values = malloc(elements * sizeof *values);
    int *counts = malloc(ranks * sizeof *counts);
    for (int i = 0; i < ranks; i++)
        counts[i] = segment;

    for (int call = 0; call <= calls; call++) {
        for (int i = 0; i < elements; i++)
            values[i] = (i + call) % 65536 * (rank + 1);
        MPI_Barrier(MPI_COMM_WORLD);
        double start = MPI_Wtime();
        /* Unlike the form for equal blocks, this one has a ring. */
        if (scatters)
            MPI_Reduce_scatter(MPI_IN_PLACE, values, counts, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
        else if (gathers)
            MPI_Allgather(MPI_IN_PLACE, 0, MPI_FLOAT, values, segment, MPI_FLOAT, MPI_COMM_WORLD);
        else
            MPI_Allreduce(MPI_IN_PLACE, values, elements, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
        MPI_Barrier(MPI_COMM_WORLD);
        if (rank == 0 && call > 0)
            printf("%.9f\n", MPI_Wtime() - start);
        for (int i = 0; i < (scatters ? segment : elements); i++) {
            int place = scatters ? rank * segment + i : i;
            int factor = gathers ? i / segment + 1 : ranks * (ranks + 1) / 2;
            if (values[i] != (place + call) % 65536 * factor)
                MPI_Abort(MPI_COMM_WORLD, 1);
        }
    }
    return MPI_Finalize();
}
