/*
 * The lists of QPs that a turn should look at, and of those that must wait
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "adapter.h"

void hca_qp_mark_ready(HcaQp *q)
{
    if (!QTAILQ_IN_USE(q, ready)) {
        QTAILQ_INSERT_TAIL(&q->hca->ready, q, ready);
        rdma_device_wake(q->qp->dev);
    }
}

/* Its sends wait for the NIC to come up, or for another QP's lookup to end. */
void hca_qp_hold(HcaQp *q)
{
    if (!QTAILQ_IN_USE(q, held)) {
        QTAILQ_INSERT_TAIL(&q->hca->held, q, held);
    }
}

bool hca_can_release(Hca *h)
{
    return !QTAILQ_EMPTY(&h->held) && h->nic_up && !h->lookup;
}

/* Only the first QP goes, since it may start the next lookup. */
void hca_release_held(Hca *h)
{
    HcaQp *q = QTAILQ_FIRST(&h->held);

    if (hca_can_release(h)) {
        QTAILQ_REMOVE(&h->held, q, held);
        q->sends_posted = true;
        hca_qp_mark_ready(q);
    }
}

void hca_qp_unschedule(HcaQp *q)
{
    Hca *h = q->hca;

    if (QTAILQ_IN_USE(q, ready)) {
        QTAILQ_REMOVE(&h->ready, q, ready);
    }
    if (QTAILQ_IN_USE(q, held)) {
        QTAILQ_REMOVE(&h->held, q, held);
    }
    for (int i = 0; i < HCA_HOT_QPS; i++) {
        if (h->hot[i] == q) {
            h->hot[i] = NULL;
        }
    }
}

/* Remember it among the few that were busy last. */
void hca_qp_mark_hot(HcaQp *q)
{
    Hca *h = q->hca;

    for (int i = 0; i < HCA_HOT_QPS; i++) {
        if (h->hot[i] == q) {
            return;
        }
    }
    h->hot[h->next_hot++ % HCA_HOT_QPS] = q;
}

/*
 * A guest that polls a CQ has us poll the host for its busiest QPs. The
 * completion channel covers the others, a little later.
 */
void hca_poll_cq(RdmaCq *cq)
{
    Hca *h = hca_of(cq->dev);

    for (int i = 0; i < HCA_HOT_QPS; i++) {
        HcaQp *q = h->hot[i];

        if (q && (q->qp->send_cq == cq || q->qp->recv_cq == cq)) {
            hca_qp_mark_ready(q);
        }
    }
}
