/*
 * The lists of QPs that a turn should look at, and of those that must wait
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "adapter.h"

void verbs_qp_mark_ready(VerbsQp *q)
{
    if (!QTAILQ_IN_USE(q, ready)) {
        QTAILQ_INSERT_TAIL(&q->verbs->ready, q, ready);
        rdma_device_wake(q->qp->dev);
    }
}

/* Its sends wait for the NIC to come up, or for another QP's lookup to end. */
void verbs_qp_hold(VerbsQp *q)
{
    if (!QTAILQ_IN_USE(q, held)) {
        QTAILQ_INSERT_TAIL(&q->verbs->held, q, held);
    }
}

bool verbs_can_release(Verbs *v)
{
    return !QTAILQ_EMPTY(&v->held) && v->nic_up && !v->lookup;
}

/* Only the first QP goes, since it may start the next lookup. */
void verbs_release_held(Verbs *v)
{
    VerbsQp *q = QTAILQ_FIRST(&v->held);

    if (verbs_can_release(v)) {
        QTAILQ_REMOVE(&v->held, q, held);
        q->sends_posted = true;
        verbs_qp_mark_ready(q);
    }
}

void verbs_qp_unschedule(VerbsQp *q)
{
    Verbs *v = q->verbs;

    if (QTAILQ_IN_USE(q, ready)) {
        QTAILQ_REMOVE(&v->ready, q, ready);
    }
    if (QTAILQ_IN_USE(q, held)) {
        QTAILQ_REMOVE(&v->held, q, held);
    }
    for (int i = 0; i < VERBS_HOT_QPS; i++) {
        if (v->hot[i] == q) {
            v->hot[i] = NULL;
        }
    }
}

/* Remember it among the few that were busy last. */
void verbs_qp_mark_hot(VerbsQp *q)
{
    Verbs *v = q->verbs;

    for (int i = 0; i < VERBS_HOT_QPS; i++) {
        if (v->hot[i] == q) {
            return;
        }
    }
    v->hot[v->next_hot++ % VERBS_HOT_QPS] = q;
}

/*
 * A guest that polls a CQ has us poll the host for its busiest QPs. The
 * completion channel covers the others, a little later.
 */
void verbs_poll_cq(RdmaCq *cq)
{
    Verbs *v = verbs_of(cq->dev);

    for (int i = 0; i < VERBS_HOT_QPS; i++) {
        VerbsQp *q = v->hot[i];

        if (q && (q->qp->send_cq == cq || q->qp->recv_cq == cq)) {
            verbs_qp_mark_ready(q);
        }
    }
}
