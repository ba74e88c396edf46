/*
 * The Ethernet link: one frame of the port for each packet, to any RoCEv2 peer
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "../link.h"

typedef struct RoceEther {
    RoceLink link;
    RoceTxQueue queue;      /* one for all peers */
    RocePortUser user;
} RoceEther;

static RoceEther *roce_ether_of(RoceLink *link)
{
    return container_of(link, RoceEther, link);
}

static void roce_ether_send(RoceTxQueue *queue, const RoceBurst *burst,
                            uint32_t mtu)
{
    RocePort *port = &queue->links->port;
    RoceFrame frame QEMU_UNINITIALIZED;

    for (uint32_t i = 0; i < burst->packets; i++) {
        RoceBurst packet = roce_burst_part(burst, i, 1, mtu);

        if (!roce_port_build_frame(port, &packet, &frame)) {
            continue;
        }
        /* Each further frame is a system call, and so counts as a burst. */
        if (i) {
            rdma_slice_count_burst(port->dev, 0);
        }
        roce_port_send(port, &frame);
    }
}

static bool roce_ether_receive(RocePortUser *user, const RoceBurst *packet,
                               const RoceFrameInfo *frame)
{
    RoceLinks *links = container_of(user, RoceEther, user)->queue.links;

    links->dev->counters[RDMA_COUNT_RX_BY_ETHERNET]++;
    rdma_delivery_begin(links->dev);
    roce_links_deliver(links, packet);
    rdma_delivery_end(links->dev);
    return true;
}

static void roce_ether_set_full(RocePortUser *user, bool full)
{
    roce_tx_queue_set_full(&container_of(user, RoceEther, user)->queue, full);
}

static RoceTxQueue *roce_ether_queue_to(RoceLink *link, const RoceEnds *ends)
{
    return &roce_ether_of(link)->queue;
}

static bool roce_ether_explain(RoceLink *link, const RoceEnds *ends,
                               RdmaPathInfo *path)
{
    path->kind = RDMA_LINK_ETHERNET;
    return true;
}

static void roce_ether_describe(RoceLink *link, RdmaLinkInfoList **list)
{
    RoceTxQueue *queue = &roce_ether_of(link)->queue;
    RoceNic nic;

    if (roce_port_netdev(&queue->links->port, &nic)) {
        rdma_link_describe(list, RDMA_LINK_ETHERNET, nic.nc->peer->name,
                           !nic.nc->link_down && !queue->stalled);
    }
}

static RoceLink *roce_ether_open(RoceLinks *links, Error **errp)
{
    RoceEther *ether = g_new0(RoceEther, 1);

    roce_tx_queue_init(&ether->queue, links, roce_ether_send);
    ether->queue.sends_frames = true;
    ether->user = (RocePortUser) { roce_ether_receive, roce_ether_set_full };
    roce_port_add_user(&links->port, &ether->user);
    return &ether->link;
}

static void roce_ether_close(RoceLink *link)
{
    RoceEther *ether = roce_ether_of(link);

    roce_tx_queue_finalize(&ether->queue);
    g_free(ether);
}

static const RoceLinkOps roce_ether_ops = {
    .rank = ROCE_RANK_ETHERNET,
    .open = roce_ether_open,
    .close = roce_ether_close,
    .queue_to = roce_ether_queue_to,
    .explain = roce_ether_explain,
    .describe = roce_ether_describe,
};

static void roce_ether_register(void)
{
    roce_link_register(&roce_ether_ops);
}

type_init(roce_ether_register)
