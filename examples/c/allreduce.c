/* Averages made-up gradients with the other ranks, while it goes on with other work.
 *
 *   cc allreduce.c $(pkg-config --cflags --libs swml) -o allreduce
 *   SWML_CONTROLLER=HOST srun ./allreduce      # or Open MPI 4's mpirun
 *
 * Ranks that start in another way need a name that no other launch has (docs/concepts/jobs.md):
 *
 *   SWML_CONTROLLER=HOST SWML_JOB=try-1 RANK=0 WORLD_SIZE=2 ./allreduce */
#include <err.h>
#include <stdio.h>
#include <swml.h>

enum { LAYERS = 4, COUNT = 100000 };

static float gradients[LAYERS][COUNT];

static void check(swml_status status) {
    if (status != SWML_OK)
        errx(1, "%s", swml_last_error());
}

int main(void) {
    swml_options options = swml_default_options();
    swml_worker *worker;
    check(swml_join(&options, &worker));

    int32_t ranks = 1;
    check(swml_allreduce(worker, &ranks, &ranks, 1, SWML_I32, SWML_SUM));

    /* Each layer travels while the next is computed. */
    swml_call *calls[LAYERS];
    for (int layer = 0; layer < LAYERS; layer++) {
        float *values = gradients[layer];
        for (int at = 0; at < COUNT; at++)
            values[at] = (float)layer;
        check(swml_allreduce_start(worker, values, values, COUNT, SWML_F32, SWML_AVG,
                                   &calls[layer]));
    }
    for (int layer = 0; layer < LAYERS; layer++) {
        check(swml_wait(calls[layer]));
        printf("layer %d: the mean of %d ranks is %g\n", layer, ranks, gradients[layer][0]);
    }
    swml_leave(worker);
}
