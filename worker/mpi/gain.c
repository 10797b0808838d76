#include "gain.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "exchange.h"
#include "join.h"

/* The ranks that can reach each other's shared memory have the same. */
struct host {
    char boot_id[40];
    uint64_t network_namespace;
};

struct placement {
    int hosts, fewest_on_a_host;
};

static bool identify(struct host *host) {
    struct stat namespace;
    FILE *file = fopen("/proc/sys/kernel/random/boot_id", "re");
    bool has_read = file && fgets(host->boot_id, sizeof host->boot_id, file);
    if (file)
        (void)fclose(file);
    if (!has_read || stat("/proc/thread-self/ns/net", &namespace))
        return false;
    host->network_namespace = namespace.st_ino;
    return true;
}

static int compare_hosts(const void *one, const void *other) {
    return memcmp(one, other, sizeof(struct host));
}

/* It finds no hosts if any rank objects, or has no embedded share to offer. */
static struct placement survey(const struct group *group) {
    struct placement placement = {.fewest_on_a_host = group->size};
    struct host own = {0}, *all = calloc(group->size, sizeof *all);
    uint64_t embed = 1;
    swml_read_variable(SWML_VARIABLE_EMBED, &embed);
    int64_t objects = !all || !embed || group->asked_with_gpu_memory || !identify(&own);
    if (find_greatest(group->comm, &objects, 1) && !objects && all &&
        gather(group->comm, &own, all, sizeof own)) {
        qsort(all, group->size, sizeof *all, compare_hosts);
        for (int first = 0, end = 0; first < group->size; first = end, placement.hosts++) {
            while (end < group->size && !compare_hosts(&all[first], &all[end]))
                end++;
            if (end - first < placement.fewest_on_a_host)
                placement.fewest_on_a_host = end - first;
        }
    }
    free(all);
    return placement;
}

/* A host with one rank moves as many bytes as in a ring. docs/guides/mpi.md has measurements. */
static bool would_gain(enum pattern pattern, struct placement placement) {
    return placement.hosts > 1 && (pattern == REDUCE_SCATTER || placement.fewest_on_a_host > 1);
}

static int count_embedded_shares(swml_worker *worker) {
    size_t room = swml_read_shares(worker, NULL, 0);
    swml_share *shares = calloc(room + 1, sizeof *shares);
    int count = 0;
    if (shares) {
        swml_read_shares(worker, shares, room);
        for (size_t at = 0; at < room; at++)
            count += shares[at].is_embedded;
    }
    free(shares);
    return count;
}

/* The MPI library can still take these calls, so a job that fails to form ends no program here.
 * Without the hosts' shares, all bytes would have to cross a daemon's link. */
static bool get_fit_job(struct group *group) {
    static atomic_flag has_explained = ATOMIC_FLAG_INIT;
    if (group->stage == UNASKED)
        begin_joining(group, false);
    await_job(group);
    if (group->stage == FAILED && group->rank == 0 && !atomic_flag_test_and_set(&has_explained))
        (void)fprintf(stderr,
                      "swml: reduce-scatters and all-gathers stay with the MPI library, as %s\n",
                      group->problem);
    int64_t is_unfit = group->stage != JOINED || count_embedded_shares(group->worker) < 2;
    return find_greatest(group->comm, &is_unfit, 1) && !is_unfit;
}

void ask_for_verdict(struct group *group, enum pattern pattern, bool has_gpu_memory) {
    if (group->verdicts[pattern] == NOT_NEEDED) {
        group->verdicts[pattern] = NEEDED;
        group->asked_with_gpu_memory |= has_gpu_memory;
    }
}

void reach_verdicts(struct group *group) {
    enum verdict *verdicts = group->verdicts;
    if (verdicts[REDUCE_SCATTER] != NEEDED && verdicts[ALL_GATHER] != NEEDED)
        return;
    struct placement placement = survey(group);
    bool gains[PATTERNS] = {false}, needs_job = false;
    for (enum pattern it = REDUCE_SCATTER; it < PATTERNS; it++) {
        gains[it] = verdicts[it] == NEEDED && would_gain(it, placement);
        needs_job |= gains[it];
    }
    bool has_job = needs_job && get_fit_job(group);
    for (enum pattern it = REDUCE_SCATTER; it < PATTERNS; it++) {
        if (verdicts[it] == NEEDED)
            verdicts[it] = gains[it] && has_job ? GAINS : GAINS_NOTHING;
    }
    group->asked_with_gpu_memory = false;
}
