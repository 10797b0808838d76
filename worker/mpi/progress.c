#include "progress.h"

#include <pthread.h>
#include <sched.h>
#include <stddef.h>

/* A probe that finds a message makes no progress, so it asks for one that nobody sends. */
enum { UNLIKELY_TAG = 32749 };
enum { FIRST_SLEEP_US = 250 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct task *tasks, **end_of_tasks = &tasks;
static atomic_int task_count;
static atomic_bool is_hooked;

/* A task's own MPI calls may lead here again, and then find the lock taken. */
static void advance_tasks(void) {
    if (!task_count || pthread_mutex_trylock(&lock))
        return;
    struct task **link = &tasks;
    while (*link) {
        struct task *task = *link, *next = task->next;
        if (task->advance(task)) {
            *link = next;
            task_count--;
        } else {
            link = &task->next;
        }
    }
    end_of_tasks = link;
    pthread_mutex_unlock(&lock);
}

/* The MPI library spins while it waits, perhaps on the CPU that the worker's thread needs. */
static int advance_in_hook(void) {
    advance_tasks();
    if (task_count)
        sched_yield();
    return 0;
}

#if defined(OPEN_MPI)

/* Open MPI's own components register in this way, though no header of mpi.h declares it. */
typedef int register_function(int (*callback)(void));

static register_function *find_hook(void) {
    return ADDRESS_OF(opal_progress_register);
}

static void set_hook(void) {
    find_hook()(advance_in_hook);
}

#elif MPICH_NUMVERSION >= 40300000

static __typeof__(&PMPIX_Async_start) find_hook(void) {
    return ADDRESS_OF(PMPIX_Async_start);
}

/* MPICH's MPI_Finalize waits for every hook to end, so ours ends with the last task. */
static int poll_for_mpich(MPIX_Async_thing thing) {
    (void)thing;
    advance_in_hook();
    if (task_count)
        return MPIX_ASYNC_NOPROGRESS;
    is_hooked = false;
    /* Another thread may have added a task just now, and taken the hook for set. */
    return task_count && !atomic_exchange(&is_hooked, true) ? MPIX_ASYNC_NOPROGRESS
                                                            : MPIX_ASYNC_DONE;
}

static void set_hook(void) {
    find_hook()(poll_for_mpich, NULL, MPIX_STREAM_NULL);
}

#else

static void *find_hook(void) {
    return NULL;
}

static void set_hook(void) {
    (void)advance_in_hook;
}

#endif

bool has_progress_hook(void) {
    return find_hook() != NULL;
}

void add_task(struct task *task, bool outlasts_call) {
    pthread_mutex_lock(&lock);
    task->next = NULL;
    *end_of_tasks = task;
    end_of_tasks = &task->next;
    task_count++;
    pthread_mutex_unlock(&lock);
    if (outlasts_call && !atomic_exchange(&is_hooked, true))
        set_hook();
}

void make_progress(MPI_Comm comm) {
    int rank, is_there;
    PMPI(Comm_rank)(comm, &rank);
    PMPI(Iprobe)(rank, UNLIKELY_TAG, comm, &is_there, MPI_STATUS_IGNORE);
    advance_tasks();
}

/* A short call is best slept through, as a thread that yields loses its turn to any busy process.
 * After that, each sleep would delay a peer's one-sided call, so the rank polls as MPI does. */
void wait_until(MPI_Comm comm, bool (*is_over)(void *subject, uint64_t timeout_us), void *subject) {
    for (uint64_t timeout_us = FIRST_SLEEP_US; !is_over(subject, timeout_us); timeout_us = 0) {
        make_progress(comm);
        sched_yield();
    }
}

static bool has_no_tasks(void *subject, uint64_t timeout_us) {
    (void)subject, (void)timeout_us;
    return !task_count;
}

void finish_tasks(void) {
    wait_until(MPI_COMM_WORLD, has_no_tasks, NULL);
}
