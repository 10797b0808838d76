#define _GNU_SOURCE
#include "group.h"

#include <dirent.h>
#include <errno.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

/* The most ranks of a job, with embedded shares and without. */
enum { MAX_RANKS = 1024, MAX_PLAIN_RANKS = 128 };
enum { DEFAULT_MIN_BYTES = 16384, UNSET = 2 };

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

/* Leaves all of a communicator's calls to the MPI library. It says why once in a process. */
static void stay_with_mpi(struct group *group, const char *reason) {
    static atomic_flag has_explained = ATOMIC_FLAG_INIT;
    group->min_bytes = UINT64_MAX;
    if (group->rank == 0 && !atomic_flag_test_and_set(&has_explained))
        fprintf(stderr, "swml: MPI_Allreduce stays with the MPI library, as %s\n", reason);
}

/* Replaces each number with the greatest of all ranks. A nonblocking call cannot match the
 * MPI_Allreduce of a rank that lacks this library. */
static bool find_greatest(const struct group *group, int64_t *numbers, int count) {
    MPI_Request request;
    return PMPI_Iallreduce(MPI_IN_PLACE, numbers, count, MPI_INT64_T, MPI_MAX, group->comm,
                           &request) == MPI_SUCCESS &&
           PMPI_Wait(&request, MPI_STATUS_IGNORE) == MPI_SUCCESS;
}

const char *is_so_on_any_rank(const struct group *group, bool is_so_here, bool *is_so) {
    int64_t most = is_so_here;
    if (!find_greatest(group, &most, 1))
        return "the MPI library could not ask the other ranks";
    *is_so = most;
    return NULL;
}

/* Settles the group's `min_bytes` with the other ranks. Joining compares their other variables. */
static const char *agree(struct group *group) {
    uint64_t has_controller = 0, embed = UNSET, min_bytes = DEFAULT_MIN_BYTES;
    bool is_malformed = swml_read_variable(SWML_VARIABLE_CONTROLLER, &has_controller) ||
                        swml_read_variable(SWML_VARIABLE_EMBED, &embed) ||
                        swml_read_variable(SWML_VARIABLE_MPI_MIN_BYTES, &min_bytes);
    const char *obstacle = NULL;
    if (!has_controller && embed != 1)
        obstacle = "SWML_CONTROLLER is not set, and SWML_EMBED is not 1";
    else if (group->size > (embed ? MAX_RANKS : MAX_PLAIN_RANKS))
        obstacle = "a job has at most 1024 ranks, or 128 with SWML_EMBED=0";

    /* The greatest of a number and of its negation tell whether all ranks have the same. */
    int64_t own = obstacle || min_bytes > INT64_MAX ? INT64_MAX : (int64_t)min_bytes;
    int64_t most[] = {own, -own, is_malformed};
    if (!find_greatest(group, most, sizeof most / sizeof *most))
        return "the MPI library could not compare the ranks' settings";
    if (is_malformed)
        return swml_last_error();
    if (most[0] != -most[1] || most[2])
        return "the ranks differ in SWML_CONTROLLER, SWML_EMBED or SWML_MPI_MIN_BYTES: give all "
               "the same, as with mpirun -x";
    group->min_bytes = min_bytes;
    if (obstacle)
        stay_with_mpi(group, obstacle);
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

/* Joining blocks, while a peer may need this rank's progress to end the all-gather. So it runs on
 * another thread, which hands the all-gather to the program's, as only that may call MPI. */
struct joining {
    struct group *group;
    sem_t has_asked, has_answered;
    const void *own;
    void *all;
    int bytes_each, gather_status;
    swml_status status;
    char problem[1024];
};

static int ask_for_all_gather(void *context, const void *own, void *all, size_t bytes_each) {
    struct joining *joining = context;
    joining->own = own;
    joining->all = all;
    joining->bytes_each = (int)bytes_each;
    sem_post(&joining->has_asked);
    TEMP_FAILURE_RETRY(sem_wait(&joining->has_answered));
    return joining->gather_status;
}

static void answer_all_gather(struct joining *joining) {
    TEMP_FAILURE_RETRY(sem_wait(&joining->has_asked));
    if (joining->own)
        joining->gather_status =
            PMPI_Allgather(joining->own, joining->bytes_each, MPI_BYTE, joining->all,
                           joining->bytes_each, MPI_BYTE, joining->group->comm);
    sem_post(&joining->has_answered);
}

static void *join(void *argument) {
    struct joining *joining = argument;
    struct group *group = joining->group;
    swml_options options = swml_default_options();
    options.rank = group->rank;
    options.workers = (uint32_t)group->size;
    options.flags = SWML_EMBED_IF_ABLE;
    /* MPI lets a rank be as late as it likes. One that dies is reported at once. */
    options.call_timeout_ms = SWML_MAX_TIMEOUT_MS;
    joining->status =
        swml_join_through(&options, "mpi", ask_for_all_gather, joining, &group->worker);
    snprintf(joining->problem, sizeof joining->problem, "%s", swml_last_error());
    /* It may have failed without asking. */
    sem_post(&joining->has_asked);
    return NULL;
}

static bool ends_soon(pthread_t thread) {
    struct timespec soon;
    clock_gettime(CLOCK_REALTIME, &soon);
    long nanoseconds = soon.tv_nsec + PROGRESS_INTERVAL_US * 1000L;
    soon = (struct timespec){soon.tv_sec + nanoseconds / 1000000000, nanoseconds % 1000000000};
    return pthread_timedjoin_np(thread, NULL, &soon) != ETIMEDOUT;
}

/* A job takes descriptors for each host, and the program needs half of them for itself. */
static bool has_spare_descriptors(void) {
    struct rlimit limit;
    DIR *descriptors = getrlimit(RLIMIT_NOFILE, &limit) ? NULL : opendir("/proc/self/fd");
    if (!descriptors)
        return false;
    rlim_t used = 0;
    while (readdir(descriptors))
        used++;
    closedir(descriptors);
    return used < limit.rlim_cur / 2;
}

const char *join_group(struct group *group) {
    if (group->has_tried_to_join)
        return NULL;
    group->has_tried_to_join = true;

    bool lacks_descriptors = false;
    const char *problem = is_so_on_any_rank(group, !has_spare_descriptors(), &lacks_descriptors);
    if (lacks_descriptors)
        stay_with_mpi(group, "a rank has used half of its file descriptors: raise `ulimit -n` to "
                             "give more communicators a job");
    if (problem || lacks_descriptors)
        return problem;

    static _Thread_local struct joining joining;
    joining = (struct joining){.group = group};
    sem_init(&joining.has_asked, 0, 0);
    sem_init(&joining.has_answered, 0, 0);
    pthread_t thread;
    if (pthread_create(&thread, NULL, join, &joining))
        return "cannot start a thread";
    answer_all_gather(&joining);
    while (!ends_soon(thread))
        make_progress(group);
    if (joining.status != SWML_ERROR_OVER_LIMIT)
        return group->worker ? NULL : joining.problem;
    stay_with_mpi(group, joining.problem);
    return NULL;
}

void make_progress(const struct group *group) {
    int is_there;
    PMPI_Iprobe(group->rank, UNLIKELY_TAG, group->comm, &is_there, MPI_STATUS_IGNORE);
}

void leave_all_groups(void) {
    while (groups)
        delete_group(groups);
}
