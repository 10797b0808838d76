#include "route.h"

#include <stdio.h>

#include "gain.h"
#include "progress.h"

/* Reduce-scatter and all-gather save fewer bytes than an allreduce can, and need longer
 * segments to make up for a vote. */
enum { SEGMENT_FACTOR = 4 };
/* Joining takes longer than a few of them save, and a communicator may be gone after those. */
enum { CALLS_BEFORE_JOINING = 8 };

static bool is_too_soon(struct group *group) {
    if (group->comm == MPI_COMM_WORLD || group->has_awaited_job ||
        group->segment_calls == CALLS_BEFORE_JOINING)
        return false;
    group->segment_calls++;
    return true;
}

const char *find_route(struct route *route, bool may_block) {
    const struct call *call = &route->call;
    route->way = UNSUPPORTED;
    if (!call->is_supported)
        return NULL;
    route->way = NO_HOOK;
    if (!may_block && !has_progress_hook())
        return NULL;

    const char *problem = find_group(call->comm, may_block, &route->group);
    if (problem)
        return problem;
    struct group *group = route->group;
    size_t factor = call->pattern == ALLREDUCE ? 1 : SEGMENT_FACTOR;
    bool is_large = bytes_of(call->reduction) / factor >= group->min_bytes;
    bool needs_verdict = is_large && call->pattern != ALLREDUCE;
    if (needs_verdict && is_too_soon(group)) {
        route->way = NO_GAIN;
        return NULL;
    }
    /* Ranks learn at different times that a nonblocking call's joining was declined. */
    if (group->can_have_job && needs_verdict && group->verdicts[call->pattern] == NOT_NEEDED)
        ask_for_verdict(group, call->pattern, has_gpu_memory(call));
    if (may_block)
        reach_verdicts(group);

    if (group->stage == DECLINED)
        route->way = NO_JOB;
    else if (needs_verdict && group->verdicts[call->pattern] != GAINS)
        route->way = group->verdicts[call->pattern] == NEEDED ? EARLY : NO_GAIN;
    else
        route->way = is_large ? BY_SWML : SMALL;
    return NULL;
}

void print_failure(const char *function, const char *problem) {
    (void)fprintf(stderr, "swml: %s failed: %s\n", function, problem);
}

int raise_failure(const struct route *route, const char *problem) {
    print_failure(route->function, problem);
    PMPI(Comm_call_errhandler)(route->call.comm, MPI_ERR_OTHER);
    return MPI_ERR_OTHER;
}
