/* Joins a job through the Connection Manager. docs/tofino/roce.md describes the private data. */
#include <poll.h>
#include <string.h>

#include "worker.h"

struct join {
    char magic[4];
    uint8_t version, reserved;
    __be16 packet_size;
    __be64 job_id;
    __be16 rank, workers, queue, queues;
    __be32 rkey, message_size;
};

struct grant {
    char magic[4];
    uint8_t version, reserved;
    __be16 packet_size;
    __be32 first_slot, slots;
};

/* With RDMA_PS_TCP, librdmacm gives the attributes of an RC queue pair. Ours takes the UC ones. */
static void move_external_qp(struct queue *queue, enum ibv_qp_state state) {
    struct ibv_qp_attr attributes = {.qp_state = state};
    int mask, rc_only = IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER | IBV_QP_TIMEOUT |
                        IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
    CHECK(rdma_init_qp_attr(queue->id, &attributes, &mask) == 0);
    attributes.qp_access_flags = IBV_ACCESS_REMOTE_WRITE;
    VERB(ibv_modify_qp(queue->qp, &attributes, mask & ~rc_only));
}

static void create_queue_pair(struct worker *worker, struct queue *queue) {
    struct options *options = &worker->options;
    struct rdma_addrinfo endpoint = {
        .ai_family = AF_INET,
        .ai_port_space = options->external_qp ? RDMA_PS_TCP : RDMA_PS_IB,
        .ai_qp_type = options->external_qp ? IBV_QPT_RC : IBV_QPT_UC,
        .ai_dst_addr = (struct sockaddr *)&options->switch_address,
        .ai_dst_len = sizeof options->switch_address,
    };
    if (options->local_address.sin_family) {
        endpoint.ai_src_addr = (struct sockaddr *)&options->local_address;
        endpoint.ai_src_len = sizeof options->local_address;
    }
    if (rdma_create_ep(&queue->id, &endpoint, NULL, NULL))
        err(1, "no RDMA device reaches the switch (see `rdma link`, and try ping)");
    if (!worker->pd)
        open_device(worker, queue->id->verbs);

    struct ibv_qp_init_attr shape = queue_pair_shape(worker);
    if (options->external_qp) {
        CHECK(queue->qp = ibv_create_qp(worker->pd, &shape));
        move_external_qp(queue, IBV_QPS_INIT);
    } else {
        CHECK(rdma_create_qp(queue->id, worker->pd, &shape) == 0);
        queue->qp = queue->id->qp;
    }
    post_receives(worker, queue);
}

static void connect_queue_pair(struct worker *worker, struct queue *queue) {
    struct options *options = &worker->options;
    struct join join = {
        .magic = {'S', 'W', 'M', 'L'},
        .version = 1,
        .job_id = htobe64(options->job_id),
        .rank = htobe16(options->rank),
        .workers = htobe16(options->workers),
        .queue = htobe16(queue - worker->queues),
        .queues = htobe16(options->queues),
        .rkey = htobe32(worker->mr->rkey),
        .message_size = htobe32(options->message_size),
    };
    struct rdma_conn_param request = {
        .private_data = &join, .private_data_len = sizeof join, .qp_num = queue->qp->qp_num};
    int failed = rdma_connect(queue->id, &request);
    struct rdma_cm_event *answer = queue->id->event;
    if (failed && answer && answer->event == RDMA_CM_EVENT_REJECTED)
        errx(1, "rejected with reason %d: %.*s", answer->status,
             answer->param.conn.private_data_len, (const char *)answer->param.conn.private_data);
    if (failed)
        err(1, "cannot connect to the switch");

    struct grant grant;
    if (answer->param.conn.private_data_len < sizeof grant ||
        memcmp(answer->param.conn.private_data, "SWML\1", 5))
        errx(1, "what answered is not an swml switch");
    memcpy(&grant, answer->param.conn.private_data, sizeof grant);
    queue->first_slot = be32toh(grant.first_slot);

    if (options->external_qp) {
        move_external_qp(queue, IBV_QPS_INIT);
        move_external_qp(queue, IBV_QPS_RTR);
        move_external_qp(queue, IBV_QPS_RTS);
        CHECK(rdma_establish(queue->id) == 0);
    }
}

void join_job(struct worker *worker) {
    for (size_t index = 0; index < worker->options.queues; index++) {
        create_queue_pair(worker, &worker->queues[index]);
        connect_queue_pair(worker, &worker->queues[index]);
    }
}

void exit_if_disconnected(struct queue *queue) {
    struct rdma_cm_event *event;
    if (poll(&(struct pollfd){.fd = queue->id->channel->fd, .events = POLLIN}, 1, 0) <= 0)
        return;
    CHECK(rdma_get_cm_event(queue->id->channel, &event) == 0);
    if (event->event == RDMA_CM_EVENT_DISCONNECTED)
        errx(1, "the switch disconnected: it has stopped, or the job was reset or replaced");
    rdma_ack_cm_event(event);
}

/* Linux sends a DREQ for an id that is destroyed, and does not make us wait for the answer. */
void leave_job(struct worker *worker) {
    for (size_t index = 0; index < worker->options.queues; index++) {
        struct queue *queue = &worker->queues[index];
        if (worker->options.external_qp)
            VERB(ibv_destroy_qp(queue->qp));
        rdma_destroy_ep(queue->id);
    }
}
