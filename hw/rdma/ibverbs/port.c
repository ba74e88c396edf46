/*
 * The guest's port, which is up while both its NIC and the host's port are
 *
 * The adapter knows nothing of the NIC. While the NIC is down, we hold requests
 * back and drop datagrams. But an adapter's connection answers its peer for as
 * long as it lives, so connections are ended, but only after the guest has seen
 * the port down, since a NIC also stops for a moment whenever its MTU is set.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "adapter.h"

RdmaPort hca_port(RdmaBackend *backend)
{
    Hca *h = hca_of(backend->dev);
    RdmaPort nic = h->builtin->ops->port(h->builtin);

    return (RdmaPort) {
        .active = h->port.active && nic.active,
        .unplugged = nic.unplugged,
        .mtu_bytes = MIN(h->port.mtu_bytes, nic.mtu_bytes),
    };
}

void hca_port_reported_down(RdmaBackend *backend)
{
    hca_of(backend->dev)->down_reported = true;
}

static void hca_cut_off(Hca *h)
{
    HcaQp *q;

    h->cut_off = true;
    QTAILQ_FOREACH(q, &h->qps, next) {
        if (rdma_qp_is_connected(q->qp)) {
            q->must_cut_off = true;
            hca_qp_mark_ready(q);
        }
    }
}

void hca_qp_cut_off(HcaQp *q)
{
    q->must_cut_off = false;
    if (rdma_qp_can_receive(q->qp)) {
        rdma_qp_fail(q->qp, RDMA_EVENT_QP_FATAL, "the port went down");
    }
}

void hca_follow_nic(Hca *h)
{
    RdmaPort nic = h->builtin->ops->port(h->builtin);

    h->nic_up = nic.active;
    if (h->nic_up) {
        h->down_reported = false;
        h->cut_off = false;
    } else if (!h->cut_off && (nic.unplugged || h->down_reported)) {
        hca_cut_off(h);
    }
}
