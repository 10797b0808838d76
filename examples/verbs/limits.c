/* Asks a switch for its limits with a SIDR_REQ, which joins nothing. */
#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "worker.h"

struct limits {
    char magic[4];
    uint8_t version, reserved;
    __be16 packet_size;
    __be32 workers, slots;
};

int main(int argc, char **argv) {
    struct sockaddr_in address = {AF_INET, htons(argc == 3 ? atoi(argv[2]) : 50099), {0}, {0}};
    if (argc < 2 || argc > 3 || inet_pton(AF_INET, argv[1], &address.sin_addr) != 1)
        errx(2, "usage: limits SWITCH_IP [PORT]");
    struct rdma_addrinfo endpoint = {
        .ai_family = AF_INET,
        .ai_port_space = RDMA_PS_UDP,
        .ai_qp_type = IBV_QPT_UD,
        .ai_dst_addr = (struct sockaddr *)&address,
        .ai_dst_len = sizeof address,
    };
    struct rdma_cm_id *id;
    if (rdma_create_ep(&id, &endpoint, NULL, NULL))
        err(1, "no RDMA device reaches the switch (see `rdma link`, and try ping)");

    int failed = rdma_connect(id, &(struct rdma_conn_param){0});
    struct limits limits;
    if (!id->event || id->event->param.ud.private_data_len < sizeof limits)
        errx(1, "the switch did not answer");
    struct rdma_ud_param *answer = &id->event->param.ud;
    if (failed || memcmp(answer->private_data, "SWML\1", 5))
        errx(1, "refused: %.*s", answer->private_data_len, (const char *)answer->private_data);
    memcpy(&limits, answer->private_data, sizeof limits);
    printf("packets of %u B, %u workers, %u slots\n", be16toh(limits.packet_size),
           be32toh(limits.workers), be32toh(limits.slots));
}
