/* MPI_Iallreduce, as a generalized request that a task completes.
 *
 * A rank must choose a call's way at once, and may not have heard from any other. So there is no
 * vote. A fixed number of calls stay with the MPI library, and the later ones wait for the job. */
#include <limits.h>
#include <stdlib.h>

#include "join.h"
#include "progress.h"
#include "replacements.h"
#include "route.h"

/* The first call gives the ranks time to compare their settings, and the next two to vote on
 * joining. A call that is made after those cannot go back to the MPI library. */
enum { CALL_THAT_JOINS = 2, EARLY_CALLS = 3 };

static const char FUNCTION[] = "MPI_Iallreduce";

struct pending {
    struct task task;
    struct group *group;
    uint64_t number;
    struct reduction reduction;
    const void *input;
    void *output;
    /* It stands in for buffers that are unaligned or in GPU memory. */
    char *copy;
    swml_call *call;
    MPI_Request request;
    int error;
};

/* A program passes GPU memory only to an MPI library that can reach it, so that one copies. */
static bool copy_by_mpi(const struct pending *pending, bool is_result) {
    size_t bytes = bytes_of(pending->reduction);
    int status = MPI_SUCCESS;
    for (size_t at = 0; at < bytes && status == MPI_SUCCESS; at += INT_MAX) {
        int piece = bytes - at < INT_MAX ? (int)(bytes - at) : INT_MAX, position = 0;
        if (is_result)
            status = PMPI(Unpack)(pending->copy + at, piece, &position,
                                  (char *)pending->output + at, piece, MPI_BYTE, MPI_COMM_SELF);
        else
            status = PMPI(Pack)((const char *)pending->input + at, piece, MPI_BYTE,
                                pending->copy + at, piece, &position, MPI_COMM_SELF);
    }
    return status == MPI_SUCCESS;
}

static const char *start(struct pending *pending) {
    const struct group *group = pending->group;
    struct reduction reduction = pending->reduction;
    if (group->stage != JOINED)
        return group->problem;
    const void *input = pending->input;
    void *output = pending->output;
    if (!is_aligned(input, output, reduction) || !is_on_host(input, output, reduction)) {
        input = output = pending->copy = malloc(bytes_of(reduction));
        if (!pending->copy || !copy_by_mpi(pending, false)) {
            swml_cancel(group->worker);
            return "the buffer could not be copied";
        }
    }
    swml_status status = swml_allreduce_start(group->worker, input, output, reduction.count,
                                              reduction.type, reduction.op, &pending->call);
    return status == SWML_OK ? NULL : swml_last_error();
}

static const char *finish(const struct pending *pending) {
    if (swml_wait(pending->call) != SWML_OK)
        return swml_last_error();
    return pending->copy && !copy_by_mpi(pending, true) ? "the result could not be copied" : NULL;
}

static bool advance_call(struct task *task) {
    struct pending *pending = (struct pending *)task;
    struct group *group = pending->group;
    const char *problem = NULL;
    if (!pending->call) {
        if (group->stage == JOINING || group->calls_started != pending->number)
            return false;
        problem = start(pending);
        group->calls_started++;
    }
    if (!problem && !swml_test(pending->call, 0))
        return false;
    problem = problem ? problem : finish(pending);
    if (problem) {
        print_failure(FUNCTION, problem);
        pending->error = MPI_ERR_OTHER;
    }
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
    free(pending->copy);
    free(pending);
    return MPI_SUCCESS;
}

/* MPI does not let a program cancel a collective. */
static int on_cancel(void *state, int is_complete) {
    (void)state, (void)is_complete;
    return MPI_ERR_REQUEST;
}

static const char *make_call(const struct route *route, const void *input, void *output,
                             MPI_Request *request) {
    struct group *group = route->group;
    if (group->stage == FAILED)
        return group->problem;
    struct pending *pending = malloc(sizeof *pending);
    if (!pending ||
        PMPI(Grequest_start)(on_query, on_free, on_cancel, pending, request) != MPI_SUCCESS) {
        free(pending);
        return "there is no memory for a request";
    }
    *pending = (struct pending){.task.advance = advance_call,
                                .group = hold_group(group),
                                .number = group->calls_made++,
                                .reduction = route->reduction,
                                .input = input,
                                .output = output,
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

static int pass_on(const void *sendbuf, void *recvbuf, MPI_Count count, MPI_Datatype datatype,
                   MPI_Op op, MPI_Comm comm, MPI_Request *request) {
    return PMPI(Iallreduce)(sendbuf, recvbuf, (int)count, datatype, op, comm, request);
}

static int iallreduce(__typeof__(pass_on) *by_mpi, const void *sendbuf, void *recvbuf,
                      MPI_Count count, MPI_Datatype datatype, MPI_Op op, MPI_Comm comm,
                      MPI_Request *request) {
    struct route route = {.way = UNSUPPORTED};
    const char *problem =
        request ? find_route(recvbuf, count, datatype, op, comm, false, &route) : NULL;
    if (route.way == BY_SWML)
        route.way = choose_way(route.group);
    if (route.way == BY_SWML)
        problem = make_call(&route, sendbuf == MPI_IN_PLACE ? recvbuf : sendbuf, recvbuf, request);
    if (problem) {
        *request = MPI_REQUEST_NULL;
        return raise_failure(comm, FUNCTION, problem);
    }
    int status = route.way == BY_SWML
                     ? MPI_SUCCESS
                     : by_mpi(sendbuf, recvbuf, count, datatype, op, comm, request);
    if (status == MPI_SUCCESS)
        tally(route.way, count, datatype);
    return status;
}

int replace_iallreduce(const void *sendbuf, void *recvbuf, int count, MPI_Datatype datatype,
                       MPI_Op op, MPI_Comm comm, MPI_Request *request) {
    return iallreduce(pass_on, sendbuf, recvbuf, count, datatype, op, comm, request);
}

#if MPI_VERSION >= 4
int replace_iallreduce_c(const void *sendbuf, void *recvbuf, MPI_Count count, MPI_Datatype datatype,
                         MPI_Op op, MPI_Comm comm, MPI_Request *request) {
    return iallreduce(PMPI(Iallreduce_c), sendbuf, recvbuf, count, datatype, op, comm, request);
}
#endif
