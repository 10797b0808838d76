#include "group.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "settings.h"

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

struct group *hold_group(struct group *group) {
    group->holders++;
    return group;
}

void release_group(struct group *group) {
    if (--group->holders == 0)
        delete_group(group);
}

/* A duplicate does not inherit the attribute, as its calls are not ordered with the original's. */
static int on_comm_dup(MPI_Comm comm, int key, void *state, void *group, void *copy, int *keeps) {
    (void)comm, (void)key, (void)state, (void)group, (void)copy;
    *keeps = false;
    return MPI_SUCCESS;
}

static int on_comm_free(MPI_Comm comm, int key, void *group, void *state) {
    (void)comm, (void)key, (void)state;
    release_group(group);
    return MPI_SUCCESS;
}

static void create_keyval(void) {
    PMPI(Comm_create_keyval)(on_comm_dup, on_comm_free, &keyval, NULL);
}

void stay_with_mpi(struct group *group, const char *reason) {
    static atomic_flag has_explained = ATOMIC_FLAG_INIT;
    (void)snprintf(group->problem, sizeof group->problem, "%s", reason);
    group->stage = DECLINED;
    if (group->rank == 0 && !atomic_flag_test_and_set(&has_explained))
        (void)fprintf(stderr, "swml: calls stay with the MPI library, as %s\n", reason);
}

const char *find_group(MPI_Comm comm, bool may_block, struct group **group) {
    int is_known, is_inter, rank, size;
    pthread_once(&keyval_once, create_keyval);
    if (PMPI(Comm_get_attr)(comm, keyval, group, &is_known) != MPI_SUCCESS)
        return "the communicator is not valid";
    if (is_known)
        return NULL;

    PMPI(Comm_test_inter)(comm, &is_inter);
    PMPI(Comm_rank)(comm, &rank);
    PMPI(Comm_size)(comm, &size);
    struct settings settings = {0};
    bool has_peers = !is_inter && size > 1;
    const char *problem = has_peers ? agree_on_settings(comm, size, may_block, &settings) : NULL;
    if (problem)
        return problem;
    struct group *new = *group = malloc(sizeof *new);
    if (!new)
        return "there is no memory left";
    *new = (struct group){.comm = comm,
                          .rank = rank,
                          .size = size,
                          .min_bytes = settings.min_bytes,
                          .can_have_job = has_peers && !settings.obstacle,
                          .stage = has_peers ? UNASKED : DECLINED,
                          .holders = 1};
    if (settings.obstacle)
        stay_with_mpi(new, settings.obstacle);
    pthread_mutex_lock(&groups_lock);
    new->next = groups;
    groups = new;
    pthread_mutex_unlock(&groups_lock);
    if (PMPI(Comm_set_attr)(comm, keyval, new) != MPI_SUCCESS)
        return "the MPI library could not keep an attribute";
    return NULL;
}

void leave_all_groups(void) {
    while (groups)
        delete_group(groups);
}
