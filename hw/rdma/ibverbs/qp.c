/*
 * QPs on the host
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "adapter.h"

#define SAME_BIT(ours, theirs) \
    QEMU_BUILD_BUG_ON((int)RDMA_ATTR_##ours != (int)IBV_QP_##theirs)

SAME_BIT(ACCESS, ACCESS_FLAGS);
SAME_BIT(ADDRESS, AV);
SAME_BIT(MAX_RD_ATOMIC, MAX_QP_RD_ATOMIC);
SAME_BIT(DEST_QPN, DEST_QPN);

/* The core drains by fetching no more, so the host's QP stays in RTS. */
#define NOT_FOR_THE_HOST \
    (RDMA_ATTR_CUR_STATE | RDMA_ATTR_SQD_NOTIFY | RDMA_ATTR_PATH_MIG_STATE)

static void hca_qp_send_posted(RdmaQp *qp)
{
    HcaQp *q = qp->opaque;

    q->sends_posted = true;
    hca_qp_mark_ready(q);
}

/* Receives are posted at once, as the guest may next tell its peer to send. */
static void hca_qp_recv_posted(RdmaQp *qp)
{
    hca_post_recvs(qp->opaque);
}

/* Refuse the changes that the host would accept and then not honour. */
static bool hca_qp_check_modify(HcaQp *q, const RdmaQpAttr *attr,
                                uint32_t mask, Error **errp)
{
    Hca *h = q->hca;
    uint32_t port_mtu;

    if (q->ended) {
        error_setg(errp, "the host cannot use this QP again");
        return false;
    }
    /* Only a connection has a path MTU, which it is given on its way to RTR. */
    if (!(mask & RDMA_ATTR_MTU)) {
        return true;
    }
    hca_follow_nic(h);
    if (h->cut_off) {
        error_setg(errp, "the port is down");
        return false;
    }
    port_mtu = hca_host_port(h).mtu_bytes;
    if (attr->mtu_bytes > port_mtu) {
        error_setg(errp, "path MTU %u is above the host port's %u",
                   attr->mtu_bytes, port_mtu);
        hca_warn(h, "mtu", "the guest asks for path MTU %u, but the port has "
                 "%u: raise the MTU of its interface", attr->mtu_bytes,
                 port_mtu);
        return false;
    }
    return true;
}

static bool hca_qp_path(HcaQp *q, const RdmaQpAttr *attr,
                        struct ibv_qp_attr *ibattr, Error **errp)
{
    q->by_host_cm = hca_cm && hca_cm->path(q->hca, q->qp, attr, ibattr);
    q->host_sq_psn = ibattr->sq_psn;
    return q->by_host_cm ||
           hca_address(q->hca, &attr->address, &ibattr->ah_attr, errp);
}

static bool hca_qp_modify(RdmaQp *qp, const RdmaQpAttr *attr, uint32_t mask,
                          Error **errp)
{
    HcaQp *q = qp->opaque;
    struct ibv_qp_attr ibattr = {
        .qp_state = (int)MIN(attr->state, RDMA_QPS_RTS),
        .path_mtu = ib_mtu_code(attr->mtu_bytes),
        .qkey = attr->qkey,
        .rq_psn = attr->rq_psn,
        .sq_psn = attr->sq_psn,
        .dest_qp_num = attr->dest_qpn,
        .qp_access_flags = attr->access & RDMA_ACCESS_ALL,
        .max_rd_atomic = attr->max_rd_atomic,
        .max_dest_rd_atomic = attr->max_dest_rd_atomic,
        .min_rnr_timer = attr->min_rnr_timer,
        .port_num = q->hca->config->ibport,
        .timeout = attr->timeout,
        .retry_cnt = attr->retry_cnt,
        .rnr_retry = attr->rnr_retry,
    };
    bool unlocked;
    int error;

    if (!hca_qp_check_modify(q, attr, mask, errp)) {
        return false;
    }
    if (qp->attr.state == RDMA_QPS_RESET) {
        mask |= RDMA_ATTR_PORT;
    } else if (qp->attr.state == RDMA_QPS_SQD) {
        /*
         * The host's QP is in RTS, which takes no port or P_Key index. Each has
         * only one value anyway.
         */
        mask &= ~(RDMA_ATTR_PORT | RDMA_ATTR_PKEY_INDEX);
    }
    if (mask & RDMA_ATTR_ADDRESS && !hca_qp_path(q, attr, &ibattr, errp)) {
        return false;
    }
    if (q->by_host_cm) {
        ibattr.sq_psn = q->host_sq_psn;
    }
    /* Given an address, the host waits until it has found the peer's MAC. */
    unlocked = mask & RDMA_ATTR_ADDRESS && rdma_unlock(qp->dev);
    error = ibv_modify_qp(q->ibqp, &ibattr,
                          (mask & ~NOT_FOR_THE_HOST) | RDMA_ATTR_STATE);
    rdma_relock(qp->dev, unlocked);
    if (error) {
        hca_refused(q->hca, error, "modify a QP", errp);
        return false;
    }
    q->started = true;
    /* The port can have gone down meanwhile. */
    q->must_cut_off |= qp->type == RDMA_QP_RC && q->hca->cut_off;
    hca_qp_mark_ready(q);
    return true;
}

static void hca_qp_query(RdmaQp *qp, RdmaQpAttr *attr)
{
    HcaQp *q = qp->opaque;
    struct ibv_qp_init_attr init;
    struct ibv_qp_attr ibattr;

    if (!ibv_query_qp(q->ibqp, &ibattr,
                      IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_RQ_PSN, &init)) {
        attr->sq_psn = ibattr.sq_psn;
        attr->rq_psn = ibattr.rq_psn;
        /* Not every adapter has an event for every error. */
        if (ibattr.qp_state == IBV_QPS_ERR) {
            attr->state = RDMA_QPS_ERR;
        }
    }
}

static void hca_qp_halt(RdmaQp *qp)
{
    HcaQp *q = qp->opaque;

    q->unposted = NULL;
    q->started = true;
    hca_qp_set_state(q, IBV_QPS_ERR);
    if (qp->srq) {
        hca_qp_await_flush(q);
    }
    hca_qp_mark_ready(q);
}

static void hca_qp_reset(RdmaQp *qp)
{
    HcaQp *q = qp->opaque;
    RdmaWr *wr;

    if (!q->started) {
        return;
    }
    q->started = false;
    /* An active QP could take more of the SRQ's receives, and lose them. */
    if (qp->srq) {
        hca_qp_set_state(q, IBV_QPS_ERR);
    }
    /*
     * Some providers empty the CQ on a reset and some do not, so look before
     * and after.
     */
    hca_qp_discard_completions(q);
    hca_qp_set_state(q, IBV_QPS_RESET);
    hca_qp_discard_completions(q);
    /* Where RESET is final, the host goes on to flush what we now free. */
    q->ended |= q->hca->reset_is_final;
    q->unposted = NULL;
    q->num_inline = 0;
    q->must_cut_off = false;
    hca_qp_forget_events(q);
    QTAILQ_FOREACH(wr, &qp->sq.fetched, next) {
        if (wr->held_by_host && rdma_op_is_local(wr->opcode)) {
            hca_window_done(q, wr, RDMA_WR_FLUSH_ERR);
            rdma_share_lock(qp->dev, RDMA_HOST_CALL_STEPS);
        }
    }
    hca_windows_unbind(q);
}

static void hca_qp_free(HcaQp *q)
{
    hca_ah_cache_free(q);
    hca_qp_unschedule(q);
    if (q->ibqp) {
        ibv_destroy_qp(q->ibqp);
    }
    if (q->cq) {
        ibv_destroy_cq(q->cq);
    }
    if (q->overflow) {
        ibv_dereg_mr(q->overflow);
    }
    hca_inline_slots_free(q);
    hca_count_call(q->hca);
    g_free(q);
}

static void hca_qp_destroy(RdmaQp *qp)
{
    HcaQp *q = qp->opaque;

    QTAILQ_REMOVE(&q->hca->qps, q, next);
    hca_qp_reset(qp);
    hca_qp_free(q);
}

static char *hca_qp_waiting(RdmaQp *qp)
{
    HcaQp *q = qp->opaque;

    return g_strdup(q->hca->nic_up ? "for the host adapter"
                                     : "for the port to come up");
}

static const RdmaQpOps hca_qp_ops = {
    .modify = hca_qp_modify,
    .query = hca_qp_query,
    .halt = hca_qp_halt,
    .reset = hca_qp_reset,
    .destroy = hca_qp_destroy,
    .send_posted = hca_qp_send_posted,
    .reports_last_wqe = true,
    .recv_posted = hca_qp_recv_posted,
    .waiting = hca_qp_waiting,
};

static bool hca_qp_create_on_host(HcaQp *q, struct ibv_pd *pd, Error **errp)
{
    Hca *h = q->hca;
    RdmaQp *qp = q->qp;
    HcaSrq *s = qp->srq ? qp->srq->opaque : NULL;
    bool overflow = qp->type != RDMA_QP_RC && !s;
    struct ibv_qp_init_attr init = {
        .qp_context = q,
        .qp_type = qp->type == RDMA_QP_RC ? IBV_QPT_RC : IBV_QPT_UD,
        .srq = s ? s->ibsrq : NULL,
        .sq_sig_all = true,
        .cap = {
            .max_send_wr = qp->sq.depth,
            .max_send_sge = hca_sges_for(qp->pd, &qp->sq, false),
            .max_recv_wr = qp->rq.depth,
            .max_recv_sge = s ? 0 : hca_sges_for(qp->pd, &qp->rq, overflow),
        },
    };
    uint32_t recvs = s ? qp->srq->rq.depth : qp->rq.depth;

    q->cq = ibv_create_cq(h->context, qp->sq.depth + recvs, q, h->channel, 0);
    init.send_cq = init.recv_cq = q->cq;
    q->ibqp = q->cq ? ibv_create_qp(pd, &init) : NULL;
    if (!q->ibqp || ibv_req_notify_cq(q->cq, false)) {
        hca_refused(h, errno, "create a QP", errp);
        return false;
    }
    if (s && qp->type == RDMA_QP_RC) {
        s->serves_connections = true;
    }
    if (overflow) {
        q->overflow = hca_overflow_new(h, pd, errp);
        return q->overflow;
    }
    return true;
}

bool hca_create_qp(Hca *h, RdmaQp *qp, Error **errp)
{
    struct ibv_pd *pd = hca_pd(qp->pd, errp);
    HcaQp *q;

    if (!pd) {
        return false;
    }
    if (pd == h->kernel_pd) {
        hca_ram_pin(h);
    }
    if (qp->srq &&
        !hca_srq_attach(h, qp->srq, qp->type != RDMA_QP_RC, errp)) {
        return false;
    }
    q = g_new(HcaQp, 1);
    *q = (HcaQp) { .hca = h, .qp = qp };
    if (!hca_qp_create_on_host(q, pd, errp)) {
        hca_qp_free(q);
        return false;
    }
    QTAILQ_INSERT_TAIL(&h->qps, q, next);
    qp->qpn = q->ibqp->qp_num;
    qp->ops = &hca_qp_ops;
    qp->opaque = q;
    return true;
}
