/* Sums made-up integers with the other ranks, and checks every element of the result. */
#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "worker.h"

static const char USAGE[] =
    "usage: allreduce [OPTION]... SWITCH_IP JOB_ID RANK WORKERS\n"
    "  -p PORT   the job's controller port (50099)\n"
    "  -b IP     the local address to use\n"
    "  -n COUNT  integers to sum (100000)\n"
    "  -c CALLS  times to do so (3)\n"
    "  -q COUNT  queue pairs (4)\n"
    "  -m BYTES  the size of a message (1024)\n"
    "  -t MS     the wait before a message is sent again (100)\n"
    "  -x        connect an external queue pair with RDMA_PS_TCP, instead of using RDMA_PS_IB\n";

static uint64_t number(const char *text, uint64_t least, uint64_t most) {
    char *end;
    errno = 0;
    uint64_t value = strtoull(text, &end, 10);
    if (errno || *text < '0' || *text > '9' || *end || value < least || value > most)
        errx(2, "%s is not a number from %ju to %ju", text, (uintmax_t)least, (uintmax_t)most);
    return value;
}

static struct sockaddr_in address(const char *ip, uint16_t port) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(port)};
    if (inet_pton(AF_INET, ip, &address.sin_addr) != 1)
        errx(2, "%s is not an IPv4 address", ip);
    return address;
}

/* Differs with the rank, the call and the position, so that nothing misplaced goes unseen. */
static uint32_t made_up(uint32_t rank, uint32_t call, uint32_t at) {
    uint32_t mixed = (at + 1) * 2654435761u + (rank + 1) * 40503u * (at | 1) + call * 977u;
    return mixed ^ mixed >> 13;
}

int main(int argc, char **argv) {
    struct options options = {.queues = 4, .message_size = 1024, .timeout_ms = 100};
    uint16_t port = 50099;
    uint32_t count = 100000, calls = 3;
    for (int flag; (flag = getopt(argc, argv, "p:b:n:c:q:m:t:x")) != -1;) {
        switch (flag) {
        case 'p': port = number(optarg, 1, UINT16_MAX); break;
        case 'b': options.local_address = address(optarg, 0); break;
        case 'n': count = number(optarg, 1, UINT32_MAX); break;
        case 'c': calls = number(optarg, 1, UINT32_MAX); break;
        case 'q': options.queues = number(optarg, 1, UINT16_MAX); break;
        case 'm': options.message_size = number(optarg, 128, 1 << 26); break;
        case 't': options.timeout_ms = number(optarg, 1, INT32_MAX); break;
        case 'x': options.external_qp = true; break;
        default: return fputs(USAGE, stderr), 2;
        }
    }
    if (argc - optind != 4)
        return fputs(USAGE, stderr), 2;
    options.switch_address = address(argv[optind], port);
    options.job_id = number(argv[optind + 1], 0, UINT64_MAX);
    options.rank = number(argv[optind + 2], 0, UINT16_MAX);
    options.workers = number(argv[optind + 3], 1, UINT16_MAX);

    struct worker worker = {.options = options};
    uint32_t *values;
    CHECK(worker.queues = calloc(options.queues, sizeof *worker.queues));
    CHECK(values = calloc(count, sizeof *values));
    join_job(&worker);
    fprintf(stderr, "rank %u has joined\n", options.rank);

    for (uint32_t call = 0; call < calls; call++) {
        for (uint32_t at = 0; at < count; at++)
            values[at] = made_up(options.rank, call, at);
        allreduce(&worker, values, count);
        for (uint32_t at = 0; at < count; at++) {
            uint32_t sum = 0;
            for (uint32_t rank = 0; rank < options.workers; rank++)
                sum += made_up(rank, call, at);
            if (values[at] != sum)
                errx(1, "element %u of call %u is %u instead of %u", at, call, values[at], sum);
        }
    }
    leave_job(&worker);
    printf("%u sums of %u integers were exact, after %lu resends\n", calls, count, worker.resends);
}
