/*
 * From the host's completions to the guest's, a turn at a time
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "adapter.h"

/* A turn holds the BQL, so it ends after this many QPs. */
#define TURN_QPS    16
#define BATCH       32

/* rxe passes on the kernel's bit, which libibverbs never sets on an RC QP. */
#define INVALIDATED (IBV_WC_WITH_INV | IBV_WC_IP_CSUM_OK)

QEMU_BUILD_BUG_ON((int)RDMA_GENERAL_ERR != (int)IBV_WC_GENERAL_ERR);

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

static bool verbs_can_release(Verbs *v)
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
        v->hot[i] = v->hot[i] == q ? NULL : v->hot[i];
    }
}

static void verbs_qp_mark_hot(VerbsQp *q)
{
    Verbs *v = q->verbs;

    for (int i = 0; i < VERBS_HOT_QPS; i++) {
        if (v->hot[i] == q) {
            return;
        }
    }
    v->hot[v->next_hot++ % VERBS_HOT_QPS] = q;
}

/* The completion channel covers the rest, a little later. */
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

/*
 * Complete the oldest requests, for as long as they are not the host's. Returns
 * whether there were any.
 */
bool verbs_retire_own(VerbsQp *q)
{
    bool any = false;
    RdmaWr *wr;

    while ((wr = rdma_qp_oldest_send(q->qp)) && !wr->held_by_host &&
           (wr->applied || wr->status != RDMA_SUCCESS)) {
        /* A datagram QP can be revived, and must then start afresh. */
        q->unposted = wr->status == RDMA_SUCCESS ? q->unposted : NULL;
        rdma_qp_complete_send(q->qp, wr->status);
        any = true;
    }
    return any;
}

static void verbs_complete_send(VerbsQp *q, RdmaStatus status)
{
    RdmaWr *wr = rdma_qp_oldest_send(q->qp);

    if (!wr || !wr->held_by_host) {
        return;
    }
    if (rdma_op_is_local(wr->opcode)) {
        verbs_window_done(q, wr, status);
    }
    if (wr->payload) {
        q->num_inline--;
    }
    /* An error flushes whatever is held up behind this. */
    q->unposted = status == RDMA_SUCCESS ? q->unposted : NULL;
    q->sends_posted = true;
    rdma_qp_complete_send(q->qp, status);
    verbs_retire_own(q);
}

/* True if its receive is with the host again, for the next datagram. */
static bool verbs_drop_datagram(VerbsQp *q, RdmaWr *wr, uint32_t length)
{
    bool too_long = length > wr->length;

    if ((q->verbs->nic_up && !too_long) || !verbs_post_recv(q, wr)) {
        return false;
    }
    q->qp->dev->counters[too_long ? RDMA_DROP_TOO_LONG : RDMA_DROP_LINK]++;
    return true;
}

static void verbs_complete_recv(VerbsQp *q, RdmaWr *wr,
                                const struct ibv_wc *host)
{
    RdmaWc wc = { .status = (int)host->status };

    if (host->status != IBV_WC_SUCCESS) {
        if (host->status != IBV_WC_WR_FLUSH_ERR) {
            wc.status = wr->status ?: wc.status;
        }
        rdma_qp_complete_recv(q->qp, wr, &wc);
        return;
    }
    if (q->qp->type != RDMA_QP_RC &&
        verbs_drop_datagram(q, wr, host->byte_len)) {
        return;
    }
    /* An SRQ can have such receives from before it served a connection. */
    if (host->opcode == IBV_WC_RECV && host->byte_len > wr->length) {
        wc.status = RDMA_LOC_LEN_ERR;
        rdma_qp_complete_recv(q->qp, wr, &wc);
        return;
    }
    wc = (RdmaWc) {
        .opcode = host->opcode == IBV_WC_RECV_RDMA_WITH_IMM
                  ? RDMA_OP_RECV_WRITE_IMM : RDMA_OP_RECV,
        .length = host->byte_len,
        .src_qpn = q->qp->attr.dest_qpn,
        .has_imm = host->wc_flags & IBV_WC_WITH_IMM,
        .invalidated = q->qp->type == RDMA_QP_RC &&
                       host->wc_flags & INVALIDATED,
        /* The host does not say, and a needless interrupt does no harm. */
        .solicited = true,
    };
    if (q->qp->type != RDMA_QP_RC) {
        wc.grh = RDMA_NETWORK_UNKNOWN;
        wc.src_qpn = host->src_qp;
        wc.service_level = host->sl;
    }
    if (wc.has_imm) {
        wc.imm = be32_to_cpu(host->imm_data);
    } else if (wc.invalidated) {
        wc.imm = host->invalidated_rkey;
        verbs_window_invalidated(q, wc.imm);
    }
    rdma_qp_complete_recv(q->qp, wr, &wc);
}

static int verbs_qp_poll(VerbsQp *q)
{
    struct ibv_wc wc[BATCH];
    int count = ibv_poll_cq(q->cq, BATCH, wc);

    for (int i = 0; i < count; i++) {
        RdmaWr *wr = (RdmaWr *)(uintptr_t)wc[i].wr_id;

        trace_verbs_complete(q->qp->qpn, wr->id, wc[i].status);
        if (wr->opcode == RDMA_OP_RECV) {
            verbs_complete_recv(q, wr, &wc[i]);
        } else {
            verbs_complete_send(q, (int)wc[i].status);
        }
    }
    return count;
}

/* For a QP that is being reset: only an SRQ's receives outlive that. */
void verbs_qp_discard_completions(VerbsQp *q)
{
    struct ibv_wc wc;

    while (!q->ended && ibv_poll_cq(q->cq, 1, &wc) > 0) {
        RdmaWr *wr = (RdmaWr *)(uintptr_t)wc.wr_id;

        if (q->qp->srq && wr->opcode == RDMA_OP_RECV) {
            rdma_srq_retire(q->qp->srq, wr);
        }
    }
}

/* Polling first shows which windows a peer has invalidated. */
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
    if (completions == BATCH) {
        return true;
    }
    verbs_qp_tell_events(q);
    if (completions || q->sends_posted) {
        verbs_qp_mark_hot(q);
    }
    q->sends_posted = q->sends_posted && verbs_post_sends(q);
    if (q->must_arm) {
        /*
         * Only when it is empty, or an adapter fires again at once. Another
         * step finds what slipped in before the arming.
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

void verbs_channel_ready(void *opaque)
{
    Verbs *v = opaque;
    struct ibv_cq *cq;
    void *context;

    if (!ibv_get_cq_event(v->channel, &cq, &context)) {
        VerbsQp *q = context;

        ibv_ack_cq_events(cq, 1);
        q->must_arm = true;
        verbs_qp_mark_ready(q);
    } else if (errno != EAGAIN && errno != EINTR) {
        verbs_die(v);
    }
}
