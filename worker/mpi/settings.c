#include "settings.h"

#include <stdio.h>
#include <stdlib.h>

#include "exchange.h"
#include "group.h"
#include "progress.h"

enum { DEFAULT_MIN_BYTES = 16384, UNSET = 2 };

/* The greatest of a number and of its negation tell whether all ranks have the same. */
enum { GREATEST, NEGATED_LEAST, IS_MALFORMED, NUMBERS };

struct comparison {
    struct task task;
    struct exchange exchange;
    int64_t numbers[NUMBERS];
    char own_problem[MAX_PROBLEM];
};

static const char *judge(const int64_t *numbers, bool has_compared, const char *own_problem) {
    if (!has_compared)
        return "the MPI library could not compare the ranks' settings";
    if (*own_problem)
        return own_problem;
    if (numbers[GREATEST] != -numbers[NEGATED_LEAST] || numbers[IS_MALFORMED])
        return "the ranks differ in SWML_CONTROLLER, SWML_EMBED or SWML_MPI_MIN_BYTES: give all "
               "the same, as with mpirun -x";
    return NULL;
}

/* Ranks that differ may have sent later calls different ways, so no error handler could go on. */
static bool advance_comparison(struct task *task) {
    struct comparison *it = (struct comparison *)task;
    if (!has_ended(&it->exchange))
        return false;
    const char *problem = judge(it->numbers, !it->exchange.has_failed, it->own_problem);
    if (problem) {
        (void)fprintf(stderr, "swml: a nonblocking call failed: %s\n", problem);
        PMPI(Abort)(MPI_COMM_WORLD, EXIT_FAILURE);
    }
    free(it);
    return true;
}

/* Joining compares the ranks' other variables. */
const char *agree_on_settings(MPI_Comm comm, int size, bool may_block, struct settings *settings) {
    uint64_t has_controller = 0, embed = UNSET, min_bytes = DEFAULT_MIN_BYTES;
    bool is_malformed = swml_read_variable(SWML_VARIABLE_CONTROLLER, &has_controller) ||
                        swml_read_variable(SWML_VARIABLE_EMBED, &embed) ||
                        swml_read_variable(SWML_VARIABLE_MPI_MIN_BYTES, &min_bytes);
    const char *own_problem = is_malformed ? swml_last_error() : "";
    *settings = (struct settings){.min_bytes = is_malformed ? UINT64_MAX : min_bytes};
    if (!is_malformed && !has_controller && embed != 1)
        settings->obstacle = "SWML_CONTROLLER is not set, and SWML_EMBED is not 1";
    else if (size > (embed ? MAX_RANKS : MAX_PLAIN_RANKS))
        settings->obstacle = "a job has at most 1024 ranks, or 128 with SWML_EMBED=0";

    int64_t own = settings->obstacle || min_bytes > INT64_MAX ? INT64_MAX : (int64_t)min_bytes;
    int64_t numbers[NUMBERS] = {own, -own, is_malformed};
    if (may_block)
        return judge(numbers, find_greatest(comm, numbers, NUMBERS), own_problem);

    struct comparison *it = calloc(1, sizeof *it);
    if (!it)
        return "there is no memory left";
    it->task.advance = advance_comparison;
    memcpy(it->numbers, numbers, sizeof numbers);
    (void)snprintf(it->own_problem, sizeof it->own_problem, "%s", own_problem);
    begin_finding_greatest(&it->exchange, comm, it->numbers, NUMBERS);
    add_task(&it->task, true);
    return NULL;
}
