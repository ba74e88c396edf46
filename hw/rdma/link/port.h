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

/* A frame that is sent needs this much room before it, for a vnet header. */
#define ROCE_PORT_HEADROOM sizeof(struct virtio_net_hdr_v1_hash)

typedef struct RoceFilter RoceFilter;

/* Whoever sends and receives the port's frames */
typedef struct RocePortUser RocePortUser;
struct RocePortUser {
    /* Returns whether it has taken the frame. Any other goes to the guest. */
    bool (*receive)(RocePortUser *user, const uint8_t *frame, size_t size);
    /* The netdev is full while it has frames of ours in its queue. */
    void (*set_full)(RocePortUser *user, bool full);
};

typedef struct RocePort {
    RdmaDevice *dev;
    const RoceConfig *config;
    RocePortUser *user;
    RoceFilter *filter;     /* NULL while we are not attached to a netdev */
    unsigned queued;        /* frames that the netdev has yet to send */
    bool stays_up;          /* see roce_port_begin_work() */
    uint32_t nic_mtu;       /* while that is set */
} RocePort;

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
 * Whether the port is up, and the burst's frames would fit the NIC's MTU. That
 * holds on every link, so that what works on one works on the wire.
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
void roce_port_send(RocePort *port, const RoceNic *nic, uint8_t *frame,
                    size_t size);

#endif
