/*
 * The port: the MAC, MTU, state and frames of the NIC that the device shares
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef HW_RDMA_ROCE_LINK_PORT_H
#define HW_RDMA_ROCE_LINK_PORT_H

#include "hw/rdma/roce.h"
#include "standard-headers/linux/virtio_net.h"
#include "../roce/wire/packet.h"

typedef struct RoceFilter RoceFilter;

/* What a packet's frame says besides the packet */
typedef struct RoceFrameInfo {
    MACAddr smac;
    uint16_t type;
} RoceFrameInfo;

/* A link's callbacks for taking packets from the port */
typedef struct RocePortUser RocePortUser;
struct RocePortUser {
    /* The packet is well-formed and for us. Returns whether it was taken. */
    bool (*receive)(RocePortUser *user, const RoceBurst *packet,
                    const RoceFrameInfo *frame);
    /* Optional. The netdev is full while its queue has frames of ours. */
    void (*set_full)(RocePortUser *user, bool full);
    /* If set, the user takes frames of this EtherType, which hold IP too. */
    uint16_t own_type;
};

typedef struct RoceFrame {
    RoceNic nic;
    size_t size;
    uint8_t vnet_header[sizeof(struct virtio_net_hdr_v1_hash)];
    uint8_t bytes[ROCE_MAX_FRAME];
} RoceFrame;

typedef struct RocePort {
    RdmaDevice *dev;
    const RoceConfig *config;
    GSList *users;          /* each is offered a packet, until one takes it */
    RoceFilter *filter;     /* NULL while we are not attached to a netdev */
    unsigned queued;        /* frames that the netdev has yet to send */
    bool stays_up;          /* see roce_port_begin_work() */
    uint32_t nic_mtu;       /* valid while stays_up is set */
} RocePort;

static inline void roce_port_add_user(RocePort *port, RocePortUser *user)
{
    port->users = g_slist_append(port->users, user);
}

/* Get the NIC. Returns false if function 0 is missing. */
static inline bool roce_port_nic(RocePort *port, RoceNic *nic)
{
    return port->config->get_nic(port->dev, nic);
}

static inline bool roce_port_is_up(RocePort *port)
{
    RoceNic nic;

    return port->stays_up || (roce_port_nic(port, &nic) && nic.up);
}

/* The NIC cannot change in the middle of our work, so it is asked only once. */
static inline void roce_port_begin_work(RocePort *port)
{
    RoceNic nic = {};

    port->stays_up = roce_port_nic(port, &nic) && nic.up;
    port->nic_mtu = nic.mtu;
}

static inline void roce_port_end_work(RocePort *port)
{
    port->stays_up = false;
}

/*
 * Whether the port is up, and the burst's frames would fit the NIC's MTU. Every
 * link has this limit, so that what works on one link works on Ethernet.
 */
static inline bool roce_port_carries(RocePort *port, const RoceBurst *burst)
{
    uint32_t mtu = port->nic_mtu;

    if (!port->stays_up) {
        RoceNic nic;

        if (!roce_port_nic(port, &nic) || !nic.up) {
            return false;
        }
        mtu = nic.mtu;
    }
    return burst->length + ROCE_OVERHEAD <= mtu || roce_frames_fit(burst, mtu);
}

RdmaPort roce_port_state(RocePort *port);

/* Start or stop taking frames from the NIC's netdev. */
bool roce_port_attach(RocePort *port, Error **errp);
void roce_port_detach(RocePort *port);
/* Get the NIC, if it still has the netdev that we are attached to. */
bool roce_port_netdev(RocePort *port, RoceNic *nic);
/* Without a netdev, this counts the packet as lost and returns false. */
bool roce_port_build_frame(RocePort *port, const RoceBurst *packet,
                           RoceFrame *frame);
void roce_port_send(RocePort *port, RoceFrame *frame);

#endif
