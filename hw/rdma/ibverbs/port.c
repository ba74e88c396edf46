/*
 * The guest's port, which is up while both its NIC and the host's port are
 *
 * The adapter knows nothing of the NIC. While that is down, we hold requests
 * back and drop datagrams. But an adapter's connection answers its peer for as
 * long as it lives, so connections are ended. That waits until the guest has
 * been told, since a NIC also stops for a moment whenever its MTU is set.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "adapter.h"

RdmaPort verbs_port(RdmaBackend *backend)
{
    Verbs *v = verbs_of(backend->dev);
    RdmaPort nic = v->builtin->ops->port(v->builtin);

    return (RdmaPort) {
        .active = v->port.active && nic.active,
        .unplugged = nic.unplugged,
        .mtu_bytes = MIN(v->port.mtu_bytes, nic.mtu_bytes),
    };
}

void verbs_port_reported_down(RdmaBackend *backend)
{
    verbs_of(backend->dev)->down_reported = true;
}

static void verbs_cut_off(Verbs *v)
{
    VerbsQp *q;

    v->cut_off = true;
    QTAILQ_FOREACH(q, &v->qps, next) {
        if (rdma_qp_is_connected(q->qp)) {
            q->must_cut_off = true;
            verbs_qp_mark_ready(q);
        }
    }
}

void verbs_qp_cut_off(VerbsQp *q)
{
    q->must_cut_off = false;
    if (rdma_qp_can_receive(q->qp)) {
        rdma_qp_fail(q->qp, RDMA_EVENT_QP_FATAL, "the port went down");
    }
}

void verbs_follow_nic(Verbs *v)
{
    RdmaPort nic = v->builtin->ops->port(v->builtin);

    v->nic_up = nic.active;
    if (v->nic_up) {
        v->down_reported = false;
        v->cut_off = false;
    } else if (!v->cut_off && (nic.unplugged || v->down_reported)) {
        verbs_cut_off(v);
    }
}
