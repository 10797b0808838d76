/* A SwitchML worker on libibverbs and librdmacm. Every error prints its cause and exits. */
#ifndef WORKER_H
#define WORKER_H

#include <err.h>
#include <errno.h>
#include <rdma/rdma_cma.h>
#include <stdbool.h>
#include <stdint.h>

struct options {
    struct sockaddr_in switch_address; /* its port is the job's controller port */
    struct sockaddr_in local_address;  /* all zero to let the routing table choose */
    uint64_t job_id;
    uint16_t rank, workers, queues;
    uint32_t message_size; /* in bytes */
    int timeout_ms;        /* before a message is sent again */
    bool external_qp;      /* connect with RDMA_PS_TCP instead of RDMA_PS_IB */
};

/* A queue pair has one message in flight, and slots of its own on the switch. */
struct queue {
    struct rdma_cm_id *id;
    struct ibv_qp *qp;
    uint32_t first_slot;
    uint32_t *outbox, *inbox; /* one message each */
    uint16_t message_id;      /* counts messages; its low bit picks the slots' set */
    size_t offset;            /* where the message in flight lies in the caller's values */
    int64_t resend_at;        /* in milliseconds; 0 while the queue is idle */
};

struct worker {
    struct options options;
    struct ibv_pd *pd;
    struct ibv_comp_channel *channel;
    struct ibv_cq *cq;
    struct ibv_mr *mr;
    struct queue *queues;
    unsigned long resends;
};

/* connect.c: joining and leaving a job. */
void join_job(struct worker *worker);
void exit_if_disconnected(struct queue *queue);
void leave_job(struct worker *worker);

/* allreduce.c: the data path. */
void open_device(struct worker *worker, struct ibv_context *device);
struct ibv_qp_init_attr queue_pair_shape(struct worker *worker);
void post_receives(struct worker *worker, struct queue *queue);
void allreduce(struct worker *worker, uint32_t *values, size_t count);

/* For calls that leave their error in errno. */
#define CHECK(succeeded) ((succeeded) ? (void)0 : err(1, "%s", #succeeded))
/* For calls that return it. */
#define VERB(call) ((errno = (call)) ? err(1, "%s", #call) : (void)0)

#endif
