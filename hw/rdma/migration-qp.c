/*
 * Saving and loading a QP, with the requests that it has copied
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "migration.h"

static const VMStateDescription vmstate_address = RDMA_VMSTATE("address",
    VMSTATE_BUFFER(dgid.s6_addr, RdmaAddress),
    VMSTATE_BUFFER(dmac.a, RdmaAddress),
    VMSTATE_UINT8(sgid_index, RdmaAddress),
    VMSTATE_UINT8(hop_limit, RdmaAddress),
    VMSTATE_UINT8(traffic_class, RdmaAddress),
    VMSTATE_UINT8(service_level, RdmaAddress),
    VMSTATE_UINT32(flow_label, RdmaAddress));

static const VMStateDescription vmstate_qp = RDMA_VMSTATE("qp",
    VMSTATE_UINT32(qpn, RdmaQp),
    VMSTATE_UINT32(type, RdmaQp),
    VMSTATE_BOOL(signal_all, RdmaQp),
    VMSTATE_BOOL(draining, RdmaQp),
    VMSTATE_UINT32(attr.state, RdmaQp),
    VMSTATE_STRUCT(attr.address, RdmaQp, 1, vmstate_address, RdmaAddress),
    VMSTATE_UINT32(attr.access, RdmaQp),
    VMSTATE_UINT32(attr.qkey, RdmaQp),
    VMSTATE_UINT32(attr.mtu_bytes, RdmaQp),
    VMSTATE_UINT32(attr.dest_qpn, RdmaQp),
    VMSTATE_UINT8(attr.port, RdmaQp),
    VMSTATE_UINT8(attr.timeout, RdmaQp),
    VMSTATE_UINT8(attr.retry_cnt, RdmaQp),
    VMSTATE_UINT8(attr.rnr_retry, RdmaQp),
    VMSTATE_UINT8(attr.min_rnr_timer, RdmaQp),
    VMSTATE_UINT8(attr.max_rd_atomic, RdmaQp),
    VMSTATE_UINT8(attr.max_dest_rd_atomic, RdmaQp),
    VMSTATE_BOOL(attr.sqd_notify, RdmaQp));

static const VMStateDescription vmstate_wr = RDMA_VMSTATE("request",
    VMSTATE_UINT64(id, RdmaWr),
    VMSTATE_UINT32(opcode, RdmaWr),
    VMSTATE_UINT32(status, RdmaWr),
    VMSTATE_UINT32(imm, RdmaWr),
    VMSTATE_UINT32(key, RdmaWr),
    VMSTATE_BOOL(signaled, RdmaWr),
    VMSTATE_BOOL(solicited, RdmaWr),
    VMSTATE_BOOL(fence, RdmaWr),
    VMSTATE_BOOL(applied, RdmaWr),
    VMSTATE_UINT32(psn, RdmaWr),
    VMSTATE_UINT32(psns, RdmaWr),
    VMSTATE_UINT32(num_sge, RdmaWr));

static const VMStateDescription vmstate_remote = RDMA_VMSTATE("remote",
    VMSTATE_UINT64(remote.addr, RdmaWr),
    VMSTATE_UINT64(remote.compare_add, RdmaWr),
    VMSTATE_UINT64(remote.swap, RdmaWr),
    VMSTATE_UINT32(remote.key, RdmaWr));

static const VMStateDescription vmstate_datagram = RDMA_VMSTATE("datagram",
    VMSTATE_STRUCT(ud.address, RdmaWr, 1, vmstate_address, RdmaAddress),
    VMSTATE_UINT32(ud.qpn, RdmaWr),
    VMSTATE_UINT32(ud.qkey, RdmaWr));

const VMStateDescription rdma_vmstate_sge = RDMA_VMSTATE("sge",
    VMSTATE_UINT64(addr, RdmaSge),
    VMSTATE_UINT32(length, RdmaSge),
    VMSTATE_UINT32(key, RdmaSge));

static const VMStateDescription *rdma_wr_operands(const RdmaQp *qp)
{
    return qp->type == RDMA_QP_RC ? &vmstate_remote : &vmstate_datagram;
}

static void rdma_wr_save(RdmaStream *f, RdmaQp *qp, RdmaWr *wr)
{
    rdma_stream_put(f, &vmstate_wr, wr);
    for (uint32_t i = 0; i < wr->num_sge; i++) {
        rdma_stream_put(f, &rdma_vmstate_sge, &wr->sge[i]);
    }
    if (wr->opcode == RDMA_OP_FAST_REG) {
        rdma_region_save(f, &wr->region);
    } else {
        rdma_stream_put(f, rdma_wr_operands(qp), wr);
    }
}

static bool rdma_send_is_possible(const RdmaQp *qp, const RdmaWr *wr)
{
    if (wr->opcode >= RDMA_OP_RECV) {
        return false;
    }
    if (wr->status != RDMA_SUCCESS) {
        return true;
    }
    if (qp->type != RDMA_QP_RC) {
        return (wr->opcode == RDMA_OP_SEND || wr->opcode == RDMA_OP_SEND_IMM) &&
               wr->length <= RDMA_MTU_MAX &&
               wr->ud.address.sgid_index < RDMA_MAX_GIDS;
    }
    return wr->opcode != RDMA_OP_INVALID &&
           (rdma_op_is_atomic(wr->opcode) ? wr->length == RDMA_ATOMIC_BYTES
                                          : wr->length <= RDMA_MAX_MESSAGE);
}

static RdmaWr *rdma_wr_load(RdmaStream *f, RdmaQp *qp, RdmaQueue *queue,
                            Error **errp)
{
    RdmaWr *wr = rdma_queue_add(qp->dev, queue);
    bool sending = queue == &qp->sq;

    if (!rdma_stream_get(f, &vmstate_wr, wr, errp)) {
        return NULL;
    }
    if (wr->num_sge > queue->max_sge || wr->status > RDMA_GENERAL_ERR) {
        error_setg(errp, "a request has an impossible status or SGE count");
        return NULL;
    }
    for (uint32_t i = 0; i < wr->num_sge; i++) {
        if (!rdma_stream_get(f, &rdma_vmstate_sge, &wr->sge[i], errp)) {
            return NULL;
        }
    }
    if (wr->opcode == RDMA_OP_FAST_REG
        ? !rdma_region_load(f, &wr->region, qp->dev->limits.max_fast_reg_pages,
                            errp)
        : !rdma_stream_get(f, rdma_wr_operands(qp), wr, errp)) {
        return NULL;
    }
    rdma_wr_measure(wr);
    if (sending ? !rdma_send_is_possible(qp, wr) : wr->opcode != RDMA_OP_RECV) {
        error_setg(errp, "request 0x%" PRIx64 " cannot have been under way",
                   wr->id);
        return NULL;
    }
    return wr;
}

void rdma_qp_save(RdmaStream *f, void *object)
{
    RdmaQp *qp = object;
    RdmaWr *wr;

    rdma_stream_put(f, &vmstate_qp, qp);
    rdma_stream_put_number(f, qp->pd->handle);
    rdma_stream_put_number(f, qp->send_cq->handle);
    rdma_stream_put_number(f, qp->recv_cq->handle);
    rdma_queue_save(f, qp->dev, &qp->sq);
    rdma_stream_put_number(f, !!qp->srq);
    if (qp->srq) {
        rdma_stream_put_number(f, qp->srq->handle);
    } else {
        rdma_queue_save(f, qp->dev, &qp->rq);
    }

    rdma_stream_put_number(f, qp->sq.num_fetched);
    QTAILQ_FOREACH(wr, &qp->sq.fetched, next) {
        rdma_wr_save(f, qp, wr);
    }
    rdma_stream_put_number(f, !!qp->filling);
    if (qp->filling) {
        rdma_wr_save(f, qp, qp->filling);
    }
    qp->ops->save(f, qp);
}

static bool rdma_qp_load_parts(RdmaStream *f, RdmaQp *qp, Error **errp)
{
    RdmaDevice *dev = qp->dev;
    uint32_t max_depth = dev->limits.max_qp_wr;
    uint32_t has_srq;

#define LOAD(field, table) \
    (qp->field = rdma_load_reference(f, &dev->table, errp))

    return LOAD(pd, pds) && LOAD(send_cq, cqs) && LOAD(recv_cq, cqs) &&
        rdma_queue_load(f, dev, RDMA_RING_SEND, max_depth, &qp->sq, errp) &&
        rdma_stream_get_number(f, "its SRQ count", 1, &has_srq, errp) &&
        (has_srq ? !!LOAD(srq, srqs) :
         rdma_queue_load(f, dev, RDMA_RING_RECV, max_depth, &qp->rq, errp));
}

static bool rdma_qp_load_requests(RdmaStream *f, RdmaQp *qp, Error **errp)
{
    RdmaQpState state = qp->attr.state;
    bool sends = state == RDMA_QPS_RTS || state == RDMA_QPS_SQD;
    bool fills = qp->type == RDMA_QP_RC && rdma_qp_can_receive(qp);
    uint32_t count;

    if (!rdma_stream_get_number(f, "its count of sends",
                                sends ? qp->sq.depth : 0, &count, errp)) {
        return false;
    }
    while (count--) {
        if (qp->dev->fetched_requests >= RDMA_FETCHED_SHARED +
            (RDMA_FETCHED_PER_QUEUE + 1) * qp->dev->limits.max_qp) {
            error_setg(errp, "too many requests are under way");
            return false;
        }
        if (!rdma_wr_load(f, qp, &qp->sq, errp)) {
            return false;
        }
    }
    if (!rdma_stream_get_number(f, "its count of open receives", fills, &count,
                                errp)) {
        return false;
    }
    if (count) {
        qp->filling = rdma_wr_load(f, qp, qp->srq ? &qp->srq->rq : &qp->rq,
                                   errp);
    }
    return !count || qp->filling;
}

bool rdma_qp_load(RdmaStream *f, RdmaDevice *dev, Error **errp)
{
    RdmaQp template = { .dev = dev };
    RdmaQp *qp = NULL;

    if (rdma_stream_get(f, &vmstate_qp, &template, errp) &&
        rdma_qp_attr_check_loaded(&template, errp) &&
        rdma_qp_load_parts(f, &template, errp)) {
        qp = rdma_qp_create(&template, errp);
    }
    if (!qp) {
        dev->frontend->free_ring(template.sq.ring);
        dev->frontend->free_ring(template.rq.ring);
        return false;
    }
    return rdma_qp_load_requests(f, qp, errp) && qp->ops->load(f, qp, errp);
}
