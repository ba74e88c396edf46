/*
 * Between QPs and links: the way out for a burst, and the way in
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "transport.h"

#define STALL_NS            NANOSECONDS_PER_SECOND
#define DEFAULT_HOP_LIMIT   64
#define PKEY_FULL_MEMBER    0x8000
#define FIRST_UDP_PORT      0xc000

static void roce_link_release_waiters(RoceLink *link)
{
    RoceQp *q;

    while ((q = QTAILQ_FIRST(&link->waiting))) {
        roce_qp_wait_on(q, NULL);
        roce_qp_mark_ready(q);
    }
}

/* A link that stays full loses what it is given, so that its QPs time out. */
static void roce_link_stall(void *opaque)
{
    RoceLink *link = opaque;

    if (!link->stalls_at_ns) {
        return;
    }
    if (roce_now() < link->stalls_at_ns) {
        timer_mod(link->stall_timer, link->stalls_at_ns);
        return;
    }
    link->stalled = true;
    roce_link_release_waiters(link);
}

static void roce_link_watch_for_stall(RoceLink *link)
{
    if (!link->stalls_at_ns) {
        link->stalls_at_ns = roce_now() + STALL_NS;
        timer_mod_anticipate(link->stall_timer, link->stalls_at_ns);
    }
}

void roce_link_set_full(RoceLink *link, bool full)
{
    link->full = full;
    if (!full) {
        link->stalled = false;
        link->stalls_at_ns = 0;
    }
    if (QTAILQ_EMPTY(&link->waiting)) {
        return;
    }
    if (full) {
        roce_link_watch_for_stall(link);
    } else if (!QTAILQ_IN_USE(link, reopened)) {
        QTAILQ_INSERT_TAIL(&link->roce->reopened, link, reopened);
        rdma_device_wake(roce_dev(link->roce));
    }
}

/* One at a time, as the first few may well fill the link again. */
RoceQp *roce_link_next_waiter(Roce *roce)
{
    RoceLink *link;

    while ((link = QTAILQ_FIRST(&roce->reopened))) {
        if (!link->full && !QTAILQ_EMPTY(&link->waiting)) {
            return QTAILQ_FIRST(&link->waiting);
        }
        QTAILQ_REMOVE(&roce->reopened, link, reopened);
    }
    return NULL;
}

void roce_link_init(RoceLink *link, Roce *roce,
                    void (*send)(RoceLink *, const RoceBurst *, uint32_t))
{
    *link = (RoceLink) {
        .send = send,
        .roce = roce,
        .stall_timer = timer_new_ns(QEMU_CLOCK_VIRTUAL, roce_link_stall, link),
    };
    QTAILQ_INIT(&link->waiting);
}

void roce_link_finalize(RoceLink *link)
{
    roce_link_release_waiters(link);
    if (QTAILQ_IN_USE(link, reopened)) {
        QTAILQ_REMOVE(&link->roce->reopened, link, reopened);
    }
    timer_free(link->stall_timer);
}

static void roce_loopback_send(RoceLink *link, const RoceBurst *burst,
                               uint32_t mtu)
{
    roce_receive(link->roce, burst);
}

void roce_loopback_init(Roce *roce)
{
    roce_link_init(&roce->loopback, roce, roce_loopback_send);
}

bool roce_port_is_up(Roce *roce)
{
    RdmaDevice *dev = roce_dev(roce);
    RoceNic nic;

    return dev->frontend->get_nic(dev, &nic) && nic.up;
}

RoceLink *roce_link_to(Roce *roce, const RdmaGid *dgid, MACAddr dmac)
{
    RoceLink *link = NULL;

    if (rdma_gid_is_bound(roce_dev(roce), dgid)) {
        return &roce->loopback;
    }
    if (roce->local && roce_port_is_up(roce)) {
        link = roce_local_link(roce->local, dgid, dmac);
    }
    return link ?: roce_ether_link(roce->ether);
}

/* NULL if the link is full. The QP then waits in line for room. */
RoceLink *roce_route_or_wait(RoceQp *q, const RdmaAddress *address)
{
    RoceLink *link = roce_link_to(q->roce, &address->dgid, address->dmac);

    if (!link->full || link->stalled) {
        return link;
    }
    roce_link_watch_for_stall(link);
    roce_qp_wait_on(q, &link->waiting);
    return NULL;
}

RoceBurst roce_burst_to(RoceQp *q, const RdmaAddress *address, uint32_t qpn)
{
    return (RoceBurst) {
        .route = {
            .sgid = q->qp->dev->gids[address->sgid_index],
            .dgid = address->dgid,
            .flow_label = address->flow_label,
            /* Switches spread flows by it, and keep each one in order. */
            .udp_port = FIRST_UDP_PORT | (q->qp->qpn * 31 + qpn),
            .hop_limit = address->hop_limit ?: DEFAULT_HOP_LIMIT,
            .traffic_class = address->traffic_class,
        },
        .dmac = address->dmac,
        .flags = ROCE_ONLY,
        .pkey = RDMA_DEFAULT_PKEY,
        .dest_qpn = qpn,
        .packets = 1,
    };
}

void roce_drop(Roce *roce, RdmaCounter cause, const RoceBurst *burst)
{
    trace_roce_drop(rdma_counter_names[cause], burst->dest_qpn, burst->psn);
    roce_count(roce, cause, MAX(burst->packets, 1));
}

void roce_transmit(RoceLink *link, const RoceBurst *burst, uint32_t mtu)
{
    Roce *roce = link->roce;

    roce_spend(roce, burst->length);
    /* The guest can take an address away from under a connection. */
    if (link->stalled || !roce_port_is_up(roce) ||
        IN6_IS_ADDR_UNSPECIFIED(&burst->route.sgid)) {
        roce_drop(roce, RDMA_DROP_LINK, burst);
        return;
    }
    trace_roce_transmit(roce_opcode_name(burst), burst->dest_qpn, burst->psn,
                        burst->packets, burst->length);
    roce_count(roce, RDMA_COUNT_TX_PACKETS, burst->packets);
    roce_count(roce, RDMA_COUNT_TX_BYTES, burst->length);
    if (unlikely(roce->config->faults.any)) {
        roce_faults_send(roce->faults, burst, mtu);
    } else {
        link->send(link, burst, mtu);
    }
}

static bool roce_is_from_peer(const RdmaQp *qp, const RoceRoute *route)
{
    const RdmaAddress *address = &qp->attr.address;

    return IN6_ARE_ADDR_EQUAL(&route->sgid, &address->dgid) &&
           IN6_ARE_ADDR_EQUAL(&route->dgid,
                              &qp->dev->gids[address->sgid_index]);
}

/* The burst is for one of our GIDs, and the VM is running. */
void roce_receive(Roce *roce, const RoceBurst *burst)
{
    RoceQp *q = g_hash_table_lookup(roce->qps,
                                    GUINT_TO_POINTER(burst->dest_qpn));
    bool datagram = burst->kind == ROCE_DATAGRAM;

    if (!roce_port_is_up(roce)) {
        roce_drop(roce, RDMA_DROP_LINK, burst);
        return;
    }
    trace_roce_receive(roce_opcode_name(burst), burst->dest_qpn, burst->psn,
                       burst->packets, burst->length);
    roce_count(roce, RDMA_COUNT_RX_PACKETS, burst->packets);
    roce_count(roce, RDMA_COUNT_RX_BYTES, burst->length);

    if (!(burst->flags & ROCE_LAST)) {
        rdma_wake_linger(roce_dev(roce));
    }
    if ((burst->pkey | PKEY_FULL_MEMBER) != RDMA_DEFAULT_PKEY) {
        roce_drop(roce, RDMA_DROP_PKEY, burst);
    } else if (!q || !rdma_qp_can_receive(q->qp) ||
               datagram == (q->qp->type == RDMA_QP_RC)) {
        roce_drop(roce, RDMA_DROP_NO_QP, burst);
    } else if (datagram) {
        roce_datagram_receive(q, burst);
    } else if (!roce_is_from_peer(q->qp, &burst->route)) {
        rdma_qp_note_error(q->qp, "dropped a packet from %s, not its peer",
                           rdma_gid_text(&burst->route.sgid).text);
        roce_drop(roce, RDMA_DROP_WRONG_PEER, burst);
    } else if (roce_is_response(burst->kind)) {
        roce_completer_receive(q, burst);
    } else {
        roce_responder_receive(q, burst);
    }
}
