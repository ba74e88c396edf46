/*
 * The Ethernet link: function 0's netdev, shared through a netfilter
 *
 * The filter takes RoCE frames for our MAC and GIDs, and leaves the guest the
 * rest. We send as function 0 does.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "net/eth.h"
#include "net/filter.h"
#include "qapi/error.h"
#include "qemu/iov.h"
#include "qemu/module.h"
#include "qom/object_interfaces.h"
#include "standard-headers/linux/virtio_net.h"
#include "../transport.h"

/* ACKs do not wait for room, so the netdev's queue needs a bound of its own. */
#define MAX_QUEUED_FRAMES   1024
#define MAX_VNET_HEADER     sizeof(struct virtio_net_hdr_v1_hash)

#define TYPE_ROCE_FILTER "filter-pvrdma-roce"
OBJECT_DECLARE_SIMPLE_TYPE(RoceFilter, ROCE_FILTER)

struct RoceFilter {
    NetFilterState parent_obj;
    RoceEther *ether;
};

struct RoceEther {
    RoceLink link;
    RoceFilter *filter;
    unsigned queued;
    uint8_t buffer[MAX_VNET_HEADER + ROCE_MAX_FRAME];
};

/* The NIC, if it has the netdev that the filter is on. */
static bool roce_ether_nic(RoceEther *ether, RoceNic *nic)
{
    RdmaDevice *dev = roce_dev(ether->link.roce);

    return ether->filter && dev->frontend->get_nic(dev, nic) &&
           nic->nc->peer == ether->filter->parent_obj.netdev;
}

static void roce_ether_set_queued(RoceEther *ether, unsigned queued)
{
    ether->queued = queued;
    roce_link_set_full(&ether->link, queued);
}

/* The callback has no opaque, and can outlive us, so it looks for us. */
static void roce_ether_sent(NetClientState *nic, ssize_t size)
{
    NetFilterState *nf;

    if (!nic->peer) {
        return;
    }
    QTAILQ_FOREACH(nf, &nic->peer->filters, next) {
        if (object_dynamic_cast(OBJECT(nf), TYPE_ROCE_FILTER)) {
            RoceEther *ether = ROCE_FILTER(nf)->ether;

            roce_ether_set_queued(ether, MAX(ether->queued, 1) - 1);
        }
    }
}

/* There is room for a vnet header before the frame. */
static void roce_ether_output(RoceEther *ether, const RoceNic *nic,
                              uint8_t *frame, size_t size)
{
    size_t vnet = qemu_get_vnet_hdr_len(nic->nc->peer);

    if (ether->queued >= MAX_QUEUED_FRAMES || size > ETH_HLEN + nic->mtu) {
        roce_count(ether->link.roce, RDMA_DROP_LINK, 1);
        return;
    }
    memset(frame - vnet, 0, vnet);
    if (!qemu_send_packet_async(nic->nc, frame - vnet, size + vnet,
                                roce_ether_sent)) {
        roce_ether_set_queued(ether, ether->queued + 1);
    }
}

static void roce_ether_send(RoceLink *link, const RoceBurst *burst,
                            uint32_t mtu)
{
    RoceEther *ether = container_of(link, RoceEther, link);
    uint8_t *frame = ether->buffer + MAX_VNET_HEADER;
    RoceNic nic;

    if (!roce_ether_nic(ether, &nic)) {
        roce_drop(link->roce, RDMA_DROP_LINK, burst);
        return;
    }
    for (uint32_t i = 0; i < burst->packets; i++) {
        RoceBurst packet = roce_burst_slice(burst, i, 1, mtu);

        /* Each frame is a system call, and so counts as a burst. */
        if (i) {
            roce_spend(link->roce, 0);
        }
        roce_ether_output(ether, &nic, frame,
                          roce_frame_write(&packet, nic.mac, frame));
    }
}

/* Whether the frame was ours to take. */
static bool roce_ether_input(Roce *roce, const uint8_t *frame, size_t size)
{
    RoceBurst packet = {};
    struct iovec payload;

    if (!roce_frame_route(frame, size, &packet.route) ||
        !rdma_gid_is_bound(roce_dev(roce), &packet.route.dgid)) {
        return false;
    }
    /* Filters run while the VM is stopped, when its memory must not change. */
    if (!roce_dev(roce)->running) {
        roce_drop(roce, RDMA_DROP_STOPPED, &packet);
        return true;
    }
    switch (roce_frame_read(frame, size, &packet, &payload)) {
    case ROCE_FRAME_GOOD:
        rdma_wake_delivery_begin(roce_dev(roce));
        roce_receive(roce, &packet);
        rdma_wake_delivery_end(roce_dev(roce));
        break;
    case ROCE_FRAME_MALFORMED:
        roce_drop(roce, RDMA_DROP_MALFORMED, &packet);
        break;
    case ROCE_FRAME_BAD_ICRC:
        roce_drop(roce, RDMA_DROP_ICRC, &packet);
        break;
    }
    return true;
}

static ssize_t roce_filter_receive(NetFilterState *nf, NetClientState *sender,
                                   unsigned flags, const struct iovec *iov,
                                   int iovcnt, NetPacketSent *sent_cb)
{
    RoceEther *ether = container_of(nf, RoceFilter, parent_obj)->ether;
    size_t vnet = qemu_get_vnet_hdr_len(nf->netdev);
    size_t size = iov_size(iov, iovcnt);
    g_autofree uint8_t *joined = NULL;
    const uint8_t *data;
    RoceNic nic;

    if (size < vnet + ETH_HLEN || !roce_ether_nic(ether, &nic)) {
        return 0;
    }
    if (iovcnt > 1) {
        joined = g_malloc(size);
        iov_to_buf(iov, iovcnt, 0, joined, size);
    }
    data = (joined ?: iov->iov_base) + vnet;
    return !memcmp(data, nic.mac.a, ETH_ALEN) &&
           roce_ether_input(ether->link.roce, data, size - vnet) ? size : 0;
}

/* netdev_del also brings us here. */
static void roce_filter_cleanup(NetFilterState *nf)
{
    RoceEther *ether = ROCE_FILTER(nf)->ether;

    if (ether) {
        ether->filter = NULL;
        roce_ether_set_queued(ether, 0);
    }
}

static void roce_ether_detach(RoceEther *ether)
{
    /* Queued frames stay: a stream netdev may have sent half of the first. */
    if (ether->filter) {
        object_unparent(OBJECT(ether->filter));
    }
}

/* Without a netdev the device still works, for the guest's own addresses. */
bool roce_ether_attach(RoceEther *ether, Error **errp)
{
    ERRP_GUARD();
    RdmaDevice *dev = roce_dev(ether->link.roce);
    g_autoptr(Object) filter = NULL;
    RoceNic nic;

    if (roce_ether_nic(ether, &nic)) {
        return true;
    }
    roce_ether_detach(ether);
    if (!dev->frontend->get_nic(dev, &nic) || !nic.nc->peer) {
        return true;
    }
    filter = object_new(TYPE_ROCE_FILTER);
    object_property_set_str(filter, "netdev", nic.nc->peer->name, &error_abort);
    object_property_set_str(filter, "queue", "tx", &error_abort);
    if (!user_creatable_complete(USER_CREATABLE(filter), errp)) {
        error_prepend(errp, "netdev '%s' must have one queue and no vhost, so "
                      "that RoCE frames can be taken from it: ",
                      nic.nc->peer->name);
        return false;
    }
    object_property_add_child(OBJECT(dev->qdev), "roce-filter", filter);
    ether->filter = ROCE_FILTER(filter);
    ether->filter->ether = ether;
    return true;
}

RoceLink *roce_ether_link(RoceEther *ether)
{
    return &ether->link;
}

void roce_ether_describe(RoceEther *ether, RdmaLinkInfoList **list)
{
    RoceNic nic;

    if (roce_ether_nic(ether, &nic)) {
        rdma_link_describe(list, "ethernet", nic.nc->peer->name,
                           !nic.nc->link_down && !ether->link.stalled);
    }
}

RoceEther *roce_ether_new(Roce *roce)
{
    RoceEther *ether = g_new0(RoceEther, 1);

    roce_link_init(&ether->link, roce, roce_ether_send);
    return ether;
}

void roce_ether_free(RoceEther *ether)
{
    roce_ether_detach(ether);
    roce_link_finalize(&ether->link);
    g_free(ether);
}

static void roce_filter_class_init(ObjectClass *oc, RdmaClassData *data)
{
    NETFILTER_CLASS(oc)->receive_iov = roce_filter_receive;
    NETFILTER_CLASS(oc)->cleanup = roce_filter_cleanup;
}

static const TypeInfo roce_filter_types[] = {
    {
        .name = TYPE_ROCE_FILTER,
        .parent = TYPE_NETFILTER,
        .instance_size = sizeof(RoceFilter),
        .class_init = roce_filter_class_init,
    },
};

DEFINE_TYPES(roce_filter_types)
