/* DPDK's inline functions and large structures, behind calls that each handle a whole burst.
 * shim.rs declares everything here that is not static. Errors are negative errno values. */

#ifndef _GNU_SOURCE
#define _GNU_SOURCE /* For fopencookie. */
#endif

#include <rte_config.h>

#include <rte_dev.h>
#include <rte_devargs.h>
#include <rte_eal.h>
#include <rte_errno.h>
#include <rte_ethdev.h>
#include <rte_lcore.h>
#include <rte_log.h>
#include <rte_mbuf.h>
#include <rte_version.h>

#define MAX_BURST 64

struct swml_frame {
    struct rte_mbuf *mbuf;
    uint8_t *data;
    uint32_t len, body_len;
};

struct swml_link {
    struct rte_mbuf *head, *body;
    uint16_t body_len, references;
};

struct swml_description {
    char name[64], driver[64], arguments[256];
    uint8_t mac[6];
    uint16_t max_queues, max_mtu;
    uint32_t kernel_index;
    int32_t numa_node;
    bool has_rss, can_chain;
};

struct swml_setup {
    uint16_t rx_queues, tx_queues, rx_ring, tx_ring, mtu, buffer_len;
    bool rings_hold_mbufs, scatters, chains, owns_mtu;
};

struct swml_counters {
    uint64_t missed, rx_errors, tx_errors;
};

int swml_init(int argc, char **argv)
{
    return rte_eal_init(argc, argv) < 0 ? -rte_errno : 0;
}

int swml_redirect_log(cookie_write_function_t *write)
{
    FILE *stream = fopencookie(NULL, "w", (cookie_io_functions_t){.write = write});
    return stream ? rte_openlog_stream(stream) : -errno;
}

int swml_describe(uint16_t port, struct swml_description *out)
{
    struct rte_eth_dev_info info;
    if (!rte_eth_dev_is_valid_port(port) || rte_eth_dev_info_get(port, &info) != 0)
        return -ENODEV;

    const struct rte_devargs *devargs = rte_dev_devargs(info.device);
    uint32_t max_mtu = info.max_rx_pktlen - RTE_ETHER_HDR_LEN - RTE_ETHER_CRC_LEN;
    *out = (struct swml_description){
        .max_queues = RTE_MIN(info.max_rx_queues, info.max_tx_queues),
        .max_mtu = RTE_MIN(max_mtu, (uint32_t)info.max_mtu),
        .kernel_index = info.if_index,
        .numa_node = rte_eth_dev_socket_id(port),
        .has_rss = info.flow_type_rss_offloads & RTE_ETH_RSS_NONFRAG_IPV4_UDP,
        .can_chain = info.tx_offload_capa & RTE_ETH_TX_OFFLOAD_MULTI_SEGS,
    };
    rte_eth_dev_get_name_by_port(port, out->name);
    snprintf(out->driver, sizeof out->driver, "%s", info.driver_name);
    snprintf(out->arguments, sizeof out->arguments, "%s",
             devargs && devargs->args ? devargs->args : "");
    struct rte_ether_addr mac = {0};
    rte_eth_macaddr_get(port, &mac);
    memcpy(out->mac, mac.addr_bytes, sizeof out->mac);
    return 0;
}

uint16_t swml_year(void)
{
    return RTE_VER_YEAR;
}

uint16_t swml_port_limit(void)
{
    return RTE_MAX_ETHPORTS;
}

/* Also brings the ring sizes in `setup` within the device's limits. */
int swml_configure(uint16_t port, struct swml_setup *setup)
{
    struct rte_eth_dev_info info;
    int error = rte_eth_dev_info_get(port, &info);
    if (error)
        return error;

    struct rte_eth_conf conf = {.rxmode.mtu = setup->mtu};
    /* Fast freeing ignores reference counts, and takes all mbufs to be from one pool. */
    conf.txmode.offloads = setup->chains ? RTE_ETH_TX_OFFLOAD_MULTI_SEGS
                                         : info.tx_offload_capa & RTE_ETH_TX_OFFLOAD_MBUF_FAST_FREE;
    if (setup->scatters)
        conf.rxmode.offloads = info.rx_offload_capa & RTE_ETH_RX_OFFLOAD_SCATTER;
    uint64_t hash = info.flow_type_rss_offloads & (RTE_ETH_RSS_IPV4 | RTE_ETH_RSS_NONFRAG_IPV4_UDP);
    if (setup->rx_queues > 1 && hash) {
        conf.rxmode.mq_mode = RTE_ETH_MQ_RX_RSS;
        conf.rx_adv_conf.rss_conf.rss_hf = hash;
    }
    error = rte_eth_dev_configure(port, setup->rx_queues, setup->tx_queues, &conf);
    /* ENA tells its device the MTU only here. Other drivers have taken it from `conf`. */
    if (!error && setup->owns_mtu)
        rte_eth_dev_set_mtu(port, setup->mtu);
    return error ? error : rte_eth_dev_adjust_nb_rx_tx_desc(port, &setup->rx_ring, &setup->tx_ring);
}

/* Returns a pool on the port's NUMA node, or NULL. */
struct rte_mempool *swml_create_pool(const char *name, uint16_t port, uint32_t count, uint16_t len,
                                     uint32_t cache)
{
    return rte_pktmbuf_pool_create(name, count, cache, 0, RTE_PKTMBUF_HEADROOM + len,
                                   rte_eth_dev_socket_id(port));
}

bool swml_has_pool(const char *name)
{
    return rte_mempool_lookup(name) != NULL;
}

uint32_t swml_mbufs_in_use(const struct rte_mempool *pool)
{
    return rte_mempool_in_use_count(pool);
}

void swml_free_pool(struct rte_mempool *pool)
{
    rte_mempool_free(pool);
}

int swml_start(uint16_t port, const struct swml_setup *setup, struct rte_mempool *pool)
{
    int node = rte_eth_dev_socket_id(port), error = 0;
    for (uint16_t queue = 0; queue < setup->rx_queues && !error; queue++)
        error = rte_eth_rx_queue_setup(port, queue, setup->rx_ring, node, NULL, pool);
    for (uint16_t queue = 0; queue < setup->tx_queues && !error; queue++)
        error = rte_eth_tx_queue_setup(port, queue, setup->tx_ring, node, NULL);
    if (!error)
        error = rte_eth_dev_start(port);
    if (!error)
        rte_eth_stats_reset(port);
    return error;
}

int swml_restart(uint16_t port)
{
    rte_eth_dev_stop(port);
    return rte_eth_dev_start(port);
}

void swml_close(uint16_t port)
{
    rte_eth_dev_stop(port);
    rte_eth_dev_close(port);
}

int swml_set_promiscuous(uint16_t port, bool on)
{
    int error = on ? rte_eth_promiscuous_enable(port) : rte_eth_promiscuous_disable(port);
    /* A device without the mode does not filter. */
    return error == -ENOTSUP ? 0 : error;
}

/* Returns whether the link is up, and its speed in Mbit/s or 0. */
int swml_link(uint16_t port, uint32_t *speed)
{
    struct rte_eth_link link = {0};
    if (rte_eth_dev_is_removed(port) || rte_eth_link_get_nowait(port, &link) == -ENODEV)
        return -ENODEV;
    *speed = link.link_speed == RTE_ETH_SPEED_NUM_UNKNOWN ? 0 : link.link_speed;
    return link.link_status == RTE_ETH_LINK_UP;
}

void swml_read_counters(uint16_t port, struct swml_counters *out)
{
    struct rte_eth_stats stats;
    if (rte_eth_stats_get(port, &stats) == 0)
        *out = (struct swml_counters){stats.imissed, stats.ierrors, stats.oerrors};
}

/* Only a thread that DPDK knows gets a cache of mbufs. */
static inline void register_thread(void)
{
    static __thread bool has_tried;
    if (unlikely(!has_tried) && rte_lcore_id() == LCORE_ID_ANY)
        rte_thread_register();
    has_tried = true;
}

/* A frame that needed more than one mbuf has no `data`, and is read with swml_gather. */
uint16_t swml_receive(uint16_t port, uint16_t queue, struct swml_frame *frames, uint16_t limit)
{
    struct rte_mbuf *mbufs[MAX_BURST];
    register_thread();
    uint16_t count = rte_eth_rx_burst(port, queue, mbufs, RTE_MIN(limit, MAX_BURST));
    for (uint16_t i = 0; i < count; i++) {
        struct rte_mbuf *mbuf = mbufs[i];
        uint8_t *data = rte_pktmbuf_mtod(mbuf, uint8_t *);
        frames[i] = (struct swml_frame){mbuf, mbuf->nb_segs == 1 ? data : NULL, mbuf->pkt_len, 0};
        rte_prefetch0(data);
    }
    return count;
}

/* Copies a frame of several mbufs to `room`, which must hold its length. Returns false if its parts
 * are shorter than that. */
bool swml_gather(const struct swml_frame *frame, uint8_t *room)
{
    const void *bytes = rte_pktmbuf_read(frame->mbuf, 0, frame->len, room);
    /* DPDK copies nothing if the later parts are empty. */
    if (bytes && bytes != room)
        memcpy(room, bytes, frame->len);
    return bytes != NULL;
}

bool swml_allocate(struct rte_mempool *pool, struct swml_frame *frames, uint16_t count)
{
    struct rte_mbuf *mbufs[MAX_BURST];
    register_thread();
    if (count > MAX_BURST || rte_pktmbuf_alloc_bulk(pool, mbufs, count) != 0)
        return false;
    for (uint16_t i = 0; i < count; i++)
        frames[i] = (struct swml_frame){mbufs[i], rte_pktmbuf_mtod(mbufs[i], uint8_t *), 0, 0};
    return true;
}

void swml_chain(const struct swml_link *links, uint16_t count)
{
    for (const struct swml_link *link = links; link < links + count; link++) {
        link->head->next = link->body;
        link->head->nb_segs = 2;
        link->body->data_len = link->body_len;
        if (link->references)
            rte_mbuf_refcnt_update(link->body, (int16_t)link->references);
    }
}

/* Returns how many frames, from the first, now belong to the driver. */
uint16_t swml_transmit(uint16_t port, uint16_t queue, const struct swml_frame *frames,
                       uint16_t count)
{
    struct rte_mbuf *mbufs[MAX_BURST];
    count = RTE_MIN(count, MAX_BURST);
    for (uint16_t i = 0; i < count; i++) {
        mbufs[i] = frames[i].mbuf;
        mbufs[i]->data_len = frames[i].len;
        mbufs[i]->pkt_len = frames[i].len + frames[i].body_len;
    }
    return rte_eth_tx_burst(port, queue, mbufs, count);
}

void swml_free(const struct swml_frame *frames, uint16_t count)
{
    for (uint16_t i = 0; i < count; i++)
        rte_pktmbuf_free(frames[i].mbuf);
}

/* Skips any that is NULL. */
void swml_free_mbufs(struct rte_mbuf **mbufs, uint32_t count)
{
    rte_pktmbuf_free_bulk(mbufs, count);
}
