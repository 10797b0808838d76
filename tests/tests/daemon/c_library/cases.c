/* Runs the case that its argument names. The ranks are workers of this one process. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <err.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <swml.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "ranks.h"

enum { COUNT = 3001 };

static int32_t values[2][COUNT];

static swml_call *start_sum(int rank, int32_t *buffer, size_t count) {
    swml_call *call;
    OK(swml_allreduce_start(workers[rank], buffer, buffer, count, SWML_I32, SWML_SUM, &call));
    return call;
}

static void check_a_sum(void) {
    for (int at = 0; at < COUNT; at++)
        values[0][at] = at, values[1][at] = 2 * at;
    swml_call *call = start_sum(0, values[0], COUNT);
    OK(swml_allreduce(workers[1], values[1], values[1], COUNT, SWML_I32, SWML_SUM));
    OK(swml_wait(call));
    for (int at = 0; at < COUNT; at++)
        CHECK(values[0][at] == 3 * at && values[1][at] == 3 * at);
}

/* Stores a whole number from 1 to 255, which every type holds exactly. */
static void store(swml_type type, void *buffer, int at, int number) {
    float single = (float)number;
    uint32_t bits;
    memcpy(&bits, &single, sizeof bits);
    switch (type) {
    case SWML_I32: ((int32_t *)buffer)[at] = number; break;
    case SWML_I64: ((int64_t *)buffer)[at] = number * INT64_C(0x1ffffffff); break;
    case SWML_F16: ((uint16_t *)buffer)[at] = (uint16_t)((bits >> 13) - (112 << 10)); break;
    case SWML_BF16: ((uint16_t *)buffer)[at] = (uint16_t)(bits >> 16); break;
    case SWML_F64: ((double *)buffer)[at] = number; break;
    default: ((float *)buffer)[at] = single; break;
    }
}

static void every_type_and_operator(void) {
    join_with(0);
    for (swml_type type = SWML_I32; type <= SWML_F32_AS_BF16; type++) {
        for (swml_op op = SWML_SUM; op <= (type <= SWML_I64 ? SWML_MAX : SWML_AVG); op++) {
            int64_t inputs[2][COUNT] = {0}, outputs[2][COUNT] = {0}, expected[COUNT] = {0};
            for (int at = 0; at < COUNT; at++) {
                int a = 2 + at % 50 * 2, b = 2 + at % 31 * 2;
                int results[] = {a + b, a < b ? a : b, a > b ? a : b, (a + b) / 2};
                store(type, inputs[0], at, a);
                store(type, inputs[1], at, b);
                store(type, expected, at, results[op]);
            }
            swml_call *call;
            OK(swml_allreduce_start(workers[0], inputs[0], outputs[0], COUNT, type, op, &call));
            OK(swml_allreduce(workers[1], inputs[1], outputs[1], COUNT, type, op));
            OK(swml_wait(call));
            CHECK(!memcmp(outputs[0], expected, sizeof expected));
            CHECK(!memcmp(outputs[1], expected, sizeof expected));
        }
    }

    /* Only rounding shows that floats have travelled as bf16. */
    float floats[2] = {1.001f, 1.001f};
    swml_call *call;
    OK(swml_allreduce_start(workers[0], floats, floats, 1, SWML_F32_AS_BF16, SWML_SUM, &call));
    OK(swml_allreduce(workers[1], floats + 1, floats + 1, 1, SWML_F32_AS_BF16, SWML_SUM));
    OK(swml_wait(call));
    CHECK(floats[0] == 2 && floats[1] == 2);
}

static void many_calls_in_flight(void) {
    enum { CALLS = 100 };
    static int32_t outputs[2][CALLS][COUNT];
    swml_call *calls[2][CALLS];
    join_with(0);
    for (int rank = 0; rank < 2; rank++) {
        for (int at = 0; at < COUNT; at++)
            values[rank][at] = at * (rank + 1);
        for (int call = 0; call < CALLS; call++)
            OK(swml_allreduce_start(workers[rank], values[rank] + call, outputs[rank][call],
                                    COUNT - CALLS, SWML_I32, SWML_SUM, &calls[rank][call]));
        CHECK(rank == 1 || !swml_test(calls[0][0], 1000));
    }
    for (int rank = 0; rank < 2; rank++) {
        CHECK(swml_test(calls[rank][CALLS - 1], UINT64_MAX));
        for (int call = 0; call < CALLS; call++) {
            CHECK(swml_test(calls[rank][call], 0));
            OK(swml_wait(calls[rank][call]));
            for (int at = 0; at < COUNT - CALLS; at++)
                CHECK(outputs[rank][call][at] == 3 * (at + call));
        }
    }

    swml_call *empty = start_sum(0, NULL, 0);
    OK(swml_allreduce(workers[1], NULL, NULL, 0, SWML_I32, SWML_SUM));
    OK(swml_wait(empty));
    uint64_t packets;
    OK(swml_read_counter(workers[0], SWML_PACKETS_SENT, &packets));
    CHECK(packets > CALLS);
    FAILS(swml_read_counter(workers[0], 99, &packets), INVALID, "99 is not a swml_counter");
}

static void embedded_shares_and_the_tofino_format(void) {
    join_with(SWML_EMBED);
    check_a_sum();
    uint64_t packets;
    OK(swml_read_counter(workers[1], SWML_PACKETS_SENT, &packets));
    CHECK(packets == 0);

    join_with(SWML_TOFINO_FORMAT | SWML_EMBED_IF_ABLE);
    check_a_sum();

    join_with(SWML_TOFINO_FORMAT);
    check_a_sum();
    FAILS(swml_allreduce(workers[0], values, values, 1, SWML_I32, SWML_MAX), INVALID, "Tofino");
}

/* Rank 0 starts all of its calls before rank 1 starts any, so none can have ended by luck. */
static void calls_that_share_memory_run_in_order(void) {
    const int parts[][3] = {{0, 0, 4}, {2, 2, 4}, {0, 6, 4}, {4, 0, 2}};
    const int32_t expected[] = {4, 4, 4, 4, 2, 2, 4, 4, 8, 8};
    swml_call *calls[2][4];
    join_with(0);
    for (int rank = 0; rank < 2; rank++) {
        int32_t *own = values[rank];
        for (int at = 0; at < 10; at++)
            own[at] = 1;
        for (int at = 0; at < 4; at++)
            OK(swml_allreduce_start(workers[rank], own + parts[at][0], own + parts[at][1],
                                    (size_t)parts[at][2], SWML_I32, SWML_SUM, &calls[rank][at]));
    }
    for (int rank = 0; rank < 2; rank++) {
        for (int at = 0; at < 4; at++)
            OK(swml_wait(calls[rank][at]));
        CHECK(!memcmp(values[rank], expected, sizeof expected));
    }
}

static void a_bad_argument_leaves_earlier_calls_alone(void) {
    for (int way = 0; way < 3; way++) {
        join_with(0);
        values[0][0] = 1, values[1][0] = 2;
        swml_call *earlier = start_sum(0, values[0], 1), *call;
        FAILS(way == 0 ? swml_allreduce(workers[0], NULL, NULL, 1, SWML_I32, SWML_SUM)
                       : swml_allreduce_start(workers[0], NULL, NULL, way == 1, SWML_I32, SWML_SUM,
                                              way == 1 ? &call : NULL),
              INVALID, "must not be NULL");
        OK(swml_allreduce(workers[1], values[1], values[1], 1, SWML_I32, SWML_SUM));
        OK(swml_wait(earlier));
        CHECK(values[0][0] == 3 && values[1][0] == 3);
        FAILS(swml_wait(start_sum(1, values[1], 1)), JOB_ENDED, "bad argument");
    }
}

/* One rank's attempt to join through an all-gather among threads, and how it must end. */
struct attempt {
    swml_options options;
    int gather_status;
    swml_status status;
    const char *phrase;
    pthread_t thread;
};

static pthread_barrier_t barrier;

static int all_gather(void *context, const void *own, void *all, size_t bytes_each) {
    static char table[2 * 1024];
    const struct attempt *attempt = context;
    CHECK(pthread_equal(pthread_self(), attempt->thread) && 2 * bytes_each <= sizeof table);
    memcpy(table + (size_t)attempt->options.rank * bytes_each, own, bytes_each);
    pthread_barrier_wait(&barrier);
    memcpy(all, table, 2 * bytes_each);
    return attempt->gather_status;
}

static void *make_attempt(void *argument) {
    struct attempt *attempt = argument;
    swml_worker **worker = &workers[attempt->options.rank];
    attempt->thread = pthread_self();
    expect(__LINE__, swml_join_through(&attempt->options, "threads", all_gather, attempt, worker),
           attempt->status, attempt->phrase);
    CHECK(!*worker == (attempt->status != SWML_OK));
    return NULL;
}

static struct attempt attempt_of(int rank, swml_status status, const char *phrase) {
    struct attempt attempt = {.options = options_of(rank), .status = status, .phrase = phrase};
    attempt.options.job = NULL;
    return attempt;
}

/* Rank 1 has `variable` set to nonsense, unless that is NULL. */
static void join_through(struct attempt first, struct attempt second, const char *variable) {
    pthread_t thread;
    swml_leave(workers[0]);
    swml_leave(workers[1]);
    CHECK(!pthread_barrier_init(&barrier, NULL, 2));
    if (variable) {
        /* With a choice of its own, rank 0 does not look at the variable. */
        CHECK(!setenv(variable, "nonsense", 1));
        first.options.timeout_ms = 50000;
    }
    CHECK(!pthread_create(&thread, NULL, make_attempt, &first));
    make_attempt(&second);
    pthread_join(thread, NULL);
    pthread_barrier_destroy(&barrier);
}

static void ranks_join_through_their_own_all_gather(void) {
    for (int job = 0; job < 2; job++) {
        join_through(attempt_of(0, SWML_OK, ""), attempt_of(1, SWML_OK, ""), NULL);
        check_a_sum();
    }
    float split[2] = {0, -1};
    CHECK(swml_read_split(workers[0], split, 2) == 1 && split[0] == 1 && split[1] == -1);
    CHECK(swml_read_split(workers[0], NULL, 0) == 1);
}

static void a_failure_in_joining_through_holds_no_rank_up(void) {
    struct attempt first = attempt_of(0, SWML_ERROR_SYSTEM, "all-gather: it returned 7");
    struct attempt second = attempt_of(1, SWML_ERROR_SYSTEM, "all-gather: it returned 7");
    first.gather_status = second.gather_status = 7;
    join_through(first, second, NULL);

    first = attempt_of(0, SWML_ERROR_JOB_ENDED, "rank 1 cannot join");
    second = attempt_of(1, SWML_ERROR_INVALID, "a flag");
    second.options.flags = 1U << 31;
    join_through(first, second, NULL);
    join_through(first, attempt_of(1, SWML_ERROR_INVALID, "SWML_TIMEOUT is"), "SWML_TIMEOUT");

    swml_options options = options_of(0);
    FAILS(swml_join_through(&options, NULL, NULL, NULL, workers), INVALID, "`all_gather`");
    options.timeout_ms = 50000;
    options.workers = UINT32_MAX;
    FAILS(swml_join_through(&options, NULL, all_gather, NULL, workers), INVALID, "a job has 1 to");
}

/* Of two ranks on a host that embed shares, only the first sends. */
static bool embeds(uint32_t flags) {
    uint64_t packets;
    join_with(flags);
    check_a_sum();
    OK(swml_read_counter(workers[1], SWML_PACKETS_SENT, &packets));
    return packets == 0;
}

static void the_flags_win_over_the_variable(void) {
    uint64_t value = 7;
    CHECK(!unsetenv("SWML_EMBED") && !embeds(0) && embeds(SWML_EMBED_IF_ABLE));
    OK(swml_read_variable(SWML_VARIABLE_EMBED, &value));
    CHECK(value == 7);
    CHECK(!setenv("SWML_EMBED", "1", 1) && embeds(0) && !embeds(SWML_NO_EMBED));
    CHECK(!setenv("SWML_EMBED", "0", 1) && embeds(SWML_EMBED) && !embeds(SWML_EMBED_IF_ABLE));
    OK(swml_read_variable(SWML_VARIABLE_EMBED, &value));
    CHECK(value == 0);
    FAILS(swml_read_variable(9, &value), INVALID, "9 is not a swml_variable");
}

static void a_bad_argument_ends_the_job(void) {
    int32_t *buffer = values[0];
    const struct {
        void *input, *output;
        size_t count;
        swml_type type;
        swml_op op;
        const char *phrase;
    } calls[] = {
        {NULL, buffer, 1, SWML_I32, SWML_SUM, "`input` must not be NULL"},
        {buffer, (char *)buffer + 5, 1, SWML_I32, SWML_SUM, "`output` must be aligned to 4"},
        {buffer, buffer + 1, 2, SWML_I32, SWML_SUM, "overlap"},
        {buffer, buffer, SIZE_MAX / 4 + 2, SWML_I32, SWML_SUM, "check the count"},
        {buffer, buffer, 1, 99, SWML_SUM, "99 is not a swml_type"},
        {buffer, buffer, 1, SWML_I32, 4, "4 is not a swml_op"},
        {buffer, buffer, 1, SWML_I32, SWML_AVG, "avg is for floats"},
    };
    for (size_t at = 0; at < sizeof calls / sizeof *calls; at++) {
        join_with(0);
        swml_call *peer = start_sum(1, values[1], 1);
        FAILS(swml_allreduce(workers[0], calls[at].input, calls[at].output, calls[at].count,
                             calls[at].type, calls[at].op),
              INVALID, calls[at].phrase);
        FAILS(swml_wait(peer), JOB_ENDED, "rank 0");
    }
    FAILS(swml_allreduce(workers[0], buffer, buffer, 1, SWML_I32, SWML_SUM), POISONED, "earlier");
    FAILS(swml_allreduce(NULL, buffer, buffer, 1, SWML_I32, SWML_SUM), INVALID, "`worker`");
    FAILS(swml_allreduce_start(workers[0], buffer, buffer, 1, SWML_I32, SWML_SUM, NULL), INVALID,
          "`call`");
    FAILS(swml_wait(NULL), INVALID, "`call` must not be NULL");
}

static void check_refused(const void *input, void *output, size_t count, const char *phrase) {
    for (int is_started = 0; is_started < 2; is_started++) {
        join_with(0);
        swml_call *peer = start_sum(1, values[1], count), *call;
        FAILS(is_started ? swml_allreduce_start(workers[0], input, output, count, SWML_I32,
                                                SWML_SUM, &call)
                         : swml_allreduce(workers[0], input, output, count, SWML_I32, SWML_SUM),
              INVALID, phrase);
        FAILS(swml_wait(peer), JOB_ENDED, "rank 0");
    }
}

/* To the CPU, a CUDA device's memory is a mapping without any access. */
static void gpu_memory_is_refused(void) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    char *constant = mmap(NULL, 2 * page, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    char *device = constant + page;
    CHECK(constant != MAP_FAILED && !mprotect(device, page, PROT_NONE));
    check_refused(device, device, 10, "`input` is GPU memory");
    check_refused(device, values[0], 10, "`input` is GPU memory");
    check_refused(values[0], device, 10, "`output` is GPU memory");
    check_refused(device - 36, values[0], 10, "cannot read its 40 bytes");
    CHECK(swml_is_host_memory(device - 1, 1) && !swml_is_host_memory(device - 1, 2));

    join_with(0);
    values[1][9] = 7;
    swml_call *peer = start_sum(1, values[1], 10);
    OK(swml_allreduce(workers[0], device - 40, values[0], 10, SWML_I32, SWML_SUM));
    OK(swml_wait(peer));
    CHECK(values[0][9] == 7);
}

static void ask_rocm(void) {
    join_with(0);
    check_a_sum();
    CHECK(!dlerror());
    void *runtime = dlopen(getenv("ROCM"), RTLD_NOW | RTLD_LOCAL);
    CHECK(runtime);
    check_refused(values[0], dlsym(runtime, "device_memory"), 1, "`output` is GPU memory");
    CHECK(swml_is_host_memory(dlsym(runtime, "pinned_memory"), 4));
    CHECK(swml_is_host_memory(dlsym(runtime, "registered_memory"), 4));
    join_with(0);
    check_a_sum();
}

#define JOIN_FAILS(change, status, phrase)                   \
    do {                                                     \
        swml_options options = options_of(0);                \
        swml_worker *worker = (swml_worker *)&options;       \
        options.change;                                      \
        FAILS(swml_join(&options, &worker), status, phrase); \
        CHECK(!worker);                                      \
    } while (0)

static void bad_options_are_named(void) {
    JOIN_FAILS(size = 0, INVALID, "swml_default_options");
    JOIN_FAILS(controller = "127.0.0.1:port", INVALID, "127.0.0.1:port");
    JOIN_FAILS(job = "\xff", INVALID, "`job` must be UTF-8");
    JOIN_FAILS(interface = "nothing0", INVALID, "nothing0");
    JOIN_FAILS(timeout_ms = 3000, TIMEOUT, "not all 2 ranks joined within 3s");
    JOIN_FAILS(call_timeout_ms = SWML_MAX_TIMEOUT_MS + 1, INVALID, "at most a year");
    JOIN_FAILS(rank = 2, INVALID, "rank 2 is out of range");
    JOIN_FAILS(rank = -2, INVALID, "ranks count from 0");
    JOIN_FAILS(payload = 100, INVALID, "bytes, not 100");
    JOIN_FAILS(window = 1 << 30, INVALID, "the window must be");
    JOIN_FAILS(flags = SWML_EMBED | SWML_ROCE, INVALID, "only a job over UDP");
    JOIN_FAILS(flags = 1 << 30, INVALID, "a flag");
    JOIN_FAILS(size = sizeof(swml_options) + 8, INVALID, "as new as swml.h");
    JOIN_FAILS(ip = "eth0", INVALID, "is not an IP address");
    JOIN_FAILS(flags = SWML_EMBED | SWML_NO_EMBED, INVALID, "contradicts");
    FAILS(swml_join(NULL, workers), INVALID, "`options` must not be NULL");
}

static void different_calls_are_a_mismatch(void) {
    join_with(0);
    swml_call *call = start_sum(0, values[0], 10);
    swml_status second = swml_allreduce(workers[1], values[1], values[1], 10, SWML_F32, SWML_SUM);
    swml_status first = swml_wait(call);
    /* One of them may hear first that the other has left. */
    CHECK(first && second && (first == SWML_ERROR_MISMATCH || second == SWML_ERROR_MISMATCH));
}

static void *block(void *unused) {
    FAILS(swml_allreduce(workers[0], values, values, 1, SWML_I32, SWML_SUM), CANCELLED, "cancel");
    return unused;
}

static void cancelling_ends_a_blocked_call(void) {
    join_with(0);
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, block, NULL));
    /* The outcome is the same if the call has not begun yet. */
    usleep(50000);
    swml_cancel(workers[0]);
    pthread_join(thread, NULL);
    CHECK(!*swml_last_error());
}

static bool stop_if_told(void *is_told) { return *(const bool *)is_told; }

static void the_program_can_end_a_wait(void) {
    static bool is_told = true;
    swml_options options[2] = {options_of(0), options_of(1)};
    options[0].should_stop = options[1].should_stop = stop_if_told;
    options[0].context = &is_told;
    FAILS(swml_join(&options[0], workers), CANCELLED, "cancelled");

    /* A program that was compiled before the struct grew has none of the later fields. */
    is_told = false;
    options[1].size = offsetof(swml_options, ip);
    options[0].job = options[1].job = "second";
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, join_one, &options[0]));
    expect(__LINE__, swml_join(&options[1], &workers[1]), SWML_OK, "");
    pthread_join(thread, NULL);
    swml_share share;
    CHECK(swml_read_shares(workers[0], &share, 1) == 1 && !strncmp(share.address, "127.", 4));
    CHECK(!strcmp(swml_job(workers[0]), "second") && share.fraction == 1 && !share.is_embedded);

    FAILS(swml_set_call_timeout(workers[1], 0), INVALID, "above zero");
    OK(swml_set_call_timeout(workers[1], 300));
    FAILS(swml_allreduce(workers[1], values, values, 1, SWML_I32, SWML_SUM), TIMEOUT, "300ms");
}

static void a_handle_outlives_its_worker(void) {
    join_with(0);
    swml_call *call = start_sum(0, values[0], COUNT);
    swml_leave(workers[0]);
    workers[0] = NULL;
    CHECK(swml_test(call, 0));
    FAILS(swml_wait(call), CANCELLED, "cancelled");
}

static void a_forked_child_leaves_the_job_alone(void) {
    join_with(0);
    swml_call *call = start_sum(0, values[0], 1);
    if (!fork()) {
        alarm(50);
        FAILS(swml_wait(call), INVALID, "a fork");
        FAILS(swml_allreduce(workers[1], values, values, 1, SWML_I32, SWML_SUM), INVALID, "a fork");
        swml_cancel(workers[0]);
        swml_leave(workers[0]);
        exit(0);
    }
    int status;
    CHECK(wait(&status) > 0 && status == 0);
    OK(swml_wait(start_sum(1, values[1], 1)));
    OK(swml_wait(call));
    check_a_sum();
}

/* A thread that took the signal would end the process, and leave nothing for sigwait. */
static void the_workers_threads_take_no_signals(void) {
    join_with(0);
    check_a_sum();
    sigset_t set, before;
    sigemptyset(&set);
    sigaddset(&set, SIGTERM);
    pthread_sigmask(SIG_BLOCK, &set, &before);
    CHECK(!sigismember(&before, SIGTERM));
    kill(getpid(), SIGTERM);
    int signal;
    CHECK(!sigwait(&set, &signal));
}

static void wait_for_ever(void) {
    join_with(0);
    swml_call *call = start_sum(0, values[0], 1);
    warnx("waiting");
    OK(swml_wait(call));
}

static void sum_once(void) {
    int32_t value = 1;
    swml_status status = swml_allreduce(workers[0], &value, &value, 1, SWML_I32, SWML_SUM);
    if (status != SWML_OK || value != 2) {
        warnx("%s", swml_last_error());
        _exit(1);
    }
}

/* In the next cases the process is one rank of two, and serves a share. */
static void join_as_one_rank(void) {
    swml_options options = swml_default_options();
    options.flags = SWML_EMBED;
    options.call_timeout_ms = SWML_MAX_TIMEOUT_MS;
    OK(swml_join(&options, &workers[0]));
}

static void exit_without_leaving(void) {
    join_as_one_rank();
    if (!fork())
        exit(0);
    int status;
    CHECK(wait(&status) > 0 && status == 0);
    sum_once();
    exit(0);
}

static void sum_in_a_handler_at_exit(void) {
    atexit(sum_once);
    join_as_one_rank();
    exit(0);
}

static void rank_1_gives_up(void) {
    join_as_one_rank();
    if (!strcmp(getenv("RANK"), "1"))
        errx(1, "giving up");
    sum_once();
}

int main(int argc, char **argv) {
    const struct named_case cases[] = {
        CASE(every_type_and_operator),
        CASE(many_calls_in_flight),
        CASE(embedded_shares_and_the_tofino_format),
        CASE(calls_that_share_memory_run_in_order),
        CASE(a_bad_argument_leaves_earlier_calls_alone),
        CASE(ranks_join_through_their_own_all_gather),
        CASE(a_failure_in_joining_through_holds_no_rank_up),
        CASE(the_flags_win_over_the_variable),
        CASE(a_bad_argument_ends_the_job),
        CASE(bad_options_are_named),
        CASE(different_calls_are_a_mismatch),
        CASE(cancelling_ends_a_blocked_call),
        CASE(the_program_can_end_a_wait),
        CASE(a_handle_outlives_its_worker),
        CASE(a_forked_child_leaves_the_job_alone),
        CASE(the_workers_threads_take_no_signals),
        CASE(wait_for_ever),
        CASE(gpu_memory_is_refused),
        CASE(ask_rocm),
        CASE(exit_without_leaving),
        CASE(sum_in_a_handler_at_exit),
        CASE(rank_1_gives_up),
        {0},
    };
    return run_case(cases, argc, argv);
}
