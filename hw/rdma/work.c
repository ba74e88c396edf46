/*
 * A request's way from the doorbell to the backend, and its checks
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "internal.h"

#define QKEY_USE_QPS_OWN 0x80000000

void rdma_qp_resume_sends(RdmaQp *qp)
{
    if (rdma_qp_flushes_sends(qp)) {
        rdma_qp_flush(qp);
    } else if (qp->attr.state == RDMA_QPS_RTS) {
        qp->ops->send_posted(qp);
    }
}

void rdma_qp_send_posted(RdmaQp *qp)
{
    qp->dev->doorbell_qp = qp;
    rdma_qp_resume_sends(qp);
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
    if (rdma_op_is_rd_atomic(wr->opcode) && !qp->attr.max_rd_atomic) {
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
    RdmaBuffer buffer = rdma_wr_buffer(qp->pd, wr,
                                       rdma_op_is_rd_atomic(wr->opcode)
                                           ? RDMA_ACCESS_LOCAL_WRITE
                                           : RDMA_ACCESS_LOCAL_READ);
    Error *err = NULL;
    RdmaStatus status = qp->type == RDMA_QP_RC
                        ? rdma_check_connected(qp, wr, &err)
                        : rdma_check_datagram(qp, wr, &err);

    if (!err && !wr->payload && rdma_buffer_access_error(&buffer)) {
        error_setg(&err, "bad lkey: %s", rdma_buffer_access_error(&buffer));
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
        return NULL;
    }
    if (wr && wr->is_inline && !wr->payload) {
        rdma_inline_take(qp, wr);
    }
    if (wr && wr->status == RDMA_SUCCESS) {
        wr->status = rdma_check_send(qp, wr);
    }
    return wr;
}

bool rdma_wr_key_is_busy(RdmaQp *qp, const RdmaWr *wr)
{
    rdma_slice_count(qp->dev, qp->sq.num_fetched);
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

void rdma_qp_return_recv(RdmaQp *qp, RdmaWr *wr)
{
    rdma_queue_put_back(qp->dev, qp->srq ? &qp->srq->rq : &qp->rq, wr);
}
