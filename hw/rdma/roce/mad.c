/*
 * MADs that the ibverbs backend sends and delivers in place of a QP1
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "transport.h"

#define GSI_QKEY 0x80010000

void roce_mad_set_tap(RdmaBackend *backend, RoceMadTap *tap)
{
    roce_of(backend)->mad_tap = tap;
}

static RoceBurst roce_mad_packet(const RoceMad *mad, const struct iovec *iov)
{
    return (RoceBurst) {
        .route = {
            .udp_port = roce_udp_port(RDMA_GSI_QPN, RDMA_GSI_QPN),
            .hop_limit = RDMA_DEFAULT_HOP_LIMIT,
            .traffic_class = mad->traffic_class,
        },
        .dmac = mad->peer_mac,
        .kind = ROCE_DATAGRAM,
        .flags = ROCE_ONLY,
        .pkey = RDMA_DEFAULT_PKEY,
        .dest_qpn = RDMA_GSI_QPN,
        .src_qpn = RDMA_GSI_QPN,
        .qkey = GSI_QKEY,
        .packets = 1,
        .iov = iov,
        .iov_count = 1,
        .length = ROCE_MAD_BYTES,
    };
}

void roce_mad_send(RdmaBackend *backend, const RoceMad *mad)
{
    struct iovec iov = { (void *)mad->bytes, ROCE_MAD_BYTES };
    RoceBurst packet = roce_mad_packet(mad, &iov);

    packet.route.sgid = mad->own_gid;
    packet.route.dgid = mad->peer_gid;
    /* Like an ACK, the MAD has no QP that could wait for room. */
    roce_transmit_ack(roce_of(backend), &packet);
}

void roce_mad_deliver(RdmaBackend *backend, const RoceMad *mad)
{
    Roce *roce = roce_of(backend);
    RoceQp *q = roce_qp_by_qpn(roce, RDMA_GSI_QPN);
    struct iovec iov = { (void *)mad->bytes, ROCE_MAD_BYTES };
    RoceBurst packet = roce_mad_packet(mad, &iov);

    packet.route.sgid = mad->peer_gid;
    packet.route.dgid = mad->own_gid;
    if (backend->dev->running && roce_port_is_up(&roce->links.port) && q &&
        rdma_qp_can_receive(q->qp)) {
        packet.qkey = q->qp->attr.qkey;
        roce_datagram_receive(q, &packet);
    }
}
