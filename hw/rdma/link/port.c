/*
 * The port: function 0's netdev, which we share through a netfilter
 *
 * The filter offers us each frame for the NIC's MAC or a multicast one, and
 * leaves the guest those that we do not take. We send as function 0 does.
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
#include "port.h"

/* ACKs do not wait for room, so the netdev's queue needs a bound of its own. */
#define MAX_QUEUED_FRAMES 1024

#define TYPE_ROCE_FILTER "filter-pvrdma-roce"
DECLARE_INSTANCE_CHECKER(RoceFilter, ROCE_FILTER, TYPE_ROCE_FILTER)

struct RoceFilter {
    NetFilterState parent_obj;
    RocePort *port;
};

/* The largest of the five path MTUs whose packets fit the NIC's MTU */
static uint32_t roce_port_mtu(const RoceNic *nic)
{
    if (nic->mtu < ROCE_OVERHEAD + RDMA_MTU_MIN) {
        return RDMA_MTU_MIN;
    }
    return MIN(pow2floor(nic->mtu - ROCE_OVERHEAD), RDMA_MTU_MAX);
}

RdmaPort roce_port_state(RocePort *port)
{
    RoceNic nic;

    if (!roce_port_nic(port, &nic)) {
        return (RdmaPort) { .unplugged = true, .mtu_bytes = RDMA_MTU_MIN };
    }
    return (RdmaPort) {
        .active = nic.up,
        .unplugged = nic.nc->link_down,
        .mtu_bytes = roce_port_mtu(&nic),
    };
}

bool roce_port_netdev(RocePort *port, RoceNic *nic)
{
    return port->filter && roce_port_nic(port, nic) &&
           nic->nc->peer == port->filter->parent_obj.netdev;
}

static void roce_port_set_queued(RocePort *port, unsigned queued)
{
    port->queued = queued;
    port->user->set_full(port->user, queued > 0);
}

/*
 * QEMU gives this callback no pointer of ours, and may call it after the device
 * has gone. So it looks for our filter on the netdev.
 */
static void roce_port_frame_sent(NetClientState *nic, ssize_t size)
{
    NetFilterState *nf;

    if (!nic->peer) {
        return;
    }
    QTAILQ_FOREACH(nf, &nic->peer->filters, next) {
        if (object_dynamic_cast(OBJECT(nf), TYPE_ROCE_FILTER)) {
            RocePort *port = ROCE_FILTER(nf)->port;

            /*
             * Count one frame fewer, but never go below 0, since the frame may
             * be from before this filter was attached.
             */
            roce_port_set_queued(port, MAX(port->queued, 1) - 1);
        }
    }
}

void roce_port_send(RocePort *port, const RoceNic *nic, uint8_t *frame,
                    size_t size)
{
    size_t vnet = qemu_get_vnet_hdr_len(nic->nc->peer);

    if (port->queued >= MAX_QUEUED_FRAMES || size > ETH_HLEN + nic->mtu) {
        port->dev->counters[RDMA_COUNT_DROP_LINK]++;
        return;
    }
    memset(frame - vnet, 0, vnet);
    if (!qemu_send_packet_async(nic->nc, frame - vnet, size + vnet,
                                roce_port_frame_sent)) {
        roce_port_set_queued(port, port->queued + 1);
    }
}

static bool roce_frame_is_for(const uint8_t *frame, MACAddr mac)
{
    const uint8_t *source = frame + ETH_ALEN;

    /* Some netdevs echo our own multicast, which we have delivered already. */
    if (is_multicast_ether_addr(frame)) {
        return memcmp(source, mac.a, ETH_ALEN) != 0;
    }
    return memcmp(frame, mac.a, ETH_ALEN) == 0;
}

/* A filter returns the frame's size to take it, and 0 to pass it on. */
static ssize_t roce_filter_receive(NetFilterState *nf, NetClientState *sender,
                                   unsigned flags, const struct iovec *iov,
                                   int iovcnt, NetPacketSent *sent_cb)
{
    RocePort *port = container_of(nf, RoceFilter, parent_obj)->port;
    size_t vnet = qemu_get_vnet_hdr_len(nf->netdev);
    size_t size = iov_size(iov, iovcnt);
    g_autofree uint8_t *joined = NULL;
    const uint8_t *frame;
    RoceNic nic;

    if (size < vnet + ETH_HLEN || !roce_port_netdev(port, &nic)) {
        return 0;
    }
    if (iovcnt > 1) {
        joined = g_malloc(size);
        iov_to_buf(iov, iovcnt, 0, joined, size);
        frame = joined + vnet;
    } else {
        frame = iov->iov_base + vnet;
    }
    if (!roce_frame_is_for(frame, nic.mac)) {
        return 0;
    }
    return port->user->receive(port->user, frame, size - vnet) ? size : 0;
}

/* QEMU calls this when we detach, and also at netdev_del. */
static void roce_filter_cleanup(NetFilterState *nf)
{
    RocePort *port = ROCE_FILTER(nf)->port;

    if (port) {
        port->filter = NULL;
        roce_port_set_queued(port, 0);
    }
}

void roce_port_detach(RocePort *port)
{
    /* Queued frames stay: a stream netdev may have sent half of the first. */
    if (port->filter) {
        object_unparent(OBJECT(port->filter));
    }
}

/* Without a netdev the device still works, for the guest's own addresses. */
bool roce_port_attach(RocePort *port, Error **errp)
{
    ERRP_GUARD();
    g_autoptr(Object) filter = NULL;
    RoceNic nic;

    if (roce_port_netdev(port, &nic)) {
        return true;
    }
    roce_port_detach(port);
    if (!roce_port_nic(port, &nic) || !nic.nc->peer) {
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
    object_property_add_child(OBJECT(port->dev->qdev), "roce-filter", filter);
    port->filter = ROCE_FILTER(filter);
    port->filter->port = port;
    return true;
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
