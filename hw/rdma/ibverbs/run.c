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
static bool verbs_qp_step(VerbsQp *q)
{
    int completions;

    if (q->verbs->dead && !q->ended) {
        verbs_qp_abandon(q);
    }
    /* A reset lets other turns run before it has discarded the requests. */
    if (q->ended || q->qp->attr.state == RDMA_QPS_RESET) {
        return false;
    }
    if (q->must_cut_off) {
        verbs_qp_cut_off(q);
    }
    completions = verbs_qp_poll(q);
    if (completions == VERBS_BATCH) {
        return true;
    }
    verbs_qp_tell_events(q);
    if (completions || q->sends_posted) {
        verbs_qp_mark_hot(q);
    }
    if (q->sends_posted) {
        q->sends_posted = verbs_post_sends(q);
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

bool verbs_run(RdmaBackend *backend)
{
    Verbs *v = verbs_of(backend->dev);
    bool more = v->builtin->ops->run(v->builtin);
    VerbsQp *q;

    if (v->dead && !v->death_told) {
        verbs_tell_death(v);
    }
    verbs_follow_nic(v);
    /* With its port down, the guest could not end these itself. */
    if (v->cut_off) {
        verbs_cm_reset(v);
    }
    verbs_release_held(v);
    /* The built-in transport must not use up the adapter's time. */
    rdma_slice_begin(backend->dev);
    for (int i = 0; i < TURN_QPS && (q = QTAILQ_FIRST(&v->ready)); i++) {
        QTAILQ_REMOVE(&v->ready, q, ready);
        if (verbs_qp_step(q)) {
            verbs_qp_mark_ready(q);
        }
        rdma_slice_count(backend->dev, RDMA_HOST_CALL_STEPS);
        if (rdma_slice_is_over(backend->dev)) {
            break;
        }
    }
    return more || !QTAILQ_EMPTY(&v->ready) || verbs_can_release(v);
}
