/* Blocking calls, in which the ranks can vote on a call's way. */
#include <stdlib.h>

#include "exchange.h"
#include "gain.h"
#include "join.h"
#include "progress.h"
#include "route.h"
#include "transfer.h"

/* Up to this size, two copies of the values take less time than a vote through the MPI library. */
enum { MAX_BYTES_WITH_VOTE = 1 << 20 };

static bool has_call_ended(void *call, uint64_t timeout_us) {
    return swml_test(call, timeout_us);
}

static const char *run(const struct group *group, struct call call) {
    struct transfer transfer = {.call = call};
    const char *problem = start_transfer(&transfer, group, true);
    if (problem)
        return problem;
    wait_until(group->comm, has_call_ended, transfer.handle);
    return finish_transfer(&transfer);
}

/* The vote travels as one more value, and so costs no round trip. If any rank has GPU memory, the
 * result is of no use, which is why the call works on a copy. */
static const char *allreduce_with_vote(struct group *group, struct call call, bool is_on_gpu) {
    static const char zero[8];
    size_t bytes = bytes_of(call.reduction), vote_size = call.reduction.value_size;
    char *copy = malloc(bytes + vote_size), *output = call.output.base;
    if (!copy) {
        swml_cancel(group->worker);
        return "there is no memory for a copy of the buffer";
    }
    if (is_on_gpu) {
        /* These bytes make -1 or NaN, and for a max a large number. No zero can hide them. */
        memset(copy, call.reduction.op == SWML_MAX ? 0x7f : 0xff, bytes + vote_size);
    } else {
        memcpy(copy, call.input.base, bytes);
        memset(copy + bytes, 0, vote_size);
    }
    call.reduction.count++;
    call.input = call.output = (struct buffer){.base = copy,
                                               .datatype = MPI_BYTE,
                                               .segments = 1,
                                               .count = (MPI_Count)(bytes + vote_size),
                                               .segment_bytes = bytes + vote_size};
    const char *problem = run(group, call);
    if (!problem) {
        group->had_gpu_memory = memcmp(copy + bytes, zero, vote_size) != 0;
        if (!is_on_gpu && !group->had_gpu_memory)
            memcpy(output, copy, bytes);
    }
    free(copy);
    return problem;
}

/* Makes the call through swml, unless the ranks find a buffer in GPU memory or get no job. The way
 * then changes on all ranks, and the buffers are untouched. */
static const char *attempt_call(struct route *route) {
    struct group *group = route->group;
    const struct call *call = &route->call;
    /* Only afterwards do all ranks know the outcome of a join that a nonblocking call began. */
    if (group->stage != UNASKED)
        await_job(group);
    int64_t is_on_gpu = has_gpu_memory(call);

    /* A call on a GPU is mostly followed by another, whose values should not travel in vain. */
    if (call->pattern == ALLREDUCE && group->worker && !group->had_gpu_memory &&
        bytes_of(call->reduction) <= MAX_BYTES_WITH_VOTE) {
        const char *problem = allreduce_with_vote(group, *call, is_on_gpu);
        route->way = group->had_gpu_memory ? ON_GPU : BY_SWML;
        return problem;
    }

    if (group->stage == UNASKED || group->stage == JOINED) {
        if (!find_greatest(group->comm, &is_on_gpu, 1))
            return "the MPI library could not ask the other ranks";
        group->had_gpu_memory = is_on_gpu;
        if (is_on_gpu) {
            route->way = ON_GPU;
            return NULL;
        }
    }
    if (group->stage == UNASKED) {
        begin_joining(group, false);
        await_job(group);
    }
    if (group->stage != JOINED) {
        route->way = NO_JOB;
        return group->stage == FAILED ? group->problem : NULL;
    }
    return run(group, *call);
}

int offer_blocking(struct route *route) {
    const char *problem = find_route(route, true);
    if (route->way == BY_SWML)
        problem = attempt_call(route);
    if (problem)
        return raise_failure(route, problem);
    /* This may be the program's only blocking call, and its nonblocking ones need verdicts. */
    if (route->way == BY_SWML) {
        ask_for_verdict(route->group, REDUCE_SCATTER, false);
        ask_for_verdict(route->group, ALL_GATHER, false);
        reach_verdicts(route->group);
    }
    return MPI_SUCCESS;
}
