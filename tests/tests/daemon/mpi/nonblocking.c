/* An MPI program that runs the cases of MPI_Iallreduce which its arguments name, after a thread
 * level. Each rank prints how many bytes it has sent through swml. */
#define _GNU_SOURCE /* NOLINT(bugprone-reserved-identifier,cert-dcl*): glibc asks for it. */
#include <dlfcn.h>
#include <err.h>
#include <limits.h>
#include <mpi.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "../../../../worker/c/swml.h"

#define CHECK(condition) ((condition) ? (void)0 : errx(1, "line %d: %s", __LINE__, #condition))
#define REAL(function) ((__typeof__(&(function)))dlsym(RTLD_NEXT, #function))
#define WORLD MPI_COMM_WORLD

/* The analyzer knows neither requests that outlive a function nor most ways to complete one. */
/* NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker) */

enum { COUNT = 4096, BYTES = COUNT * sizeof(int), EARLY_CALLS = 3 };

static int rank, size;
static atomic_long bytes_by_swml;
static _Thread_local bool went_by_mpi;

/* This definition comes before the MPI library's, and so sees what libswml-mpi passes on. */
int PMPI_Iallreduce(const void *sendbuf, void *recvbuf, int count, MPI_Datatype datatype, MPI_Op op,
                    MPI_Comm comm, MPI_Request *request) {
    went_by_mpi |= count == COUNT;
    return REAL(PMPI_Iallreduce)(sendbuf, recvbuf, count, datatype, op, comm, request);
}

struct sum {
    int seed, input[COUNT], output[COUNT];
    MPI_Request request;
};

static void prepare(struct sum *sum, int seed) {
    sum->seed = seed;
    for (int at = 0; at < COUNT; at++)
        sum->input[at] = sum->output[at] = (rank + 1) * (seed + at);
}

/* Returns whether the call goes through swml. Odd seeds are in place. */
static bool begin(struct sum *sum, int seed, MPI_Comm comm) {
    prepare(sum, seed);
    went_by_mpi = false;
    CHECK(MPI_Iallreduce(seed % 2 ? MPI_IN_PLACE : sum->input, sum->output, COUNT, MPI_INT, MPI_SUM,
                         comm, &sum->request) == MPI_SUCCESS);
    bytes_by_swml += went_by_mpi ? 0 : BYTES;
    return !went_by_mpi;
}

static void verify(struct sum *sum) {
    CHECK(MPI_Wait(&sum->request, MPI_STATUS_IGNORE) == MPI_SUCCESS);
    for (int at = 0; at < COUNT; at++)
        CHECK(sum->output[at] == size * (size + 1) / 2 * (sum->seed + at));
}

static MPI_Comm duplicate(void) {
    MPI_Comm comm;
    MPI_Comm_dup(WORLD, &comm);
    return comm;
}

/* Makes a communicator whose next call goes through swml. */
static MPI_Comm started(void) {
    static struct sum sum;
    MPI_Comm comm = duplicate();
    for (int call = 0; call < EARLY_CALLS; call++) {
        CHECK(!begin(&sum, call, comm));
        verify(&sum);
    }
    return comm;
}

static void any_way(void) {
    static struct sum sum;
    begin(&sum, 0, WORLD);
    verify(&sum);
    prepare(&sum, 1);
    MPI_Allreduce(MPI_IN_PLACE, sum.output, COUNT, MPI_INT, MPI_SUM, WORLD);
    verify(&sum);
}

/* Between these two, the ranks run one after the other. */
static void await_turn(void) {
    if (rank > 0)
        MPI_Recv(NULL, 0, MPI_INT, rank - 1, 0, WORLD, MPI_STATUS_IGNORE);
}

static void pass_turn(void) {
    if (rank < size - 1)
        MPI_Send(NULL, 0, MPI_INT, rank + 1, 0, WORLD);
}

/* No rank makes a call before the one below has made all. Rank 0 then waits for a message, which
 * comes only once rank 1 has its sums. */
static void start_up(void) {
    static struct sum sums[8];
    MPI_Comm comm = duplicate();
    await_turn();
    for (int call = 0; call < 8; call++)
        CHECK(begin(&sums[call], call, comm) == (call >= EARLY_CALLS));
    pass_turn();
    if (rank == 0)
        MPI_Recv(NULL, 0, MPI_INT, 1, 1, WORLD, MPI_STATUS_IGNORE);
    for (int call = 7; call >= 0; call--)
        verify(&sums[call]);
    if (rank == 1)
        MPI_Send(NULL, 0, MPI_INT, 0, 1, WORLD);
}

/* Rank 1 computes for longer than SWML_TIMEOUT, just as the others get what they need to join. */
static void long_step(void) {
    static struct sum sums[EARLY_CALLS + 1];
    MPI_Comm comm = duplicate();
    begin(&sums[0], 0, comm);
    verify(&sums[0]);
    MPI_Barrier(comm);
    usleep(rank == 1 ? 0 : 200000);
    begin(&sums[1], 1, comm);
    for (int test = 0, is_done; test < 100; test++)
        MPI_Request_get_status(sums[1].request, &is_done, MPI_STATUS_IGNORE);
    usleep(rank == 1 ? 2000000 : 0);
    verify(&sums[1]);
    for (int call = 2; call <= EARLY_CALLS; call++) {
        CHECK(begin(&sums[call], call, comm) == (call == EARLY_CALLS));
        verify(&sums[call]);
    }
}

enum form { WAIT, WAITALL, WAITANY, WAITSOME, TEST, TESTALL, TESTANY, TESTSOME, GET_STATUS, FORMS };

/* Makes one call on two requests, of which the last is the allreduce. */
static int attempt(enum form form, MPI_Request *requests, MPI_Status *statuses) {
    MPI_Status *status = statuses == MPI_STATUSES_IGNORE ? MPI_STATUS_IGNORE : statuses;
    int flag, index, indices[2], error;
    switch (form) {
    case WAIT:
        return MPI_Wait(&requests[1], status);
    case WAITALL:
        return MPI_Waitall(2, requests, statuses);
    case WAITANY:
        return MPI_Waitany(2, requests, &index, status);
    case WAITSOME:
        return MPI_Waitsome(2, requests, &index, indices, statuses);
    case TEST:
        return MPI_Test(&requests[1], &flag, status);
    case TESTALL:
        return MPI_Testall(2, requests, &flag, statuses);
    case TESTANY:
        return MPI_Testany(2, requests, &index, &flag, status);
    case TESTSOME:
        return MPI_Testsome(2, requests, &index, indices, statuses);
    default:
        error = MPI_Request_get_status(requests[1], &flag, status);
        return !error && flag ? MPI_Wait(&requests[1], status) : error;
    }
}

/* Completes the request in one of twice FORMS ways, beside a message, and returns its error. */
static int complete(int way, MPI_Request *request) {
    MPI_Request requests[2] = {[1] = *request};
    MPI_Status statuses[2];
    MPI_Irecv(NULL, 0, MPI_INT, (rank + 1) % size, 2, WORLD, &requests[0]);
    MPI_Send(NULL, 0, MPI_INT, (rank + size - 1) % size, 2, WORLD);
    int error = MPI_SUCCESS;
    while (!error && requests[1] != MPI_REQUEST_NULL)
        error = attempt(way % FORMS, requests, way < FORMS ? statuses : MPI_STATUSES_IGNORE);
    MPI_Wait(&requests[0], MPI_STATUS_IGNORE);
    *request = MPI_REQUEST_NULL;
    return error;
}

static void completions(void) {
    static struct sum sum;
    MPI_Comm comm = started();
    for (int way = 0; way < 2 * FORMS; way++) {
        CHECK(begin(&sum, way, comm));
        CHECK(complete(way, &sum.request) == MPI_SUCCESS);
        verify(&sum);
    }
}

/* Blocking calls come at each point of a communicator's start-up. */
static void order(void) {
    static struct sum sums[8], blocking;
    for (int before = 0; before < 7; before++) {
        MPI_Comm comm = duplicate();
        await_turn();
        for (int call = 0; call < before; call++)
            begin(&sums[call], call, comm);
        pass_turn();
        prepare(&blocking, 100);
        MPI_Allreduce(MPI_IN_PLACE, blocking.output, COUNT, MPI_INT, MPI_SUM, comm);
        CHECK(begin(&sums[before], before, comm));
        MPI_Ibarrier(comm, &blocking.request);
        verify(&blocking);
        for (int call = 0; call <= before; call++)
            verify(&sums[call]);
        MPI_Comm_free(&comm);
    }
}

/* A communicator ends at each point of its start-up, and then with its calls pending. */
static void freed(void) {
    static struct sum sums[3];
    for (int calls = 1; calls <= EARLY_CALLS; calls++) {
        MPI_Comm comm = duplicate();
        for (int call = 0; call < calls; call++) {
            begin(&sums[call], call, comm);
            verify(&sums[call]);
        }
        MPI_Comm_free(&comm);
    }
    MPI_Comm comm = started();
    await_turn();
    for (int call = 0; call < 3; call++)
        CHECK(begin(&sums[call], call, comm));
    MPI_Comm_free(&comm);
    pass_turn();
    for (int call = 0; call < 3; call++)
        verify(&sums[call]);
    /* This one is still joining in MPI_Finalize. */
    comm = duplicate();
    for (int call = 0; call < 2; call++) {
        begin(&sums[call], call, comm);
        verify(&sums[call]);
    }
}

static void *sum_often(void *comm) {
    static _Thread_local struct sum sum;
    for (int call = 0; call < 20; call++) {
        CHECK(begin(&sum, call, *(MPI_Comm *)comm) == (call >= EARLY_CALLS));
        verify(&sum);
    }
    return NULL;
}

static void threads(void) {
    MPI_Comm comms[3] = {duplicate(), duplicate(), duplicate()};
    pthread_t threads[3];
    for (int at = 0; at < 3; at++)
        CHECK(!pthread_create(&threads[at], NULL, sum_often, &comms[at]));
    for (int at = 0; at < 3; at++)
        pthread_join(threads[at], NULL);
}

/* To the CPU, a CUDA device's memory is a mapping without any access. These two definitions make
 * the MPI library one that can reach it. */
static char *device;

static void open_device(bool is_open) {
    CHECK(!device || !mprotect(device, BYTES, is_open ? PROT_READ | PROT_WRITE : PROT_NONE));
}

int PMPI_Pack(const void *inbuf, int incount, MPI_Datatype datatype, void *outbuf, int outsize,
              int *position, MPI_Comm comm) {
    open_device(true);
    int status = REAL(PMPI_Pack)(inbuf, incount, datatype, outbuf, outsize, position, comm);
    open_device(false);
    return status;
}

int PMPI_Unpack(const void *inbuf, int insize, int *position, void *outbuf, int outcount,
                MPI_Datatype datatype, MPI_Comm comm) {
    open_device(true);
    int status = REAL(PMPI_Unpack)(inbuf, insize, position, outbuf, outcount, datatype, comm);
    open_device(false);
    return status;
}

/* Rank 0 has GPU memory, and rank 1 an unaligned buffer. */
static void buffers(void) {
    static struct sum sum;
    static _Alignas(int) char room[BYTES + 1];
    MPI_Comm comm = started();
    device = mmap(NULL, BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    char *buffer = rank == 0 ? device : room + (rank == 1);
    prepare(&sum, 5);
    memcpy(buffer, sum.input, BYTES);
    open_device(false);
    went_by_mpi = false;
    await_turn();
    MPI_Iallreduce(MPI_IN_PLACE, buffer, COUNT, MPI_INT, MPI_SUM, comm, &sum.request);
    pass_turn();
    CHECK(!went_by_mpi && MPI_Wait(&sum.request, MPI_STATUS_IGNORE) == MPI_SUCCESS);
    open_device(true);
    memcpy(sum.output, buffer, BYTES);
    verify(&sum);
}

/* Only rank 1 has few descriptors, and the later communicators stay with the MPI library. */
static void descriptors(void) {
    static struct sum sum;
    CHECK(rank != 1 || !setrlimit(RLIMIT_NOFILE, &(struct rlimit){200, 200}));
    int jobs = 0;
    for (int made = 0; made < 30; made++) {
        jobs += begin(&sum, made, started());
        verify(&sum);
    }
    CHECK(jobs > 0 && jobs < 30);
}

/* The ranks differ in the operator, and each way to complete the call must report that. */
static void errors(void) {
    static struct sum sum;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
    for (int way = 0; way < 2 * FORMS; way++) {
        MPI_Comm comm = started();
        CHECK(MPI_Iallreduce(sum.input, sum.output, COUNT, MPI_INT, rank ? MPI_MAX : MPI_SUM, comm,
                             &sum.request) == MPI_SUCCESS);
        if (complete(way, &sum.request) == MPI_SUCCESS)
            errx(1, "way %d has lost the error", way);
        MPI_Comm_free(&comm);
    }
}

#if MPI_VERSION >= 4
/* Summing 8 GiB would take too long. So these two note a large count, and then use a small one. */
static MPI_Count count_by_swml, count_by_mpi;

swml_status swml_allreduce_start(swml_worker *worker, const void *input, void *output, size_t count,
                                 swml_type type, swml_op op, swml_call **call) {
    if (count > INT_MAX) {
        count_by_swml = (MPI_Count)count;
        count = COUNT;
    }
    return REAL(swml_allreduce_start)(worker, input, output, count, type, op, call);
}

int PMPI_Allreduce_c(const void *sendbuf, void *recvbuf, MPI_Count count, MPI_Datatype datatype,
                     MPI_Op op, MPI_Comm comm) {
    count_by_mpi = count;
    return REAL(PMPI_Allreduce_c)(sendbuf, recvbuf, COUNT, datatype, op, comm);
}

static void large_counts(void) {
    const MPI_Count count = (MPI_Count)INT_MAX + 1 + COUNT;
    MPI_Request request;
    int *values = mmap(NULL, (size_t)count * sizeof(int), PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    CHECK(values != MAP_FAILED);
    values[0] = 1;
    MPI_Allreduce_c(MPI_IN_PLACE, values, count, MPI_INT, MPI_SUM, WORLD);
    CHECK(count_by_swml == count && values[0] == size);
    MPI_Iallreduce_c(MPI_IN_PLACE, values, count - 1, MPI_INT, MPI_SUM, WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(count_by_swml == count - 1 && values[0] == size * size);
    MPI_Allreduce_c(MPI_IN_PLACE, values, count, MPI_INT, MPI_BOR, WORLD);
    CHECK(count_by_mpi == count);
}
#endif

static const struct {
    const char *name;
    void (*run)(void);
} CASES[] = {
    {"start_up", start_up},         {"completions", completions}, {"order", order},
    {"freed", freed},               {"threads", threads},         {"buffers", buffers},
    {"descriptors", descriptors},   {"errors", errors},           {"any_way", any_way},
    {"long_step", long_step},
#if MPI_VERSION >= 4
    {"large_counts", large_counts},
#endif
};

int main(int argc, char **argv) {
    CHECK(argc > 2);
    int wanted = strcmp(argv[1], "single") == 0 ? MPI_THREAD_SINGLE : MPI_THREAD_MULTIPLE, level;
    MPI_Init_thread(NULL, NULL, wanted, &level);
    CHECK(level == wanted);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    for (int at = 2; at < argc; at++) {
        size_t index = 0;
        while (strcmp(CASES[index].name, argv[at]) != 0)
            CHECK(++index < sizeof CASES / sizeof *CASES);
        CASES[index].run();
    }
    MPI_Finalize();
    printf("%ld\n", (long)bytes_by_swml);
}

/* NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker) */
