/*
 * A request's way from doorbell to completion: checks, signalling, flushing
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "internal.h"

#define QKEY_USE_QPS_OWN 0x80000000

static bool rdma_qp_flushes_sends(const RdmaQp *qp)
{
    return qp->attr.state == RDMA_QPS_ERR || qp->attr.state == RDMA_QPS_SQE;
}

void rdma_qp_send_posted(RdmaQp *qp)
{
    if (rdma_qp_flushes_sends(qp)) {
        rdma_qp_flush(qp);
    } else if (qp->attr.state == RDMA_QPS_RTS) {
        qp->ops->send_posted(qp);
    }
}

void rdma_qp_recv_posted(RdmaQp *qp)
{
    if (qp->attr.state == RDMA_QPS_ERR) {
        rdma_qp_flush(qp);
    } else if (qp->attr.state != RDMA_QPS_RESET && !qp->srq &&
               qp->ops->recv_posted) {
        qp->ops->recv_posted(qp);
    }
}

static RdmaStatus rdma_check_datagram(RdmaQp *qp, RdmaWr *wr, Error **errp)
{
    if (wr->opcode != RDMA_OP_SEND && wr->opcode != RDMA_OP_SEND_IMM) {
        error_setg(errp, "a datagram QP can only SEND");
        return RDMA_LOC_QP_OP_ERR;
    }
    if (!rdma_address_check(qp->dev, &wr->ud.address, errp)) {
        return RDMA_LOC_QP_OP_ERR;
    }
    if (wr->length > rdma_device_port(qp->dev).mtu_bytes) {
        error_setg(errp, "%u bytes is above the port's MTU", wr->length);
        return RDMA_LOC_LEN_ERR;
    }
    if (wr->ud.qkey & QKEY_USE_QPS_OWN) {
        wr->ud.qkey = qp->attr.qkey;
    }
    return RDMA_SUCCESS;
}

static RdmaStatus rdma_check_connected(RdmaQp *qp, RdmaWr *wr, Error **errp)
{
    bool atomic = rdma_op_is_atomic(wr->opcode);

    if (atomic && !qp->dev->limits.atomics) {
        error_setg(errp, "the device has no atomics");
        return RDMA_LOC_QP_OP_ERR;
    }
    if (rdma_op_fetches(wr->opcode) && !qp->attr.max_rd_atomic) {
        error_setg(errp, "max_rd_atomic is 0");
        return RDMA_LOC_QP_OP_ERR;
    }
    if (atomic ? wr->length != RDMA_ATOMIC_BYTES
               : wr->length > qp->dev->limits.max_message) {
        error_setg(errp, "it cannot be %u bytes long", wr->length);
        return RDMA_LOC_LEN_ERR;
    }
    return RDMA_SUCCESS;
}

static RdmaStatus rdma_check_send(RdmaQp *qp, RdmaWr *wr)
{
    RdmaBuffer buffer = rdma_wr_buffer(qp->pd, wr, rdma_op_fetches(wr->opcode)
                                       ? RDMA_ACCESS_LOCAL_WRITE
                                       : RDMA_ACCESS_LOCAL_READ);
    Error *err = NULL;
    RdmaStatus status = qp->type == RDMA_QP_RC
                        ? rdma_check_connected(qp, wr, &err)
                        : rdma_check_datagram(qp, wr, &err);

    if (!err && rdma_buffer_objection(&buffer)) {
        error_setg(&err, "bad lkey: %s", rdma_buffer_objection(&buffer));
        status = RDMA_LOC_PROT_ERR;
    }
    if (err) {
        rdma_guest_report(qp->dev, err, "QP 0x%x request 0x%" PRIx64, qp->qpn,
                          wr->id);
    }
    return status;
}

RdmaWr *rdma_qp_fetch_send(RdmaQp *qp)
{
    RdmaWr *wr;

    if (qp->attr.state != RDMA_QPS_RTS ||
        !rdma_queue_may_grow(qp->dev, &qp->sq)) {
        return NULL;
    }
    wr = rdma_queue_fetch_send(qp);
    if (qp->sq.broken) {
        rdma_qp_note_error(qp, "the send ring is corrupt");
        rdma_qp_fail(qp, RDMA_EVENT_QP_FATAL);
    } else if (wr && wr->status == RDMA_SUCCESS) {
        wr->status = rdma_check_send(qp, wr);
    }
    return wr;
}

bool rdma_wr_key_is_busy(RdmaQp *qp, const RdmaWr *wr)
{
    for (RdmaWr *earlier = rdma_qp_oldest_send(qp); earlier != wr;
         earlier = QTAILQ_NEXT(earlier, next)) {
        for (uint32_t i = 0; i < earlier->num_sge; i++) {
            if (earlier->sge[i].key == wr->key) {
                return true;
            }
        }
    }
    return false;
}

RdmaStatus rdma_wr_apply_local(RdmaQp *qp, RdmaWr *wr)
{
    wr->applied = true;
    if (wr->opcode == RDMA_OP_FAST_REG) {
        return rdma_mr_fast_register(qp->pd, wr);
    }
    if (!rdma_mr_invalidate(qp->pd, wr->key)) {
        rdma_guest_error(qp->dev, "key 0x%x cannot be invalidated", wr->key);
        return RDMA_LOC_PROT_ERR;
    }
    return RDMA_SUCCESS;
}

RdmaWr *rdma_qp_fetch_recv(RdmaQp *qp)
{
    RdmaWr *wr = qp->srq ? rdma_srq_fetch(qp->srq)
                         : rdma_queue_fetch_recv(qp->dev, &qp->rq);

    if (qp->srq ? qp->srq->rq.broken : qp->rq.broken) {
        rdma_qp_note_error(qp, "the receive ring is corrupt");
        rdma_qp_fail(qp, RDMA_EVENT_QP_FATAL);
    }
    return wr;
}

static void rdma_note_outcome(RdmaQp *qp, const char *kind, const RdmaWc *wc)
{
    if (wc->status != RDMA_SUCCESS && wc->status != RDMA_WR_FLUSH_ERR) {
        rdma_qp_note_error(qp, "%s 0x%" PRIx64 " failed: %s", kind, wc->wr_id,
                           rdma_status_name(wc->status));
    }
}

/* The slot is free before the guest can see the completion. */
static void rdma_finish_send(RdmaQp *qp, RdmaWr *wr, RdmaStatus status)
{
    bool report = status != RDMA_SUCCESS || wr->signaled || qp->signal_all;
    RdmaWc wc = {
        .wr_id = wr->id,
        .opcode = wr->opcode,
        .status = status,
        .length = status == RDMA_SUCCESS ? wr->length : 0,
    };

    trace_rdma_finish_send(qp->qpn, wr->id, status);
    rdma_note_outcome(qp, "send", &wc);
    rdma_queue_retire(qp->dev, &qp->sq, wr);
    if (report) {
        rdma_cq_post(qp->send_cq, qp, &wc);
    }
}

static void rdma_finish_recv(RdmaQp *qp, RdmaWr *wr, RdmaWc *wc)
{
    wc->wr_id = wr->id;
    wc->opcode = wc->opcode ?: RDMA_OP_RECV;
    rdma_note_outcome(qp, "receive", wc);
    if (qp->filling == wr) {
        qp->filling = NULL;
    }
    if (qp->srq) {
        rdma_srq_retire(qp->srq, wr);
    } else {
        rdma_queue_retire(qp->dev, &qp->rq, wr);
    }
    rdma_cq_post(qp->recv_cq, qp, wc);
}

void rdma_qp_complete_send(RdmaQp *qp, RdmaStatus status)
{
    rdma_finish_send(qp, rdma_qp_oldest_send(qp), status);
    if (rdma_qp_flushes_sends(qp)) {
        rdma_qp_flush(qp);
    } else if (status == RDMA_SUCCESS) {
        rdma_qp_check_drained(qp);
    } else if (qp->type == RDMA_QP_RC || status == RDMA_WR_FLUSH_ERR) {
        rdma_qp_enter_error(qp);
    } else {
        /* A datagram QP goes on receiving. */
        rdma_qp_set_state(qp, RDMA_QPS_SQE);
        rdma_qp_flush(qp);
    }
}

void rdma_qp_complete_recv(RdmaQp *qp, RdmaWr *wr, RdmaWc *wc)
{
    rdma_finish_recv(qp, wr, wc);
    if (wc->status != RDMA_SUCCESS || qp->attr.state == RDMA_QPS_ERR) {
        rdma_qp_enter_error(qp);
    }
}

/*
 * A ring's worth covers all that was posted when we began, and whatever the
 * guest adds meanwhile comes with a doorbell of its own.
 */
static void rdma_flush_sends(RdmaQp *qp)
{
    for (uint32_t i = 0; i < qp->sq.depth; i++) {
        RdmaWr *wr = rdma_qp_oldest_send(qp) ?: rdma_queue_fetch_send(qp);

        if (!wr || wr->on_adapter) {
            break;
        }
        rdma_finish_send(qp, wr, RDMA_WR_FLUSH_ERR);
    }
}

static void rdma_flush_recvs(RdmaQp *qp)
{
    RdmaWc wc = { .status = RDMA_WR_FLUSH_ERR };

    if (qp->filling) {
        rdma_finish_recv(qp, qp->filling, &wc);
    }
    for (uint32_t i = 0; i < qp->rq.depth; i++) {
        RdmaWr *wr = QTAILQ_FIRST(&qp->rq.fetched) ?:
                     rdma_queue_fetch_recv(qp->dev, &qp->rq);

        if (!wr || wr->on_adapter) {
            break;
        }
        rdma_finish_recv(qp, wr, &wc);
    }
}

void rdma_qp_flush(RdmaQp *qp)
{
    rdma_flush_sends(qp);
    if (qp->attr.state == RDMA_QPS_ERR) {
        rdma_flush_recvs(qp);
    }
}
