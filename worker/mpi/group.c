#include "group.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/random.h>
#include <unistd.h>

#include "settings.h"

/* The most ranks in a job. */
enum { MAX_RANKS = 128, MAX_RANKS_WITH_EMBEDDED_SHARES = 1024 };

/* A probe that finds a message makes no progress, so it asks for one that nobody sends. */
enum { UNLIKELY_TAG = 32749 };

static pthread_once_t keyval_once = PTHREAD_ONCE_INIT;
static int keyval = MPI_KEYVAL_INVALID;
static pthread_mutex_t groups_lock = PTHREAD_MUTEX_INITIALIZER;
static struct group *groups;

static void delete_group(struct group *group) {
    pthread_mutex_lock(&groups_lock);
    struct group **link = &groups;
    while (*link != group)
        link = &(*link)->next;
    *link = group->next;
    pthread_mutex_unlock(&groups_lock);
    swml_leave(group->worker);
    free(group);
}

static int on_comm_free(MPI_Comm comm, int key, void *group, void *state) {
    (void)comm, (void)key, (void)state;
    delete_group(group);
    return MPI_SUCCESS;
}

/* A duplicate does not inherit the attribute, as its calls are not ordered with the original's. */
static void create_keyval(void) {
    PMPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, on_comm_free, &keyval, NULL);
}

/* Says why a communicator's calls stay with the MPI library, once in a process. */
static void explain(const struct group *group, const char *reason) {
    static atomic_flag has_explained = ATOMIC_FLAG_INIT;
    if (group->rank == 0 && !atomic_flag_test_and_set(&has_explained))
        fprintf(stderr, "swml: MPI_Allreduce stays with the MPI library, as %s\n", reason);
}

/* Settles the group's `min_bytes`, `embeds` and `id` with the other ranks. */
static const char *agree(struct group *group) {
    struct settings own = {0};
    const char *problem = read_settings(&own);
    if (problem)
        own = (struct settings){.min_bytes = -1};
    int64_t id = INT64_MIN;
    if (group->rank == 0 && getrandom(&id, sizeof id, 0) != sizeof id)
        return "cannot draw a random name for the job";

    /* The greatest of a number and of its negation tell whether all ranks have the same. */
    int64_t most[] = {own.has_controller, -own.has_controller, own.embeds, -own.embeds,
                      own.min_bytes,      -own.min_bytes,      id};
    /* A nonblocking call cannot match the MPI_Allreduce of a rank that lacks this library. */
    MPI_Request request;
    if (PMPI_Iallreduce(MPI_IN_PLACE, most, sizeof most / sizeof *most, MPI_INT64_T, MPI_MAX,
                        group->comm, &request) != MPI_SUCCESS ||
        PMPI_Wait(&request, MPI_STATUS_IGNORE) != MPI_SUCCESS)
        return "the MPI library could not compare the ranks' settings";
    if (problem)
        return problem;
    if (most[0] != -most[1] || most[2] != -most[3] || most[4] != -most[5])
        return "the ranks differ in SWML_CONTROLLER, SWML_EMBED or SWML_MPI_MIN_BYTES: give all "
               "the same, as with mpirun -x";

    group->id = most[6];
    group->embeds = own.embeds;
    if (!own.has_controller)
        explain(group, "SWML_CONTROLLER is not set");
    else if (group->size > (own.embeds ? MAX_RANKS_WITH_EMBEDDED_SHARES : MAX_RANKS))
        explain(group, "a job has at most 128 ranks, or 1024 with SWML_EMBED=1");
    else
        group->min_bytes = (uint64_t)own.min_bytes;
    return NULL;
}

const char *find_group(MPI_Comm comm, struct group **group) {
    int is_known, is_inter;
    pthread_once(&keyval_once, create_keyval);
    if (PMPI_Comm_get_attr(comm, keyval, group, &is_known) != MPI_SUCCESS)
        return "the communicator is not valid";
    if (is_known)
        return NULL;

    struct group new = {.comm = comm, .min_bytes = UINT64_MAX};
    PMPI_Comm_test_inter(comm, &is_inter);
    PMPI_Comm_rank(comm, &new.rank);
    PMPI_Comm_size(comm, &new.size);
    const char *problem = is_inter || new.size == 1 ? NULL : agree(&new);
    if (problem)
        return problem;
    if (!(*group = malloc(sizeof new)))
        return "there is no memory left";
    pthread_mutex_lock(&groups_lock);
    new.next = groups;
    **group = new;
    groups = *group;
    pthread_mutex_unlock(&groups_lock);
    if (PMPI_Comm_set_attr(comm, keyval, *group) != MPI_SUCCESS)
        return "the MPI library could not keep an attribute";
    return NULL;
}

struct attempt {
    struct group *group;
    char problem[1024];
    atomic_bool has_ended;
};

static void *join(void *argument) {
    struct attempt *attempt = argument;
    struct group *group = attempt->group;
    char job[256];
    snprintf(job, sizeof job, "%.200s-%016" PRIx64, job_prefix(), (uint64_t)group->id);

    swml_options options = swml_default_options();
    options.job = job;
    options.rank = group->rank;
    options.workers = (uint32_t)group->size;
    options.flags = group->embeds ? SWML_EMBED : 0;
    /* MPI lets a rank be as late as it likes. One that dies is reported at once. */
    options.call_timeout_ms = SWML_MAX_TIMEOUT_MS;
    if (swml_join(&options, &group->worker) != SWML_OK)
        snprintf(attempt->problem, sizeof attempt->problem, "%s", swml_last_error());
    attempt->has_ended = true;
    return NULL;
}

const char *join_group(struct group *group) {
    if (group->has_tried_to_join)
        return group->worker ? NULL : "this communicator could not join its job earlier";
    group->has_tried_to_join = true;

    /* Joining has a timeout, so it begins only when every rank is here. */
    if (PMPI_Barrier(group->comm) != MPI_SUCCESS)
        return "the MPI library could not wait for the other ranks";
    /* It runs on another thread, since a peer may need this one's progress to leave the barrier. */
    static _Thread_local struct attempt attempt;
    attempt.group = group;
    attempt.has_ended = false;
    pthread_t thread;
    if (pthread_create(&thread, NULL, join, &attempt))
        return "cannot start a thread";
    while (!attempt.has_ended) {
        make_progress(group);
        usleep(PROGRESS_INTERVAL_US);
    }
    pthread_join(thread, NULL);
    return group->worker ? NULL : attempt.problem;
}

void make_progress(const struct group *group) {
    int is_there;
    PMPI_Iprobe(group->rank, UNLIKELY_TAG, group->comm, &is_there, MPI_STATUS_IGNORE);
}

void leave_all_groups(void) {
    while (groups)
        delete_group(groups);
}
