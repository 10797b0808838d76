/* Takes the place of the example's connect.c, for a job that is joined by RdmaSession.
 *
 * The test makes that call. This prints the rkey and each QPN and PSN for it, and reads back the
 * packet size and each of the switch's QPNs and PSNs. */
#include <stdio.h>
#include <string.h>

#include "worker.h"

/* So close to the top that the switch's PSNs wrap. */
enum { FIRST_PSN = 0xfffffa };

static union ibv_gid gid_of(const struct sockaddr_in *address) {
    union ibv_gid gid = {.raw = {[10] = 0xff, 0xff}};
    memcpy(gid.raw + 12, &address->sin_addr, 4);
    return gid;
}

static int gid_index(struct ibv_context *device, union ibv_gid wanted) {
    union ibv_gid gid;
    for (int index = 0; ibv_query_gid(device, 1, index, &gid) == 0; index++)
        if (!memcmp(&gid, &wanted, sizeof gid))
            return index;
    errx(1, "the device has no GID for the address of -b");
}

static uint32_t read_number(void) {
    uint32_t number;
    if (scanf("%u", &number) != 1)
        errx(1, "the switch's answer is cut short");
    return number;
}

void join_job(struct worker *worker) {
    struct options *options = &worker->options;
    struct ibv_device **devices = ibv_get_device_list(NULL);
    struct ibv_context *device;
    CHECK(devices && devices[0] && (device = ibv_open_device(devices[0])));
    open_device(worker, device);

    struct ibv_qp_attr attributes = {
        .qp_state = IBV_QPS_INIT,
        .port_num = 1,
        .qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
        .rq_psn = FIRST_PSN,
        .ah_attr = {.is_global = 1, .port_num = 1, .grh.hop_limit = 64},
    };
    attributes.ah_attr.grh.dgid = gid_of(&options->switch_address);
    attributes.ah_attr.grh.sgid_index = gid_index(device, gid_of(&options->local_address));

    printf("%u", worker->mr->rkey);
    for (struct queue *queue = worker->queues; queue < worker->queues + options->queues; queue++) {
        struct ibv_qp_init_attr shape = queue_pair_shape(worker);
        CHECK(queue->qp = ibv_create_qp(worker->pd, &shape));
        VERB(ibv_modify_qp(queue->qp, &attributes,
                           IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
        post_receives(worker, queue);
        printf(" %u %u", queue->qp->qp_num, FIRST_PSN);
    }
    puts("");
    fflush(stdout);

    uint32_t packet_size = read_number();
    attributes.path_mtu = IBV_MTU_256 + __builtin_ctz(packet_size / 256);
    for (struct queue *queue = worker->queues; queue < worker->queues + options->queues; queue++) {
        queue->first_slot = (queue - worker->queues) * (options->message_size / packet_size);
        attributes.dest_qp_num = read_number();
        attributes.sq_psn = read_number();
        attributes.qp_state = IBV_QPS_RTR;
        VERB(ibv_modify_qp(queue->qp, &attributes,
                           IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                               IBV_QP_RQ_PSN));
        attributes.qp_state = IBV_QPS_RTS;
        VERB(ibv_modify_qp(queue->qp, &attributes, IBV_QP_STATE | IBV_QP_SQ_PSN));
    }
}

/* gRPC has no way to end a job, from either side. */
void exit_if_disconnected(struct queue *queue) { (void)queue; }
void leave_job(struct worker *worker) { (void)worker; }
