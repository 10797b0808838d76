/* An MPI program that runs the case which its argument names. Each call's result is compared with
 * the MPI library's own, and each rank prints how many bytes it has sent through swml. */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <err.h>
#include <fcntl.h>
#include <mpi.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "../../../../worker/c/swml.h"

#define CHECK(condition) ((condition) ? (void)0 : errx(1, "line %d: %s", __LINE__, #condition))
#define BY_SWML(...) check(__LINE__, true, __VA_ARGS__)
#define BY_MPI(...) check(__LINE__, false, __VA_ARGS__)
#define WORLD MPI_COMM_WORLD

/* Four-byte values of this count are just large enough for swml. */
enum { COUNT = 4096 };
enum layout { SEPARATE, IN_PLACE, UNALIGNED_ON_RANK_1 };

static int rank;
static atomic_long bytes_by_swml;
static _Thread_local int calls_by_mpi;

/* To the CPU, a CUDA device's memory is a mapping without any access. */
enum { DEVICE_BYTES = 1 << 23 };
static char* device;

static void open_device(bool is_open) {
    CHECK(!device || !mprotect(device, DEVICE_BYTES, is_open ? PROT_READ | PROT_WRITE : PROT_NONE));
}

/* This definition comes before the MPI library's, and so sees what libswml-mpi passes on. It also
 * makes the library one that can reach the device. */
int PMPI_Allreduce(const void* input, void* output, int count, MPI_Datatype type, MPI_Op op,
                   MPI_Comm comm) {
    calls_by_mpi++;
    __typeof__(PMPI_Allreduce)* real = dlsym(RTLD_NEXT, "PMPI_Allreduce");
    open_device(true);
    int status = real(input, output, count, type, op, comm);
    open_device(false);
    return status;
}

/* Floats get whole numbers of both signs, whose sums are exact in any order. Integers get bits that
 * would be ordered otherwise if they were taken for floats, or for the other signedness. */
static void fill(void* buffer, size_t bytes, MPI_Datatype type) {
    static atomic_uint calls;
    unsigned seed = (unsigned)rank * 1000 + calls++;
    bool is_single = type == MPI_FLOAT || type == MPI_REAL || type == MPI_C_FLOAT_COMPLEX;
    bool is_double = type == MPI_DOUBLE || type == MPI_REAL8 || type == MPI_C_DOUBLE_COMPLEX;
    for (size_t at = 0; at < bytes / (is_double ? 8 : 4); at++) {
        int number = rand_r(&seed) % 2000 - 1000;
        if (is_single)
            ((float*)buffer)[at] = (float)number;
        else if (is_double)
            ((double*)buffer)[at] = number;
        else
            ((int32_t*)buffer)[at] = number * 100003;
    }
}

static void check(int line, bool by_swml, int count, MPI_Datatype type, MPI_Op op, MPI_Comm comm,
                  enum layout layout) {
    MPI_Aint lower, extent;
    MPI_Type_get_extent(type, &lower, &extent);
    size_t bytes = (size_t)(count * extent);
    char *input = calloc(bytes + 1, 1), *expected = calloc(bytes + 1, 1), *room = malloc(bytes + 1);
    char* output = room + (layout == UNALIGNED_ON_RANK_1 && rank == 1);
    fill(input, bytes, type);
    PMPI_Allreduce(input, expected, count, type, op, comm);

    layout == IN_PLACE ? memcpy(output, input, bytes) : memset(output, 0, bytes);
    calls_by_mpi = 0;
    int status =
        MPI_Allreduce(layout == IN_PLACE ? MPI_IN_PLACE : input, output, count, type, op, comm);
    if (status != MPI_SUCCESS || memcmp(output, expected, bytes))
        errx(1, "line %d: rank %d has a wrong result", line, rank);
    if (calls_by_mpi != !by_swml) errx(1, "line %d: rank %d's call went the other way", line, rank);
    bytes_by_swml += by_swml ? (long)bytes : 0;
    free(input), free(expected), free(room);
}

static void exclusive_or(void* input, void* output, int* count, MPI_Datatype* type) {
    int size;
    MPI_Type_size(*type, &size);
    for (int at = 0; at < *count * size; at++) ((char*)output)[at] ^= ((char*)input)[at];
}

static void calls(void) {
    const MPI_Datatype ordered[] = {MPI_INT,    MPI_LONG,    MPI_LONG_LONG, MPI_INT32_T, MPI_FLOAT,
                                    MPI_DOUBLE, MPI_INT64_T, MPI_INTEGER,   MPI_REAL,    MPI_REAL8};
    for (size_t at = 0; at < sizeof ordered / sizeof *ordered; at++) {
        BY_SWML(COUNT + 1, ordered[at], MPI_SUM, WORLD, SEPARATE);
        BY_SWML(COUNT, ordered[at], MPI_MIN, WORLD, IN_PLACE);
        BY_SWML(COUNT, ordered[at], MPI_MAX, WORLD, UNALIGNED_ON_RANK_1);
    }
    BY_SWML(COUNT, MPI_UNSIGNED, MPI_SUM, WORLD, SEPARATE);
    BY_SWML(COUNT, MPI_UINT64_T, MPI_SUM, WORLD, SEPARATE);
    BY_SWML(COUNT, MPI_C_FLOAT_COMPLEX, MPI_SUM, WORLD, SEPARATE);
    BY_SWML(COUNT, MPI_C_DOUBLE_COMPLEX, MPI_SUM, WORLD, IN_PLACE);
    BY_SWML(100 * COUNT, MPI_FLOAT, MPI_SUM, WORLD, IN_PLACE);

    BY_MPI(0, MPI_INT, MPI_SUM, WORLD, SEPARATE);
    BY_MPI(COUNT - 1, MPI_INT, MPI_SUM, WORLD, IN_PLACE);
    BY_MPI(COUNT, MPI_UNSIGNED, MPI_MAX, WORLD, SEPARATE);
    BY_MPI(COUNT, MPI_INT, MPI_BXOR, WORLD, SEPARATE);
    BY_MPI(4 * COUNT, MPI_SHORT, MPI_MAX, WORLD, SEPARATE);
    BY_MPI(COUNT, MPI_2INT, MPI_MAXLOC, WORLD, SEPARATE);

    MPI_Op own;
    MPI_Datatype derived;
    MPI_Op_create(exclusive_or, true, &own);
    MPI_Type_contiguous(2, MPI_INT, &derived);
    MPI_Type_commit(&derived);
    BY_MPI(COUNT, MPI_INT, own, WORLD, SEPARATE);
    BY_MPI(COUNT, derived, own, WORLD, SEPARATE);
}

/* Each worker has a thread of this name. */
static int count_workers(void) {
    int count = 0;
    DIR* tasks = opendir("/proc/self/task");
    for (struct dirent* task; (task = readdir(tasks));) {
        char path[300], name[20];
        sprintf(path, "/proc/self/task/%s/comm", task->d_name);
        FILE* file = fopen(path, "r");
        count += file && fgets(name, sizeof name, file) && !strcmp(name, "swml-control\n");
        if (file) fclose(file);
    }
    closedir(tasks);
    return count;
}

enum { INPUT_ON_GPU = 1, OUTPUT_ON_GPU = 2, IN_PLACE_ON_GPU = 3 };

/* `on_gpu` is for the ranks whose bits are in `ranks`. The others have host memory, and rank 0's is
 * in place. */
static void check_on_gpu(int count, MPI_Datatype type, MPI_Op op, int on_gpu, int ranks) {
    static char host[DEVICE_BYTES], expected[DEVICE_BYTES];
    int size, own = ranks >> rank & 1 ? on_gpu : 0;
    MPI_Type_size(type, &size);
    size_t bytes = (size_t)(count * size);
    char* input = own & INPUT_ON_GPU ? device : host;
    char* output = own & OUTPUT_ON_GPU ? device : host + (own || rank ? DEVICE_BYTES / 2 : 0);
    open_device(true);
    fill(input, bytes, type);
    PMPI_Allreduce(input, expected, count, type, op, WORLD);

    calls_by_mpi = 0;
    CHECK(MPI_Allreduce(input == output ? MPI_IN_PLACE : input, output, count, type, op, WORLD) ==
          MPI_SUCCESS);
    CHECK(calls_by_mpi == 1);
    open_device(true);
    CHECK(!memcmp(output, expected, bytes));
    open_device(false);
}

static void gpu(void) {
    device = mmap(NULL, DEVICE_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(device != MAP_FAILED);
    check_on_gpu(COUNT, MPI_INT, MPI_SUM, IN_PLACE_ON_GPU, 7);
    CHECK(count_workers() == 0);

    /* Small calls vote in another way than large ones, and so does one that follows the GPU's. */
    const MPI_Datatype types[] = {MPI_INT, MPI_LONG, MPI_FLOAT, MPI_DOUBLE};
    const MPI_Op ops[] = {MPI_SUM, MPI_MIN, MPI_MAX};
    for (int at = 0; at < 24; at++) {
        int count = at < 12 ? COUNT : 65 * COUNT;
        BY_SWML(count, types[at % 4], ops[at % 3], WORLD, at % 2 ? IN_PLACE : SEPARATE);
        BY_SWML(count, types[at % 4], ops[at % 3], WORLD, UNALIGNED_ON_RANK_1);
        check_on_gpu(count, types[at % 4], ops[at % 3], 1 + at / 4 % 3, 1 + at % 7);
        check_on_gpu(count, types[at % 4], ops[at % 3], 1 + at % 3, 1 << at % 3);
    }
}

/* A thread takes a moment to get its name, and to vanish. */
static bool has_workers(int count) {
    for (int tries = 0; tries < 3000 && count_workers() != count; tries++) usleep(10000);
    return count_workers() == count;
}

static void* sum_often(void* comm) {
    for (int call = 0; call < 5; call++)
        BY_SWML(COUNT, MPI_INT, MPI_SUM, *(MPI_Comm*)comm, SEPARATE);
    return NULL;
}

static int sum_in_finalize(MPI_Comm comm, int key, void* value, void* state) {
    (void)comm, (void)key, (void)value, (void)state;
    BY_SWML(COUNT, MPI_INT, MPI_SUM, WORLD, SEPARATE);
    return MPI_SUCCESS;
}

static void communicators(void) {
    int key;
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, sum_in_finalize, &key, NULL);
    MPI_Comm_set_attr(MPI_COMM_SELF, key, NULL);

    /* Two halves of one size run side by side, each with its ranks reversed. */
    MPI_Comm half, between, copies[2];
    MPI_Comm_split(WORLD, rank % 2, -rank, &half);
    BY_SWML(COUNT, MPI_INT, MPI_SUM, half, SEPARATE);
    BY_SWML(COUNT, MPI_INT, MPI_SUM, WORLD, SEPARATE);
    MPI_Intercomm_create(half, 0, WORLD, 3 - rank % 2, 0, &between);
    BY_MPI(COUNT, MPI_INT, MPI_SUM, between, SEPARATE);
    BY_MPI(COUNT, MPI_INT, MPI_SUM, MPI_COMM_SELF, SEPARATE);

    /* The second round's communicators get the handles of the first's. */
    for (int round = 0; round < 2; round++) {
        pthread_t threads[2];
        for (int at = 0; at < 2; at++) MPI_Comm_dup(round ? half : WORLD, &copies[at]);
        for (int at = 0; at < 2; at++)
            CHECK(!pthread_create(&threads[at], NULL, sum_often, &copies[at]));
        for (int at = 0; at < 2; at++) pthread_join(threads[at], NULL);
        CHECK(has_workers(4));
        /* With embedded shares, one rank's leaving ends that thread on the others too. */
        MPI_Barrier(WORLD);
        for (int at = 0; at < 2; at++) MPI_Comm_free(&copies[at]);
        CHECK(has_workers(2));
    }
    BY_SWML(COUNT, MPI_INT, MPI_SUM, half, SEPARATE);
}

/* Only rank 1 has few descriptors. With a job for each communicator, it would run out. */
static void many_communicators(void) {
    enum { COMMUNICATORS = 40 };
    static int values[COUNT];
    MPI_Comm copies[COMMUNICATORS];
    CHECK(rank != 1 || !setrlimit(RLIMIT_NOFILE, &(struct rlimit){200, 200}));
    for (int at = 0; at < COMMUNICATORS; at++) {
        MPI_Comm_dup(WORLD, &copies[at]);
        values[0] = rank + 1;
        MPI_Allreduce(MPI_IN_PLACE, values, COUNT, MPI_INT, MPI_SUM, copies[at]);
        CHECK(values[0] == 3);
    }
    BY_SWML(COUNT, MPI_INT, MPI_SUM, copies[0], SEPARATE);
    BY_MPI(COUNT, MPI_INT, MPI_SUM, copies[COMMUNICATORS - 1], SEPARATE);
    for (int at = 0; at < COMMUNICATORS; at++) MPI_Comm_free(&copies[at]);
    BY_SWML(COUNT, MPI_INT, MPI_SUM, WORLD, SEPARATE);
}

static int count_descriptors(void) {
    int count = 0;
    DIR* descriptors = opendir("/proc/self/fd");
    while (readdir(descriptors)) count++;
    closedir(descriptors);
    return count;
}

static void short_lives(void) {
    int before = count_descriptors();
    for (int made = 0; made < 100; made++) {
        MPI_Comm copy;
        MPI_Comm_dup(WORLD, &copy);
        BY_SWML(COUNT, MPI_INT, MPI_SUM, copy, IN_PLACE);
        MPI_Comm_free(&copy);
    }
    /* The MPI library opens a few connections of its own. */
    CHECK(has_workers(0) && count_descriptors() < before + 20);
}

/* Rank 0 frees each communicator right after its sum, and the others only once they have heard from
 * it afterwards, and in another order. One is left to MPI_Finalize. */
static void endings(void) {
    MPI_Comm copies[4];
    for (int at = 0; at < 4; at++) {
        MPI_Comm_dup(WORLD, &copies[at]);
        BY_SWML(4 * COUNT, MPI_FLOAT, MPI_SUM, copies[at], IN_PLACE);
        if (rank == 0) MPI_Comm_free(&copies[at]);
    }
    MPI_Barrier(WORLD);
    for (int at = 3; rank != 0 && at >= 0; at--) MPI_Comm_free(&copies[at]);
    BY_SWML(4 * COUNT, MPI_FLOAT, MPI_SUM, WORLD, IN_PLACE);
}

/* So many real ranks take too long to start. With this, libswml-mpi sees that many more than there
 * are. */
static int absent_ranks;

int PMPI_Comm_size(MPI_Comm comm, int* size) {
    __typeof__(PMPI_Comm_size)* real = dlsym(RTLD_NEXT, "PMPI_Comm_size");
    int status = real(comm, size);
    *size += absent_ranks;
    return status;
}

/* With this set, joining ends as it does for a job on too many hosts. */
static bool has_too_many_hosts;

swml_status swml_join_through(const swml_options* options, const char* label,
                              swml_all_gather* all_gather, void* context, swml_worker** worker) {
    __typeof__(swml_join_through)* real = dlsym(RTLD_NEXT, "swml_join_through");
    return has_too_many_hosts ? SWML_ERROR_OVER_LIMIT
                              : real(options, label, all_gather, context, worker);
}

static void many_ranks(void) {
    absent_ranks = 127;
    has_too_many_hosts = getenv("TOO_MANY_HOSTS");
    BY_MPI(COUNT, MPI_INT, MPI_SUM, WORLD, SEPARATE);
    BY_MPI(COUNT, MPI_INT, MPI_SUM, WORLD, IN_PLACE);
}

/* While a rank sleeps in here, no peer's message or one-sided call is served. */
static int sleeps;

bool swml_test(const swml_call* call, uint64_t timeout_us) {
    __typeof__(swml_test)* real = dlsym(RTLD_NEXT, "swml_test");
    sleeps += timeout_us > 0;
    return real(call, timeout_us);
}

/* Rank 1 comes to each sum only after a message which rank 0 has merely begun to send. Rank 0 also
 * has a message that it has not received yet, at which a careless probe would stop. */
static void progress(void) {
    static char message[1 << 22];
    static int values[16 * COUNT];
    for (int call = 0; call < 2; call++) {
        MPI_Request request = MPI_REQUEST_NULL;
        if (rank == 0) {
            MPI_Probe(1, 1, WORLD, MPI_STATUS_IGNORE);
            MPI_Isend(message, sizeof message, MPI_CHAR, 1, 0, WORLD, &request);
        } else {
            MPI_Isend(NULL, 0, MPI_CHAR, 0, 1, WORLD, &request);
            usleep(100000);
            MPI_Recv(message, sizeof message, MPI_CHAR, 0, 0, WORLD, MPI_STATUS_IGNORE);
        }
        values[0] = rank + 1;
        sleeps = 0;
        MPI_Allreduce(MPI_IN_PLACE, values, 16 * COUNT, MPI_INT, MPI_SUM, WORLD);
        CHECK(values[0] == 3 && calls_by_mpi == 0 && sleeps <= 1);
        bytes_by_swml += sizeof values;
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        if (rank == 0) MPI_Recv(NULL, 0, MPI_CHAR, 1, 1, WORLD, MPI_STATUS_IGNORE);
    }
}

/* Rank 1 is late for the call that joins, and then for another. */
static void late(void) {
    static int values[COUNT];
    BY_MPI(1, MPI_INT, MPI_SUM, WORLD, SEPARATE);
    calls_by_mpi = 0;
    for (int call = 0; call < 2; call++) {
        sleep(rank == 1 ? 5 : 0);
        values[0] = rank + 1;
        MPI_Allreduce(MPI_IN_PLACE, values, COUNT, MPI_INT, MPI_SUM, WORLD);
        CHECK(values[0] == 3 && calls_by_mpi == 0);
        bytes_by_swml += sizeof values;
    }
}

/* It sums until rank 0 finds the file "enough", and then once more. */
static void until_told(void) {
    FILE* file = rank == 0 ? fopen("rank-0.pid", "w") : NULL;
    CHECK(rank || (file && fprintf(file, "%d", getpid()) > 0 && !fclose(file)));
    for (int is_told = 0; !is_told;) {
        is_told = !access("enough", F_OK);
        MPI_Bcast(&is_told, 1, MPI_INT, 0, WORLD);
        BY_SWML(16 * COUNT, MPI_INT, MPI_SUM, WORLD, IN_PLACE);
    }
}

/* One MiB goes through swml, and 64 MiB have an operator that it lacks. */
static void bypassing(void) {
    BY_SWML(1 << 18, MPI_INT, MPI_SUM, WORLD, IN_PLACE);
    BY_MPI(1 << 24, MPI_INT, MPI_BXOR, WORLD, IN_PLACE);
}

static int errors_handled;

static void handle(MPI_Comm* comm, int* code, ...) {
    errors_handled += *comm == WORLD && *code == MPI_ERR_OTHER;
}

static void errors(void) {
    static int values[COUNT];
    MPI_Errhandler handler;
    MPI_Comm_create_errhandler(handle, &handler);
    MPI_Comm_set_errhandler(WORLD, handler);
    CHECK(MPI_Allreduce(values, MPI_IN_PLACE, COUNT, MPI_INT, MPI_SUM, WORLD) == MPI_ERR_BUFFER);
    CHECK(MPI_Allreduce(MPI_IN_PLACE, values, COUNT, MPI_INT, MPI_SUM, MPI_COMM_NULL) ==
          MPI_ERR_COMM);

    MPI_Op differing = rank ? MPI_MAX : MPI_SUM;
    CHECK(MPI_Allreduce(MPI_IN_PLACE, values, COUNT, MPI_INT, differing, WORLD) == MPI_ERR_OTHER);
    CHECK(MPI_Allreduce(MPI_IN_PLACE, values, COUNT, MPI_INT, MPI_SUM, WORLD) == MPI_ERR_OTHER);
    CHECK(errors_handled == 2);
    BY_MPI(1, MPI_INT, MPI_SUM, WORLD, SEPARATE);
}

int main(int argc, char** argv) {
    int level;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &level);
    CHECK(argc == 2 && level == MPI_THREAD_MULTIPLE);
    MPI_Comm_rank(WORLD, &rank);
    /* The MPI library goes on in shared memory, and swml sees separate hosts. */
    if (getenv("NETNS")) CHECK(!setns(open(getenv("NETNS"), O_RDONLY), CLONE_NEWNET));
    if (!strcmp(argv[1], "calls"))
        calls();
    else if (!strcmp(argv[1], "gpu"))
        gpu();
    else if (!strcmp(argv[1], "many_communicators"))
        many_communicators();
    else if (!strcmp(argv[1], "short_lives"))
        short_lives();
    else if (!strcmp(argv[1], "endings"))
        endings();
    else if (!strcmp(argv[1], "many_ranks"))
        many_ranks();
    else if (!strcmp(argv[1], "communicators"))
        communicators();
    else if (!strcmp(argv[1], "progress"))
        progress();
    else if (!strcmp(argv[1], "late"))
        late();
    else if (!strcmp(argv[1], "until_told"))
        until_told();
    else if (!strcmp(argv[1], "bypassing"))
        bypassing();
    else if (!strcmp(argv[1], "errors"))
        errors();
    else if (!strcmp(argv[1], "one_value_by_swml"))
        BY_SWML(1, MPI_INT, MPI_SUM, WORLD, SEPARATE);
    else
        BY_MPI(1, MPI_INT, MPI_SUM, WORLD, SEPARATE);
    MPI_Finalize();
    CHECK(has_workers(0));
    printf("%ld\n", (long)bytes_by_swml);
}
