#define _GNU_SOURCE /* NOLINT(bugprone-reserved-identifier,cert-dcl*): glibc asks for it. */
#include "join.h"

#include <dirent.h>
#include <errno.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "exchange.h"
#include "progress.h"

/* Joining blocks, so it runs on another thread. That hands the all-gather to the program's threads,
 * as only they may call MPI. */
struct joining {
    struct task task;
    struct group *group;
    pthread_t thread;
    bool is_first_of_world, outlasts_call;

    struct exchange vote, gathering;
    int64_t lacks_descriptors;
    sem_t has_asked, has_answered;
    bool is_answered;
    const void *own;
    void *all;
    int bytes_each;

    swml_status status;
    swml_worker *worker;
    char problem[MAX_PROBLEM];
};

static int ask_for_all_gather(void *context, const void *own, void *all, size_t bytes_each) {
    struct joining *joining = context;
    joining->own = own;
    joining->all = all;
    joining->bytes_each = (int)bytes_each;
    sem_post(&joining->has_asked);
    TEMP_FAILURE_RETRY(sem_wait(&joining->has_answered));
    return joining->lacks_descriptors || joining->vote.has_failed || joining->gathering.has_failed;
}

static void *join(void *argument) {
    struct joining *joining = argument;
    swml_options options = swml_default_options();
    options.rank = joining->group->rank;
    options.workers = (uint32_t)joining->group->size;
    /* A rank goes on joining only inside MPI, and may compute for long after a nonblocking call. */
    options.flags = SWML_EMBED_IF_ABLE | (joining->outlasts_call ? SWML_PATIENT : 0);
    /* MPI lets a rank be as late as it likes. One that dies is reported at once. */
    options.call_timeout_ms = SWML_MAX_TIMEOUT_MS;
    joining->status =
        swml_join_through(&options, "mpi", ask_for_all_gather, joining, &joining->worker);
    (void)snprintf(joining->problem, sizeof joining->problem, "%s", swml_last_error());
    /* It may have failed without asking. */
    sem_post(&joining->has_asked);
    return NULL;
}

static void fail(struct group *group, const char *problem) {
    (void)snprintf(group->problem, sizeof group->problem, "%s", problem);
    group->stage = FAILED;
}

static void take_outcome(struct group *group, const struct joining *joining) {
    if (joining->status == SWML_ERROR_OVER_LIMIT) {
        stay_with_mpi(group, joining->problem);
    } else if (joining->status != SWML_OK) {
        fail(group, joining->problem);
    } else {
        if (joining->is_first_of_world)
            swml_announce(joining->worker);
        group->worker = joining->worker;
        group->stage = JOINED;
    }
}

static bool advance_joining(struct task *task) {
    struct joining *joining = (struct joining *)task;
    struct group *group = joining->group;
    if (!has_ended(&joining->vote))
        return false;
    if (joining->lacks_descriptors && group->stage == JOINING)
        stay_with_mpi(group, "a rank has used half of its file descriptors: raise `ulimit -n` to "
                             "give more communicators a job");
    if (!has_ended(&joining->gathering))
        return false;
    if (!joining->is_answered)
        sem_post(&joining->has_answered);
    joining->is_answered = true;
    if (pthread_tryjoin_np(joining->thread, NULL))
        return false;

    if (group->stage == JOINING)
        take_outcome(group, joining);
    release_group(group);
    free(joining);
    return true;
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

void begin_joining(struct group *group, bool outlasts_call) {
    const char *wire = getenv("SWML_RUN_WIRE");
    if (wire && *wire) {
        fail(group, "`swml run --wire` cannot work here, as MPI does not say which of its sums are "
                    "gradients: leave --wire out, or give a PyTorch program --no-mpi");
        return;
    }
    struct joining *joining = malloc(sizeof *joining);
    if (!joining) {
        fail(group, "there is no memory left");
        return;
    }
    int world_rank;
    PMPI(Comm_rank)(MPI_COMM_WORLD, &world_rank);
    *joining = (struct joining){.task.advance = advance_joining,
                                .group = group,
                                .is_first_of_world = world_rank == 0,
                                .outlasts_call = outlasts_call,
                                .lacks_descriptors = !has_spare_descriptors()};
    sem_init(&joining->has_asked, 0, 0);
    sem_init(&joining->has_answered, 0, 0);
    if (pthread_create(&joining->thread, NULL, join, joining)) {
        free(joining);
        fail(group, "cannot start a thread");
        return;
    }
    hold_group(group);
    group->stage = JOINING;
    begin_finding_greatest(&joining->vote, group->comm, &joining->lacks_descriptors, 1);
    /* The thread needs no other rank to get this far. */
    TEMP_FAILURE_RETRY(sem_wait(&joining->has_asked));
    if (joining->own)
        begin_gathering(&joining->gathering, group->comm, joining->own, joining->all,
                        joining->bytes_each);
    add_task(&joining->task, outlasts_call);
}

static bool is_settled(void *subject, uint64_t timeout_us) {
    (void)timeout_us;
    const struct group *group = subject;
    return group->stage != JOINING && group->calls_started == group->calls_made;
}

void await_job(struct group *group) {
    wait_until(group->comm, is_settled, group);
    group->has_awaited_job = true;
}
