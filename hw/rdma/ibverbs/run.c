/*
 * The backend's turn: poll the host and post to it, for each QP that is ready
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "adapter.h"

/* A turn holds the BQL, so it ends after this many QPs. */
#define TURN_QPS 16

/*
 * Returns whether the QP needs another step. It polls before it posts, so that
 * it knows which windows a peer has invalidated.
 */
static bool hca_qp_step(HcaQp *q)
{
    int completions;

    if (q->hca->dead && !q->ended) {
        hca_qp_abandon(q);
    }
    /* A reset lets other turns run before it has discarded the requests. */
    if (q->ended || q->qp->attr.state == RDMA_QPS_RESET) {
        return false;
    }
    if (q->must_cut_off) {
        hca_qp_cut_off(q);
    }
    completions = hca_qp_poll(q);
    if (completions == HCA_BATCH) {
        return true;
    }
    hca_qp_tell_events(q);
    if (completions || q->sends_posted) {
        hca_qp_mark_hot(q);
    }
    if (q->sends_posted) {
        q->sends_posted = hca_post_sends(q);
    }
    if (q->must_arm) {
        /*
         * The CQ is armed only when it is empty, or an adapter would fire again
         * at once. Another step finds what came just before the arming.
         */
        q->must_arm = false;
        ibv_req_notify_cq(q->cq, false);
        return true;
    }
    return q->sends_posted;
}

bool hca_run(RdmaBackend *backend)
{
    Hca *h = hca_of(backend->dev);
    bool more = h->builtin->ops->run(h->builtin);
    HcaQp *q;

    if (h->dead && !h->death_told) {
        hca_tell_death(h);
    }
    hca_follow_nic(h);
    /* With its port down, the guest could not end these itself. */
    if (h->cut_off) {
        hca_cm_reset(h);
    }
    hca_release_held(h);
    /* The built-in transport must not use up the adapter's time. */
    rdma_slice_begin(backend->dev);
    for (int i = 0; i < TURN_QPS && (q = QTAILQ_FIRST(&h->ready)); i++) {
        QTAILQ_REMOVE(&h->ready, q, ready);
        if (hca_qp_step(q)) {
            hca_qp_mark_ready(q);
        }
        rdma_slice_count(backend->dev, RDMA_HOST_CALL_STEPS);
        if (rdma_slice_is_over(backend->dev)) {
            break;
        }
    }
    return more || !QTAILQ_EMPTY(&h->ready) || hca_can_release(h);
}
