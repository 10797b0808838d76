/* What the programs of cases share. The ranks are two workers of one process. */
#pragma once

#include <err.h>
#include <pthread.h>
#include <stdio.h>
#include <swml.h>

#define CHECK(condition) ((condition) ? (void)0 : errx(1, "line %d: %s", __LINE__, #condition))
#define OK(call) expect(__LINE__, call, SWML_OK, "")
#define FAILS(call, status, phrase) expect(__LINE__, call, SWML_ERROR_##status, phrase)

static swml_worker *workers[2];

static void expect(int line, swml_status status, swml_status expected, const char *phrase) {
    if (status != expected || !strstr(swml_last_error(), phrase))
        errx(1, "line %d: status %d: %s", line, status, swml_last_error());
}

static void *join_one(void *argument) {
    const swml_options *options = argument;
    OK(swml_join(options, &workers[options->rank]));
    return NULL;
}

static swml_options options_of(int rank) {
    swml_options options = swml_default_options();
    options.rank = rank;
    options.workers = 2;
    options.job = "alone";
    return options;
}

/* Leaves the previous job, if any, and forms another. */
static void join_with(uint32_t flags) {
    static int jobs;
    char job[16];
    sprintf(job, "job-%d", jobs++);
    swml_options options[2];
    for (int rank = 0; rank < 2; rank++) {
        swml_leave(workers[rank]);
        options[rank] = options_of(rank);
        options[rank].flags = flags;
        options[rank].job = flags & SWML_TOFINO_FORMAT ? NULL : job;
    }
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, join_one, &options[0]));
    join_one(&options[1]);
    pthread_join(thread, NULL);
}

struct named_case {
    const char *name;
    void (*run)(void);
};

#define CASE(name) {#name, name}

/* Runs the case that the program's argument names. The last of `cases` has no name. */
static int run_case(const struct named_case *cases, int argc, char **argv) {
    for (; argc == 2 && cases->name; cases++) {
        if (!strcmp(argv[1], cases->name)) {
            cases->run();
            swml_leave(workers[0]);
            swml_leave(workers[1]);
            return 0;
        }
    }
    errx(2, "libswml %s has no such case", swml_version());
}
