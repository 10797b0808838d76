/* Allreduce, reduce-scatter and all-gather through a SwitchML switch.
 *
 * Every rank must make the same calls in the same order, with the same type, operator and count.
 * All ranks get the same bits. Any thread may call any function, and a process may have many
 * workers. A forked child cannot use its parent's. docs/reference/c.md has the rest.
 *
 * SPDX-License-Identifier: Apache-2.0 */
#ifndef SWML_H
#define SWML_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The number in the library's soname. It changes when a built program would stop working. New
 * functions, new values of an enum and new fields at the end of a struct do not change it. */
#define SWML_ABI_VERSION 1

/* One rank of a job. */
typedef struct swml_worker swml_worker;
/* A call that has been started. */
typedef struct swml_call swml_call;

/* After anything but SWML_OK, swml_last_error has the cause and a fix. */
typedef enum swml_status {
    SWML_OK = 0,
    SWML_ERROR_INVALID = 1,     /* an argument or an option cannot work */
    SWML_ERROR_UNREACHABLE = 2, /* the controller does not answer, or packets do not get through */
    SWML_ERROR_REFUSED = 3,     /* the controller has refused this rank */
    SWML_ERROR_TIMEOUT = 4,     /* not every rank has joined, or a call has made no progress */
    SWML_ERROR_MISMATCH = 5,    /* the ranks differ in the call, type, operator or count */
    SWML_ERROR_JOB_ENDED = 6,   /* a rank has left, the job was reset, or the daemon has stopped */
    SWML_ERROR_CANCELLED = 7,
    SWML_ERROR_POISONED = 8,    /* an earlier call of this worker has failed */
    SWML_ERROR_SYSTEM = 9,      /* a system call has failed */
    SWML_ERROR_INTERNAL = 10,   /* the library has a bug */
    SWML_ERROR_OVER_LIMIT = 11  /* the job has too many hosts; all of its ranks get this */
} swml_status;

typedef enum swml_type {
    SWML_I32 = 0,
    SWML_I64 = 1,
    SWML_F16 = 2,
    SWML_BF16 = 3,
    SWML_F32 = 4,
    SWML_F64 = 5,
    SWML_F32_AS_BF16 = 6, /* floats in memory, which travel as bf16 and are rounded to it */
    /* These travel as 8-bit floats, in sums and averages only. See docs/concepts/floats.md. */
    SWML_F32_AS_MXFP8 = 7,
    SWML_BF16_AS_MXFP8 = 8,
    SWML_BYTE = 9 /* for an all-gather of any other type */
} swml_type;

/* Integer sums wrap, and SWML_AVG is for floats only. */
typedef enum swml_op { SWML_SUM = 0, SWML_MIN = 1, SWML_MAX = 2, SWML_AVG = 3 } swml_op;

/* Returns true to end a wait. See `should_stop` below. */
typedef bool swml_should_stop(void *context);

/* Begin with swml_default_options. NULL and 0 stand for the defaults, which are in brackets.
 *
 * A job of several ranks needs a name that no other launch has, unless torchrun, srun or Open MPI
 * 4's mpirun has started exactly these ranks, or they use swml_join_through. A Tofino takes
 * none. See docs/concepts/jobs.md. */
typedef struct swml_options {
    size_t size;              /* of this struct, as the program was compiled */
    const char *controller;   /* HOST[:PORT], or several with commas [SWML_CONTROLLER] */
    const char *job;          /* the name that the ranks meet under [SWML_JOB; see below] */
    const char *interface;    /* the one that leads to the switch [the routing table's] */
    const char *rendezvous;   /* rank 0's HOST[:PORT], if there is no daemon [SWML_RENDEZVOUS] */
    uint64_t timeout_ms;      /* for the daemon and all ranks to join [SWML_TIMEOUT, or 60 s] */
    uint64_t call_timeout_ms; /* for any progress in a call, up to SWML_MAX_TIMEOUT_MS [the same] */
    int32_t rank;             /* from 0, or -1 for the launcher's */
    uint32_t workers;         /* the number of ranks [the launcher's] */
    uint32_t payload;         /* bytes of values in a packet [what fills the MTU] */
    uint32_t window;          /* the most packets in flight [what the switch and the host hold] */
    uint32_t flags;           /* a sum of the flags below [embedding as the variable says] */
    uint32_t reserved;        /* must be 0 */
    const char *ip;           /* the address to send from, IPv4 or IPv6 [the interface's] */
    /* Joining, blocking calls and swml_leave ask this ten times a second, on the thread that waits.
     * After true, the first two cancel the worker, and the last stops serving the other ranks. */
    swml_should_stop *should_stop;
    void *context;            /* the argument of should_stop */
} swml_options;

#define SWML_MAX_TIMEOUT_MS (UINT64_C(365) * 24 * 3600 * 1000)

#define SWML_EMBED 1u         /* each host serves a share, and its ranks first reduce in memory */
#define SWML_ROCE 2u          /* send RoCE in place of UDP, which needs CAP_NET_RAW */
#define SWML_TOFINO_FORMAT 4u /* use the Tofino's set-up and format with any switch */
#define SWML_EMBED_IF_ABLE 8u /* embed, but give way to a Tofino, the two above and SWML_EMBED=0 */
#define SWML_NO_EMBED 16u     /* do not embed, whatever the variable says */
#define SWML_VERBOSE 32u      /* if this is the process's first job, SWML_LOG defaults to info */
#define SWML_PATIENT 64u      /* joining waits for the other ranks as long as a call does */

static inline swml_options swml_default_options(void) {
    swml_options options;
    memset(&options, 0, sizeof options);
    options.size = sizeof options;
    options.rank = -1;
    return options;
}

typedef enum swml_counter {
    SWML_PACKETS_SENT = 0, /* with the retransmissions, and without the queries */
    SWML_RETRANSMISSIONS = 1,
    SWML_QUERIES = 2,
    SWML_IGNORED_REPLIES = 3
} swml_counter;

typedef enum swml_variable {
    SWML_VARIABLE_CONTROLLER = 0, /* it reads as 1 if it is set */
    SWML_VARIABLE_EMBED = 1,
    SWML_VARIABLE_MPI_MIN_BYTES = 2,
    SWML_VARIABLE_TIMEOUT_MS = 3
} swml_variable;

/* A server that reduces a part of each call. */
typedef struct swml_share {
    char address[64]; /* a daemon's controller, or an embedded share's UDP socket */
    float fraction;   /* the part of a large call that it gets now */
    bool is_embedded;
} swml_share;

/* The library's release, such as "0.2.0". */
const char *swml_version(void);

/* The text of this thread's latest failure. It is valid until the next. */
const char *swml_last_error(void);

/* Whether calls take this buffer. They do not take a GPU's memory, or any that the CPU cannot read.
 * Pinned memory and CUDA's managed memory count as the host's. */
bool swml_is_host_memory(const void *buffer, size_t bytes);

/* Reads an SWML_ variable as the library does. If that is unset, *value stays as it is. */
swml_status swml_read_variable(swml_variable variable, uint64_t *value);

/* Returns once every rank has joined. On failure it sets *worker to NULL. */
swml_status swml_join(const swml_options *options, swml_worker **worker);

/* Writes every rank's `own` bytes to `all`, in rank order, and returns 0 on success. */
typedef int swml_all_gather(void *context, const void *own, void *all, size_t bytes_each);

/* As swml_join, but the ranks meet through the program's all-gather, and need no name and no
 * rendezvous. A daemon lists the job under the option `job`, SWML_JOB or else `label`, if not NULL.
 *
 * It calls `all_gather` once, on this thread. So that the others do not wait, it does so even with
 * bad options, unless those leave the rank or the number of ranks unknown. */
swml_status swml_join_through(const swml_options *options, const char *label,
                              swml_all_gather *all_gather, void *context, swml_worker **worker);

/* Cancels the unfinished calls, leaves the job and frees the worker, which may be NULL. No other
 * thread may be using it. The handles of its calls stay valid until swml_wait.
 *
 * It first waits until the other ranks have their results. A rank does so too if the process exits
 * with status 0 and has not called this. */
void swml_leave(swml_worker *worker);

/* Reduces `count` elements on this thread, after the calls that were started before.
 *
 * The buffers must be in host memory, be aligned for the type, and either be the same or not
 * overlap. If a call fails, even for a bad argument, its output is undefined and the job is over:
 * leave, and join again. A bad argument does not affect the calls that were started before. */
swml_status swml_allreduce(swml_worker *worker, const void *input, void *output, size_t count,
                           swml_type type, swml_op op);

/* Begins the same on a thread of the worker's own. On failure it sets *call to NULL.
 *
 * Any number of calls can be in progress, and they end in order. The buffers are the call's until
 * swml_wait. A call that shares memory with an earlier one gives the result of running after it. */
swml_status swml_allreduce_start(swml_worker *worker, const void *input, void *output, size_t count,
                                 swml_type type, swml_op op, swml_call **call);

/* As swml_allreduce, but `input` has a segment of `count` elements for each rank, and `output` gets
 * the result for this rank's segment. `output` may be that segment of `input`. */
swml_status swml_reduce_scatter(swml_worker *worker, const void *input, void *output, size_t count,
                                swml_type type, swml_op op);
swml_status swml_reduce_scatter_start(swml_worker *worker, const void *input, void *output,
                                      size_t count, swml_type type, swml_op op, swml_call **call);

/* Copies every rank's `count` elements to its segment of every rank's `output`, bit for bit, and so
 * takes no type that is rounded on the way. `input` may be this rank's segment of `output`. */
swml_status swml_allgather(swml_worker *worker, const void *input, void *output, size_t count,
                           swml_type type);
swml_status swml_allgather_start(swml_worker *worker, const void *input, void *output, size_t count,
                                 swml_type type, swml_call **call);

/* Whether swml_wait would return at once. It waits up to `timeout_us` for that. */
bool swml_test(const swml_call *call, uint64_t timeout_us);

/* Waits for the call to end, frees the handle, and returns how the call ended. */
swml_status swml_wait(swml_call *call);

/* Makes the worker's unfinished and later calls fail, and so the other ranks' too. */
void swml_cancel(swml_worker *worker);

/* Changes the option `call_timeout_ms` for the calls that are made from now on. */
swml_status swml_set_call_timeout(swml_worker *worker, uint64_t timeout_ms);

/* The job's name, which is valid until swml_leave. */
const char *swml_job(const swml_worker *worker);

/* Reads a count of packets, from joining until the end of the latest call. */
swml_status swml_read_counter(swml_worker *worker, swml_counter counter, uint64_t *value);

/* Returns the number of shares, and stores for up to `room` the part of a large call each gets. */
size_t swml_read_split(swml_worker *worker, float *fractions, size_t room);

/* Returns the number of shares, and stores up to `room` of them. */
size_t swml_read_shares(swml_worker *worker, swml_share *shares, size_t room);

/* With these, rank 0 of a library that serves unedited programs says what swml does. They print to
 * standard error unless SWML_LOG forbids it. `other` names what carries the remaining bytes. */

/* Prints the job's ranks, hosts, daemons and threads, if this is the process's first such call. */
void swml_announce(swml_worker *worker);

/* Warns with `advice` if most bytes have bypassed swml, and they are many. It does so only once. */
void swml_warn_of_bypass(uint64_t through_swml, uint64_t bypassed, const char *other,
                         const char *advice);

/* Prints the bytes that went each way, and then calls swml_warn_of_bypass. */
void swml_report(uint64_t through_swml, uint64_t bypassed, const char *other, const char *advice);

#ifdef __cplusplus
}
#endif

#endif
