/* The data path: write each message to the switch, and wait for it to write back the sum. */
#include <poll.h>
#include <stdlib.h>
#include <time.h>

#include "worker.h"

/* Work requests in each send and receive queue. Resends can bring several answers at once. */
enum { DEPTH = 64 };

static int64_t now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

void open_device(struct worker *worker, struct ibv_context *device) {
    size_t queues = worker->options.queues, size = worker->options.message_size;
    int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
    uint32_t *memory;
    CHECK(memory = calloc(2 * queues, size));
    CHECK(worker->pd = ibv_alloc_pd(device));
    CHECK(worker->mr = ibv_reg_mr(worker->pd, memory, 2 * queues * size, access));
    CHECK(worker->channel = ibv_create_comp_channel(device));
    CHECK(worker->cq = ibv_create_cq(device, 2 * DEPTH * queues, NULL, worker->channel, 0));
    VERB(ibv_req_notify_cq(worker->cq, 0));
    for (size_t index = 0; index < queues; index++) {
        worker->queues[index].outbox = memory + 2 * index * (size / 4);
        worker->queues[index].inbox = worker->queues[index].outbox + size / 4;
    }
}

struct ibv_qp_init_attr queue_pair_shape(struct worker *worker) {
    return (struct ibv_qp_init_attr){
        .qp_type = IBV_QPT_UC,
        .send_cq = worker->cq,
        .recv_cq = worker->cq,
        .sq_sig_all = 1,
        .cap = {.max_send_wr = DEPTH, .max_recv_wr = DEPTH, .max_send_sge = 1, .max_recv_sge = 1},
    };
}

/* A write with an immediate uses up a receive, though it needs no buffer. */
static void post_receive(struct worker *worker, struct queue *queue) {
    struct ibv_recv_wr request = {.wr_id = queue - worker->queues}, *bad;
    VERB(ibv_post_recv(queue->qp, &request, &bad));
}

void post_receives(struct worker *worker, struct queue *queue) {
    for (int posted = 0; posted < DEPTH; posted++)
        post_receive(worker, queue);
}

/* The message id, then two exponents. Integers need none. */
static __be32 immediate(const struct queue *queue) {
    return htobe32((uint32_t)__builtin_bswap16(queue->message_id) << 16);
}

static void send_message(struct worker *worker, struct queue *queue) {
    struct ibv_sge data = {(uintptr_t)queue->outbox, worker->options.message_size, worker->mr->lkey};
    struct ibv_send_wr *bad, request = {
        .opcode = IBV_WR_RDMA_WRITE_WITH_IMM,
        .sg_list = &data,
        .num_sge = 1,
        .imm_data = immediate(queue),
        /* The switch writes the sum back to this address, and reads the rkey as a pool index. */
        .wr.rdma.remote_addr = (uintptr_t)queue->inbox,
        .wr.rdma.rkey = queue->first_slot << 1 | (queue->message_id & 1),
    };
    VERB(ibv_post_send(queue->qp, &request, &bad));
    queue->resend_at = now_ms() + worker->options.timeout_ms;
}

/* Sends the message that starts at `offset`, padded with zeros, if there is one. */
static void start_message(struct worker *worker, struct queue *queue, size_t offset,
                          const uint32_t *values, size_t count) {
    queue->offset = offset;
    queue->resend_at = 0;
    if (offset >= count)
        return;
    for (size_t at = 0; at < worker->options.message_size / 4; at++)
        queue->outbox[at] = offset + at < count ? htobe32(values[offset + at]) : 0;
    send_message(worker, queue);
}

/* Resends what is overdue, then sleeps until a completion or the next timeout. */
static void resend_and_wait(struct worker *worker) {
    int64_t now = now_ms(), wake_at = now + worker->options.timeout_ms;
    for (size_t index = 0; index < worker->options.queues; index++) {
        struct queue *queue = &worker->queues[index];
        if (queue->resend_at && queue->resend_at <= now) {
            exit_if_disconnected(queue);
            send_message(worker, queue);
            worker->resends++;
        } else if (queue->resend_at && queue->resend_at < wake_at) {
            wake_at = queue->resend_at;
        }
    }
    if (poll(&(struct pollfd){.fd = worker->channel->fd, .events = POLLIN}, 1, wake_at - now) > 0) {
        struct ibv_cq *cq;
        void *context;
        CHECK(ibv_get_cq_event(worker->channel, &cq, &context) == 0);
        ibv_ack_cq_events(cq, 1);
        VERB(ibv_req_notify_cq(cq, 0));
    }
}

/* Replaces `values` with their wrapping sum over all ranks, which must give the same `count`. */
void allreduce(struct worker *worker, uint32_t *values, size_t count) {
    size_t queues = worker->options.queues, per_message = worker->options.message_size / 4;
    for (size_t index = 0; index < queues; index++)
        start_message(worker, &worker->queues[index], index * per_message, values, count);

    for (size_t missing = (count + per_message - 1) / per_message; missing > 0;) {
        struct ibv_wc done;
        int found = ibv_poll_cq(worker->cq, 1, &done);
        if (found == 0) {
            resend_and_wait(worker);
            continue;
        }
        if (found < 0 || done.status != IBV_WC_SUCCESS)
            errx(1, "%s", found < 0 ? "cannot poll completions" : ibv_wc_status_str(done.status));
        if (done.opcode != IBV_WC_RECV_RDMA_WITH_IMM)
            continue;

        struct queue *queue = &worker->queues[done.wr_id];
        post_receive(worker, queue);
        if (done.imm_data != immediate(queue))
            continue; /* a second answer to a message that was resent */
        for (size_t at = 0; at < per_message && queue->offset + at < count; at++)
            values[queue->offset + at] = be32toh(queue->inbox[at]);
        missing--;
        queue->message_id++;
        start_message(worker, queue, queue->offset + queues * per_message, values, count);
    }
}
