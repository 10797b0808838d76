#include "transfer.h"

#include <stdlib.h>

/* Returns the buffer's values if swml can work on them where they are, and otherwise NULL. */
static char *find_usable(const struct buffer *buffer, struct reduction reduction,
                         bool known_on_host) {
    char *run = buffer->segment_bytes == bytes_of(reduction) ? find_run(buffer) : NULL;
    bool is_aligned = (uintptr_t)run % reduction.value_size == 0;
    return run && is_aligned && (known_on_host || is_on_host(buffer)) ? run : NULL;
}

/* swml lets one buffer be this rank's segment of the other. MPI_IN_PLACE has a reduce-scatter's
 * result in the first segment instead. */
static bool collide(const struct call *call, int rank, const char *whole, const char *part) {
    size_t bytes = bytes_of(call->reduction), own = call->pattern == ALLREDUCE ? 0 : rank * bytes;
    uintptr_t start = (uintptr_t)whole, at = (uintptr_t)part;
    return whole && part && at != start + own && at < start + bytes_in(whole_of(call)) &&
           start < at + bytes;
}

static void free_copies(struct transfer *transfer) {
    if (transfer->output_copy != transfer->input_copy)
        free(transfer->output_copy);
    free(transfer->input_copy);
}

static bool make_copies(struct transfer *transfer, char **input, char **output) {
    const struct call *call = &transfer->call;
    if (!*input) {
        *input = transfer->input_copy = calloc(call->input.segments, bytes_of(call->reduction));
        if (!*input || (call->input.segment_bytes && !pack(&call->input, *input)))
            return false;
    }
    if (!*output) {
        bool can_share = call->pattern == ALLREDUCE && transfer->input_copy;
        *output = transfer->output_copy = can_share ? *input : malloc(bytes_in(&call->output));
    }
    return *output != NULL;
}

static swml_status start(struct transfer *transfer, swml_worker *worker, const void *input,
                         void *output) {
    struct reduction it = transfer->call.reduction;
    swml_call **handle = &transfer->handle;
    switch (transfer->call.pattern) {
    case REDUCE_SCATTER:
        return swml_reduce_scatter_start(worker, input, output, it.count, it.type, it.op, handle);
    case ALL_GATHER:
        return swml_allgather_start(worker, input, output, it.count, it.type, handle);
    default:
        return swml_allreduce_start(worker, input, output, it.count, it.type, it.op, handle);
    }
}

const char *start_transfer(struct transfer *transfer, const struct group *group,
                           bool known_on_host) {
    const struct call *call = &transfer->call;
    char *input = find_usable(&call->input, call->reduction, known_on_host);
    char *output = find_usable(&call->output, call->reduction, known_on_host);
    bool gathers = call->pattern == ALL_GATHER;
    char **part = gathers ? &input : &output;
    if (collide(call, group->rank, gathers ? output : input, *part))
        *part = NULL;

    const char *problem = NULL;
    if (!make_copies(transfer, &input, &output)) {
        swml_cancel(group->worker);
        problem = "the buffer could not be copied";
    } else if (start(transfer, group->worker, input, output) != SWML_OK) {
        problem = swml_last_error();
    }
    if (problem)
        free_copies(transfer);
    return problem;
}

const char *finish_transfer(struct transfer *transfer) {
    const char *problem = NULL;
    if (swml_wait(transfer->handle) != SWML_OK)
        problem = swml_last_error();
    else if (transfer->output_copy && !unpack(transfer->output_copy, &transfer->call.output))
        problem = "the result could not be copied";
    free_copies(transfer);
    return problem;
}
