/* Nonblocking calls, as generalized requests that a task completes.
 *
 * A rank must choose a call's way at once, and may not have heard from any other. So there is no
 * vote. A fixed number of calls stay with the MPI library, and the later ones wait for the job. */
#include <stdlib.h>

#include "join.h"
#include "progress.h"
#include "route.h"
#include "transfer.h"

/* The first call gives the ranks time to compare their settings, and the next two to vote on
 * joining. A call that is made after those cannot go back to the MPI library. */
enum { CALL_THAT_JOINS = 2, EARLY_CALLS = 3 };

struct pending {
    struct task task;
    const char *function;
    struct group *group;
    uint64_t number;
    struct transfer transfer;
    MPI_Request request;
    int error;
};

static void free_layouts(struct call *call) {
    free_layout(&call->input);
    free_layout(&call->output);
}

static bool advance_call(struct task *task) {
    struct pending *pending = (struct pending *)task;
    struct group *group = pending->group;
    struct transfer *transfer = &pending->transfer;
    const char *problem = NULL;
    if (!transfer->handle) {
        if (group->stage == JOINING || group->calls_started != pending->number)
            return false;
        problem = group->stage == JOINED ? start_transfer(transfer, group, false) : group->problem;
        group->calls_started++;
    }
    if (!problem && !swml_test(transfer->handle, 0))
        return false;
    problem = problem ? problem : finish_transfer(transfer);
    if (problem) {
        print_failure(pending->function, problem);
        pending->error = MPI_ERR_OTHER;
    }
    free_layouts(&transfer->call);
    /* Another thread's wait may free `pending` from here on. */
    PMPI(Grequest_complete)(pending->request);
    return true;
}

static int on_query(void *state, MPI_Status *status) {
    const struct pending *pending = state;
    status->MPI_SOURCE = MPI_ANY_SOURCE;
    status->MPI_TAG = MPI_ANY_TAG;
    status->MPI_ERROR = pending->error;
    PMPI(Status_set_elements)(status, MPI_BYTE, 0);
    PMPI(Status_set_cancelled)(status, false);
    return pending->error;
}

static int on_free(void *state) {
    struct pending *pending = state;
    release_group(pending->group);
    free(pending);
    return MPI_SUCCESS;
}

/* MPI does not let a program cancel a collective. */
static int on_cancel(void *state, int is_complete) {
    (void)state, (void)is_complete;
    return MPI_ERR_REQUEST;
}

static const char *make_call(const struct route *route, MPI_Request *request) {
    struct group *group = route->group;
    if (group->stage == FAILED)
        return group->problem;
    struct pending *pending = malloc(sizeof *pending);
    struct call call = route->call;
    if (!pending || !keep_layout(&call.input) || !keep_layout(&call.output) ||
        PMPI(Grequest_start)(on_query, on_free, on_cancel, pending, request) != MPI_SUCCESS) {
        free_layouts(&call);
        free(pending);
        return "there is no memory for a request";
    }
    *pending = (struct pending){.task.advance = advance_call,
                                .group = hold_group(group),
                                .number = group->calls_made++,
                                .function = route->function,
                                .transfer.call = call,
                                .request = *request};
    /* The values travel while the program computes, if the call can start now. */
    if (!advance_call(&pending->task))
        add_task(&pending->task, true);
    return NULL;
}

/* Chooses the way of a call that is large enough for swml. */
static enum way choose_way(struct group *group) {
    if (group->had_gpu_memory)
        return ON_GPU;
    if (group->has_awaited_job)
        return BY_SWML;
    /* More ranks may be on too many hosts, which they would learn too late. */
    if (group->size > MAX_PLAIN_RANKS)
        return EARLY;
    if (group->early_calls < EARLY_CALLS) {
        if (++group->early_calls == CALL_THAT_JOINS)
            begin_joining(group, true);
        return EARLY;
    }
    if (group->stage == JOINING)
        make_progress(group->comm);
    return group->stage == DECLINED ? NO_JOB : BY_SWML;
}

int offer_nonblocking(struct route *route, MPI_Request *request) {
    route->way = UNSUPPORTED;
    const char *problem = request ? find_route(route, false) : NULL;
    if (route->way == BY_SWML)
        route->way = choose_way(route->group);
    if (route->way == BY_SWML)
        problem = make_call(route, request);
    if (!problem)
        return MPI_SUCCESS;
    *request = MPI_REQUEST_NULL;
    return raise_failure(route, problem);
}
