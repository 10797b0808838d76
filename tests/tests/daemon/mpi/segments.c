/* An MPI program that runs the case of reduce-scatter and all-gather which its first argument
 * names. The others are each rank's network namespace, which swml takes for its host. Every result
 * is compared with the MPI library's own. */
#define _GNU_SOURCE /* NOLINT(bugprone-reserved-identifier,cert-dcl*): glibc asks for it. */
#include <dlfcn.h>
#include <err.h>
#include <fcntl.h>
#include <mpi.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "../../../../worker/c/swml.h"

#define CHECK(condition) ((condition) ? (void)0 : errx(1, "line %d: %s", __LINE__, #condition))
#define REAL(function) ((__typeof__(&(function)))dlsym(RTLD_NEXT, #function))
#define WORLD MPI_COMM_WORLD

/* NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker): it does not know these collectives. */

/* With SWML_MPI_MIN_BYTES=4096, a segment of COUNT ints is just large enough for swml. */
enum { COUNT = 4096, MAX_RANKS = 4, ROOM = 8 * MAX_RANKS * COUNT };

static int rank, size, calls_by_swml, joins;
static int input[ROOM], output[ROOM], expected[ROOM];

/* These definitions come before libswml's, and so see what libswml-mpi gives it. */
swml_status swml_reduce_scatter_start(swml_worker *worker, const void *input, void *output,
                                      size_t count, swml_type type, swml_op op, swml_call **call) {
    calls_by_swml++;
    return REAL(swml_reduce_scatter_start)(worker, input, output, count, type, op, call);
}

swml_status swml_allgather_start(swml_worker *worker, const void *input, void *output, size_t count,
                                 swml_type type, swml_call **call) {
    calls_by_swml++;
    return REAL(swml_allgather_start)(worker, input, output, count, type, call);
}

swml_status swml_join_through(const swml_options *options, const char *label,
                              swml_all_gather *all_gather, void *context, swml_worker **worker) {
    joins++;
    return REAL(swml_join_through)(options, label, all_gather, context, worker);
}

/* Ints and floats both add these exactly, since they are small integers or subnormal. */
static void fill(int *buffer, int seed) {
    for (int at = 0; at < ROOM; at++)
        buffer[at] = (seed + at * 7 + rank * 1009) % 100003;
}

static void prepare(void) {
    fill(input, 1);
    fill(output, 2);
    calls_by_swml = 0;
}

static void verify(int line, int status, bool by_swml, size_t bytes) {
    if (status != MPI_SUCCESS || memcmp(output, expected, bytes) != 0)
        errx(1, "line %d: rank %d has a wrong result", line, rank);
    if (calls_by_swml != by_swml)
        errx(1, "line %d: rank %d's call went the other way", line, rank);
}

/* Makes a call through the MPI library and then as the program would, and compares `bytes`. */
#define BLOCKING(by_swml, bytes, Name, ...)                                                        \
    (prepare(), PMPI_##Name(__VA_ARGS__, WORLD), memcpy(expected, output, sizeof output),          \
     prepare(), verify(__LINE__, MPI_##Name(__VA_ARGS__, WORLD), by_swml, bytes))

static MPI_Request request;

static int wait_after(int status) {
    return status == MPI_SUCCESS ? MPI_Wait(&request, MPI_STATUS_IGNORE) : status;
}

#define BOTH(by_swml, bytes, Name, Iname, ...)                                                     \
    (BLOCKING(by_swml, bytes, Name, __VA_ARGS__), prepare(),                                       \
     verify(__LINE__, wait_after(MPI_##Iname(__VA_ARGS__, WORLD, &request)), by_swml, bytes))
#define SCATTER_BLOCK(by_swml, bytes, ...)                                                         \
    BOTH(by_swml, bytes, Reduce_scatter_block, Ireduce_scatter_block, __VA_ARGS__)
#define SCATTER(by_swml, bytes, ...)                                                               \
    BOTH(by_swml, bytes, Reduce_scatter, Ireduce_scatter, __VA_ARGS__)
#define GATHER(by_swml, ...) BOTH(by_swml, sizeof output, Allgather, Iallgather, __VA_ARGS__)
#define GATHERV(by_swml, ...) BOTH(by_swml, sizeof output, Allgatherv, Iallgatherv, __VA_ARGS__)

static const int EQUAL[] = {COUNT, COUNT, COUNT, COUNT};
static const int UNEQUAL[] = {COUNT, COUNT, COUNT, COUNT + 1};
static const int IN_ORDER[] = {5, 5 + COUNT, 5 + 2 * COUNT, 5 + 3 * COUNT};

static void reduce_scatters(void) {
    const size_t all = sizeof output, segment = COUNT * sizeof(int);
    SCATTER_BLOCK(true, all, input, output, COUNT + 1, MPI_INT, MPI_SUM);
    SCATTER_BLOCK(true, all, input, output, COUNT, MPI_DOUBLE, MPI_MAX);
    SCATTER_BLOCK(true, all, input, output, COUNT, MPI_C_FLOAT_COMPLEX, MPI_SUM);
    SCATTER_BLOCK(true, segment, MPI_IN_PLACE, output, COUNT, MPI_FLOAT, MPI_MIN);
    SCATTER_BLOCK(true, all, input + (rank == 1), output + (rank == 2), COUNT, MPI_LONG, MPI_SUM);
    SCATTER(true, all, input, output, EQUAL, MPI_INT, MPI_SUM);
    SCATTER(true, segment, MPI_IN_PLACE, output, EQUAL, MPI_INT, MPI_SUM);

    SCATTER(false, all, input, output, UNEQUAL, MPI_INT, MPI_SUM);
    SCATTER_BLOCK(false, all, input, output, COUNT - 1, MPI_INT, MPI_SUM);
    SCATTER_BLOCK(false, all, input, output, COUNT, MPI_INT, MPI_BXOR);
}

static void all_gathers(void) {
    static const int reversed[] = {6 * COUNT, 4 * COUNT, 2 * COUNT, 0};
    GATHER(true, input, COUNT, MPI_INT, output, COUNT, MPI_INT);
    GATHER(true, input, 4 * COUNT + 1, MPI_CHAR, output, 4 * COUNT + 1, MPI_CHAR);
    GATHER(true, MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, output, COUNT, MPI_INT);
    /* This predefined datatype has a gap. */
    GATHER(true, input, COUNT, MPI_SHORT_INT, output, COUNT, MPI_SHORT_INT);
    GATHERV(true, input, COUNT, MPI_INT, output, EQUAL, IN_ORDER, MPI_INT);
    GATHERV(true, MPI_IN_PLACE, 0, MPI_INT, output, EQUAL, rank ? IN_ORDER : reversed, MPI_INT);

    GATHERV(false, input, UNEQUAL[rank], MPI_INT, output, UNEQUAL, IN_ORDER, MPI_INT);
    GATHER(false, input, COUNT - 1, MPI_INT, output, COUNT - 1, MPI_INT);
    GATHER(false, input, 0, MPI_INT, output, 0, MPI_INT);
}

/* Each rank describes the same COUNT ints in a way of its own. */
static void different_datatypes(void) {
    MPI_Datatype types[MAX_RANKS] = {MPI_INT};
    const int counts[MAX_RANKS] = {COUNT, 1, COUNT / 2, 1};
    MPI_Type_vector(COUNT, 1, 2, MPI_INT, &types[1]);
    /* This one has no gaps, but swaps neighbours. */
    MPI_Type_create_indexed_block(2, 1, (int[]){1, 0}, MPI_INT, &types[2]);
    MPI_Type_contiguous(COUNT, MPI_INT, &types[3]);
    for (int at = 1; at < MAX_RANKS; at++)
        MPI_Type_commit(&types[at]);
    int next = (rank + 1) % size;
    GATHER(true, input, counts[next], types[next], output, counts[rank], types[rank]);
    GATHER(true, MPI_IN_PLACE, 0, MPI_INT, output, counts[rank], types[rank]);

    /* The datatype may be freed while its call is pending. */
    prepare();
    int status = MPI_Iallgather(MPI_IN_PLACE, 0, MPI_INT, output, counts[rank], types[rank], WORLD,
                                &request);
    for (int at = 1; at < MAX_RANKS; at++)
        MPI_Type_free(&types[at]);
    MPI_Type_vector(3, 1, 5, MPI_CHAR, &types[1]);
    verify(__LINE__, wait_after(status), true, sizeof output);

    MPI_Aint addresses[2];
    MPI_Get_address(input, &addresses[0]);
    MPI_Get_address(output, &addresses[1]);
    for (int at = 0; at < 2; at++) {
        MPI_Type_create_hindexed_block(1, COUNT, &addresses[at], MPI_INT, &types[at]);
        MPI_Type_commit(&types[at]);
    }
    GATHER(true, MPI_BOTTOM, 1, types[0], MPI_BOTTOM, 1, types[1]);
}

static void large_counts(void) {
#if MPI_VERSION >= 4
    static const MPI_Count counts[] = {COUNT, COUNT, COUNT, COUNT};
    static const MPI_Aint reversed[] = {3L * COUNT, 2L * COUNT, COUNT, 0};
    const size_t all = sizeof output;
    MPI_Datatype type;
    MPI_Type_contiguous_c(COUNT, MPI_INT, &type);
    MPI_Type_commit(&type);
    BOTH(true, all, Reduce_scatter_block_c, Ireduce_scatter_block_c, input, output, COUNT, MPI_INT,
         MPI_SUM);
    BOTH(true, all, Reduce_scatter_c, Ireduce_scatter_c, input, output, counts, MPI_INT, MPI_SUM);
    BOTH(true, all, Allgather_c, Iallgather_c, input, COUNT, MPI_INT, output, 1, type);
    BOTH(true, all, Allgatherv_c, Iallgatherv_c, input, 1, type, output, counts, reversed, MPI_INT);
#endif
}

/* Nonblocking calls stay with the MPI library until a blocking one, however small, has come. */
static void verdicts(void) {
    for (int blocking_count = 1; blocking_count <= COUNT; blocking_count *= COUNT) {
        MPI_Comm comm;
        MPI_Comm_dup(WORLD, &comm);
        prepare();
        for (int call = 0; blocking_count == 1 && call < 12; call++)
            wait_after(
                MPI_Iallgather(input, COUNT, MPI_INT, output, COUNT, MPI_INT, comm, &request));
        CHECK(calls_by_swml == 0);
        MPI_Allreduce(input, output, blocking_count, MPI_INT, MPI_SUM, comm);
        wait_after(MPI_Iallgather(input, COUNT, MPI_INT, output, COUNT, MPI_INT, comm, &request));
        CHECK(calls_by_swml == 1);
        MPI_Comm_free(&comm);
    }
}

static void short_lived_communicator(void) {
    MPI_Comm comm;
    MPI_Comm_dup(WORLD, &comm);
    prepare();
    for (int call = 0, before = joins; call < 9; call++) {
        CHECK(joins == before);
        MPI_Allgather(input, COUNT, MPI_INT, output, COUNT, MPI_INT, comm);
    }
    CHECK(calls_by_swml == 1);
    MPI_Comm_free(&comm);
}

/* To the CPU, a CUDA device's memory is a mapping without any access. This definition makes the MPI
 * library one that can reach it. */
static void *device;

int PMPI_Allgather(const void *sendbuf, int sendcount, MPI_Datatype sendtype, void *recvbuf,
                   int recvcount, MPI_Datatype recvtype, MPI_Comm comm) {
    return REAL(PMPI_Allgather)(device && sendbuf == device ? input : sendbuf, sendcount, sendtype,
                                recvbuf, recvcount, recvtype, comm);
}

static void gather_from_gpu(void) {
    device = mmap(NULL, sizeof input, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    BLOCKING(false, sizeof output, Allgather, rank == 1 ? device : input, COUNT, MPI_INT, output,
             COUNT, MPI_INT);
}

static void one_of_each(bool scatters, bool gathers) {
    GATHER(gathers, input, COUNT, MPI_INT, output, COUNT, MPI_INT);
    SCATTER_BLOCK(scatters, sizeof output, input, output, COUNT, MPI_INT, MPI_SUM);
}

int main(int argc, char **argv) {
    int level;
    MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &level);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    CHECK(size <= MAX_RANKS && argc == 2 + size);
    /* The MPI library goes on in shared memory. */
    CHECK(!setns(open(argv[2 + rank], O_RDONLY), CLONE_NEWNET));
    if (!strcmp(argv[1], "all")) {
        reduce_scatters();
        all_gathers();
        different_datatypes();
        large_counts();
        verdicts();
        short_lived_communicator();
        gather_from_gpu();
        one_of_each(true, true);
    } else if (!strcmp(argv[1], "gpu")) {
        gather_from_gpu();
        CHECK(joins == 0);
    } else if (!strcmp(argv[1], "only_scatters")) {
        one_of_each(true, false);
    } else {
        one_of_each(false, false);
        CHECK(joins == (strcmp(argv[1], "no_fit_job") == 0 ? 1 : 0));
    }
    MPI_Finalize();
}

/* NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker) */
