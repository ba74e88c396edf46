/*
 * The Ethernet link: one frame of the port for each packet, to any RoCEv2 peer
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "net/eth.h"
#include "../link.h"

#define TAG_BYTES 4

typedef struct RoceEther {
    RoceLink link;
    RoceTxQueue queue;      /* one for all peers */
    RocePortUser user;
    uint8_t buffer[ROCE_PORT_HEADROOM + ROCE_MAX_FRAME];
} RoceEther;

static RoceEther *roce_ether_of(RoceLink *link)
{
    return container_of(link, RoceEther, link);
}

static void roce_ether_send(RoceTxQueue *queue, const RoceBurst *burst,
                            uint32_t mtu)
{
    RoceEther *ether = container_of(queue, RoceEther, queue);
    RoceLinks *links = queue->links;
    uint8_t *frame = ether->buffer + ROCE_PORT_HEADROOM;
    RoceNic nic;

    if (!roce_port_netdev(&links->port, &nic)) {
        roce_drop(links->dev, RDMA_COUNT_DROP_LINK, burst);
        return;
    }
    for (uint32_t i = 0; i < burst->packets; i++) {
        RoceBurst packet = roce_burst_part(burst, i, 1, mtu);
        size_t size = roce_frame_write(&packet, nic.mac, frame);

        /* Each further frame is a system call, and so counts as a burst. */
        if (i) {
            rdma_slice_count_burst(links->dev, 0);
        }
        roce_port_send(&links->port, &nic, frame, size);
    }
}

static bool roce_ether_is_for_us(RdmaDevice *dev, const uint8_t *frame,
                                 const RdmaGid *dgid)
{
    if (is_multicast_ether_addr(frame)) {
        return rdma_multicast_has_members(dev, dgid);
    }
    return rdma_gid_is_bound(dev, dgid);
}

/* Anybody could forge such a packet, and so get round TLS. */
static bool roce_ether_needs_tls(RoceLinks *links, const RoceBurst *packet)
{
    const RoceRoute *route = &packet->route;

    /* A CNP has no payload, and no other way to come. */
    if (packet->kind == ROCE_CNP) {
        return false;
    }
    if (gid_is_multicast(&route->dgid) &&
        !roce_links_peer_needs_tls(links, &route->dgid)) {
        return false;
    }
    return roce_links_peer_needs_tls(links, &route->sgid);
}

static void roce_ether_deliver(RoceLinks *links, const uint8_t *frame,
                               const RoceBurst *packet)
{
    MACAddr smac;

    if (roce_is_advert(packet)) {
        memcpy(smac.a, frame + ETH_ALEN, ETH_ALEN);
        roce_links_advertised(links, packet, smac);
        return;
    }
    if (roce_ether_needs_tls(links, packet)) {
        roce_drop(links->dev, RDMA_COUNT_DROP_UNENCRYPTED, packet);
        roce_links_came_in_clear(links, &packet->route.sgid);
        return;
    }
    links->dev->counters[RDMA_COUNT_RX_BY_ETHERNET]++;
    rdma_delivery_begin(links->dev);
    roce_links_deliver(links, packet);
    rdma_delivery_end(links->dev);
}

/* Returns the size of the frame's 802.1Q tag, and gives its VLAN, or 0. */
static size_t roce_ether_tag(const uint8_t *frame, size_t size, uint16_t *vlan)
{
    *vlan = 0;
    if (size < ETH_HLEN + TAG_BYTES || lduw_be_p(frame + 12) != ETH_P_VLAN) {
        return 0;
    }
    *vlan = lduw_be_p(frame + ETH_HLEN) & VLAN_VID_MASK;
    return TAG_BYTES;
}

/* We take the frames for RoCE's UDP port at one of our GIDs or groups. */
static bool roce_ether_receive(RocePortUser *user, const uint8_t *frame,
                               size_t size)
{
    RoceLinks *links = container_of(user, RoceEther, user)->queue.links;
    RdmaDevice *dev = links->dev;
    RoceBurst packet = {};
    struct iovec payload;
    uint16_t vlan;
    /* Skipping this much puts all but the MACs where they are with no tag. */
    size_t tag = roce_ether_tag(frame, size, &vlan);

    if (!roce_frame_route(frame + tag, size - tag, &packet.route) ||
        !roce_ether_is_for_us(dev, frame, &packet.route.dgid)) {
        return false;
    }
    /* Filters run while the VM is stopped, when its memory must not change. */
    if (!dev->running) {
        roce_drop(dev, RDMA_COUNT_DROP_STOPPED, &packet);
        return true;
    }
    /* VLAN 0 only gives a priority. No completion could name another VLAN. */
    if (vlan) {
        rdma_guest_error(dev, "dropped a packet for %s on VLAN %u: the driver "
                         "cannot use a VLAN, so have the host add and remove "
                         "the tag", gid_text(&packet.route.dgid).text,
                         vlan);
        roce_drop(dev, RDMA_COUNT_DROP_VLAN, &packet);
        return true;
    }
    switch (roce_frame_read(frame + tag, size - tag, &packet, &payload)) {
    case ROCE_FRAME_GOOD:
        packet.came_by = RDMA_LINK_ETHERNET;
        roce_ether_deliver(links, frame, &packet);
        break;
    case ROCE_FRAME_MALFORMED:
        roce_drop(dev, RDMA_COUNT_DROP_MALFORMED, &packet);
        break;
    case ROCE_FRAME_BAD_ICRC:
        roce_drop(dev, RDMA_COUNT_DROP_ICRC, &packet);
        break;
    }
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
    ether->queue.has_icrc = true;
    ether->user = (RocePortUser) { roce_ether_receive, roce_ether_set_full };
    links->ethernet = &ether->queue;
    links->port.user = &ether->user;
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
