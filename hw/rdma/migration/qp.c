/*
 * Saving and loading a QP, with the requests that it has copied
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/cutils.h"
#include "parts.h"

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
    VMSTATE_UINT32_ARRAY(opaque, RdmaWr, RDMA_WR_OPAQUE_WORDS),
    VMSTATE_UINT32(num_sge, RdmaWr),
    VMSTATE_SINGLE(is_inline, RdmaWr, 2, vmstate_info_bool, bool));

static const VMStateDescription vmstate_remote = RDMA_VMSTATE("remote",
    VMSTATE_UINT64(remote.addr, RdmaWr),
    VMSTATE_UINT64(remote.compare_add, RdmaWr),
    VMSTATE_UINT64(remote.swap, RdmaWr),
    VMSTATE_UINT32(remote.key, RdmaWr));

static const VMStateDescription vmstate_datagram = RDMA_VMSTATE("datagram",
    VMSTATE_STRUCT(ud.address, RdmaWr, 1, vmstate_address, RdmaAddress),
    VMSTATE_UINT32(ud.qpn, RdmaWr),
    VMSTATE_UINT32(ud.qkey, RdmaWr));

static const VMStateDescription vmstate_bind = RDMA_VMSTATE("bind",
    VMSTATE_UINT64(bind.addr, RdmaWr),
    VMSTATE_UINT64(bind.length, RdmaWr),
    VMSTATE_UINT32(bind.mr_key, RdmaWr),
    VMSTATE_UINT32(bind.access, RdmaWr));

static const VMStateDescription vmstate_flush = RDMA_VMSTATE("flush",
    VMSTATE_UINT64(flush.addr, RdmaWr),
    VMSTATE_UINT64(flush.length, RdmaWr),
    VMSTATE_UINT32(flush.key, RdmaWr),
    VMSTATE_UINT8(flush.placement, RdmaWr),
    VMSTATE_UINT8(flush.level, RdmaWr));

static const VMStateDescription *rdma_wr_operands(const RdmaQp *qp,
                                                  const RdmaWr *wr)
{
    if (wr->opcode == RDMA_OP_BIND_MW) {
        return &vmstate_bind;
    }
    if (wr->opcode == RDMA_OP_FLUSH) {
        return &vmstate_flush;
    }
    return rdma_qp_has_one_peer(qp) ? &vmstate_remote : &vmstate_datagram;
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
        rdma_stream_put(f, rdma_wr_operands(qp, wr), wr);
    }
    if (wr->is_inline) {
        rdma_stream_put_bytes(f, wr->payload, wr->length);
    }
}

/* Whether the frontend could have read the request from that queue's ring. */
static bool rdma_wr_is_possible(const RdmaQueue *queue, const RdmaWr *wr)
{
    if (!queue->sends) {
        return wr->opcode == RDMA_OP_RECV && !wr->is_inline;
    }
    if (wr->opcode == RDMA_OP_INVALID && wr->status == RDMA_SUCCESS) {
        return false;
    }
    if (wr->opcode >= RDMA_OP__MAX || wr->opcode == RDMA_OP_RECV ||
        wr->opcode == RDMA_OP_RECV_WRITE_IMM) {
        return false;
    }
    return !wr->is_inline || rdma_wr_can_be_inline(wr);
}

static bool rdma_wr_refuse(const RdmaWr *wr, Error **errp)
{
    error_setg(errp, "request 0x%" PRIx64 " cannot have been under way",
               wr->id);
    return false;
}

static bool rdma_payload_load(RdmaStream *f, RdmaQp *qp, RdmaWr *wr,
                              Error **errp)
{
    RdmaDevice *dev = qp->dev;
    /*
     * RDMA_INLINE_SHARED can be exceeded by RDMA_INLINE_PER_QUEUE requests of
     * each QP, and by the owners' own parts if others have taken the common
     * part.
     */
    uint64_t beyond = (RDMA_INLINE_PER_QUEUE * dev->limits.max_qp + 1) *
                      (sizeof(*wr) + RDMA_MAX_SGE * sizeof(RdmaSge) +
                       RDMA_MAX_INLINE);

    rdma_wr_alloc_payload(dev, &qp->sq, wr);
    if (rdma_budget_used(dev, RDMA_BUDGET_INLINE_BYTES) >
        RDMA_INLINE_SHARED * 3 / 2 + beyond) {
        error_setg(errp, "too much inline data is waiting");
        return false;
    }
    return rdma_stream_get_bytes(f, wr->payload, wr->length, errp);
}

/* The request is on one of the queue's lists, and is freed with that list. */
static bool rdma_wr_load(RdmaStream *f, RdmaQp *qp, RdmaQueue *queue,
                         RdmaWr *wr, Error **errp)
{
    uint32_t max_pages = qp->dev->limits.max_fast_reg_pages;

    if (!rdma_stream_get(f, &vmstate_wr, wr, errp)) {
        return false;
    }
    if (wr->num_sge > queue->max_sge || wr->status > RDMA_GENERAL_ERR) {
        error_setg(errp, "a request has an impossible status or SGE count");
        return false;
    }
    for (uint32_t i = 0; i < wr->num_sge; i++) {
        if (!rdma_stream_get(f, &rdma_vmstate_sge, &wr->sge[i], errp)) {
            return false;
        }
    }
    if (wr->opcode == RDMA_OP_FAST_REG) {
        if (!rdma_region_load(f, &wr->region, max_pages, errp)) {
            return false;
        }
    } else if (!rdma_stream_get(f, rdma_wr_operands(qp, wr), wr, errp)) {
        return false;
    }
    rdma_wr_measure(wr);
    if (!rdma_wr_is_possible(queue, wr)) {
        return rdma_wr_refuse(wr, errp);
    }
    return !wr->is_inline || rdma_payload_load(f, qp, wr, errp);
}

static void rdma_early_save(RdmaStream *f, RdmaQp *qp)
{
    uint32_t count = 0;
    RdmaWr *wr;

    QTAILQ_FOREACH(wr, &qp->sq.early, next) {
        count++;
    }
    rdma_stream_put_number(f, count);
    QTAILQ_FOREACH(wr, &qp->sq.early, next) {
        rdma_stream_put_number(f, wr->place - qp->sq.num_read);
        rdma_wr_save(f, qp, wr);
    }
}

/* Early requests are checked later, when they are fetched. */
static bool rdma_early_load(RdmaStream *f, RdmaQp *qp, Error **errp)
{
    RdmaQueue *sq = &qp->sq;
    uint32_t count, ahead;

    if (f->version < 2) {
        return true;
    }
    if (!rdma_stream_get_number(f, "its count of inline requests", sq->depth,
                                &count, errp)) {
        return false;
    }
    while (count--) {
        RdmaWr *wr = rdma_wr_new(qp->dev, sq);
        bool ends_list;

        QTAILQ_INSERT_TAIL(&sq->early, wr, next);
        if (!rdma_stream_get_number(f, "an inline request's place",
                                    sq->depth - 1, &ahead, errp) ||
            !rdma_wr_load(f, qp, sq, wr, errp)) {
            return false;
        }
        /* Only the last request can lack a payload, and only if it failed. */
        ends_list = !count && wr->status != RDMA_SUCCESS;
        if (ahead < sq->num_examined || (!wr->payload && !ends_list) ||
            wr->applied ||
            !buffer_is_zero(wr->opaque, sizeof(wr->opaque))) {
            return rdma_wr_refuse(wr, errp);
        }
        wr->place = sq->num_read + ahead;
        sq->num_examined = ahead + 1;
    }
    return true;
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
    rdma_stream_put_number(f, !!qp->srq + !!qp->first_srq);
    if (qp->srq) {
        rdma_stream_put_number(f, qp->srq->handle);
    } else {
        rdma_queue_save(f, qp->dev, &qp->rq);
    }
    if (qp->first_srq) {
        rdma_stream_put_number(f, qp->first_srq->handle);
    }

    rdma_stream_put_number(f, qp->sq.num_fetched);
    QTAILQ_FOREACH(wr, &qp->sq.fetched, next) {
        rdma_wr_save(f, qp, wr);
    }
    rdma_stream_put_number(f, !!qp->current_recv);
    if (qp->current_recv) {
        rdma_wr_save(f, qp, qp->current_recv);
    }
    rdma_early_save(f, qp);
    qp->ops->save(f, qp);
}

static bool rdma_qp_load_references(RdmaStream *f, RdmaQp *qp, Error **errp)
{
    RdmaDevice *dev = qp->dev;

    qp->pd = rdma_load_reference(f, &dev->pds, errp);
    if (!qp->pd) {
        return false;
    }
    qp->send_cq = rdma_load_reference(f, &dev->cqs, errp);
    if (!qp->send_cq) {
        return false;
    }
    qp->recv_cq = rdma_load_reference(f, &dev->cqs, errp);
    return qp->recv_cq;
}

static bool rdma_qp_load_queues(RdmaStream *f, RdmaQp *qp, Error **errp)
{
    RdmaDevice *dev = qp->dev;
    uint32_t max_depth = dev->limits.max_qp_wr;
    uint32_t srqs;

    if (!rdma_queue_load(f, dev, RDMA_RING_SEND, max_depth, &qp->sq, errp) ||
        !rdma_stream_get_number(f, "its SRQ count", f->version < 5 ? 1 : 2,
                                &srqs, errp)) {
        return false;
    }
    if (!srqs) {
        return rdma_queue_load(f, dev, RDMA_RING_RECV, max_depth, &qp->rq,
                               errp);
    }
    qp->srq = rdma_load_reference(f, &dev->srqs, errp);
    if (!qp->srq || srqs == 1) {
        return qp->srq;
    }
    qp->first_srq = rdma_load_reference(f, &dev->srqs, errp);
    return qp->first_srq;
}

static bool rdma_sends_load(RdmaStream *f, RdmaQp *qp, Error **errp)
{
    RdmaDevice *dev = qp->dev;
    RdmaQpState state = qp->attr.state;
    bool sends = state == RDMA_QPS_RTS || state == RDMA_QPS_SQD;
    uint32_t count;

    if (!rdma_stream_get_number(f, "its count of sends",
                                sends ? qp->sq.depth : 0, &count, errp)) {
        return false;
    }
    while (count--) {
        RdmaWr *wr = rdma_wr_new(qp->dev, &qp->sq);

        rdma_queue_add(dev, &qp->sq, wr);
        if (!rdma_share_allows(dev, RDMA_BUDGET_SENDS, qp->sq.owner, 0, errp) ||
            !rdma_wr_load(f, qp, &qp->sq, wr, errp)) {
            return false;
        }
        if (wr->status == RDMA_SUCCESS &&
            rdma_send_check_form(qp, wr, NULL) != RDMA_SUCCESS) {
            return rdma_wr_refuse(wr, errp);
        }
    }
    return true;
}

static bool rdma_current_recv_load(RdmaStream *f, RdmaQp *qp, Error **errp)
{
    RdmaQueue *rq = rdma_qp_recv_queue(qp);
    bool can_have_one = rdma_qp_is_connected(qp);
    uint32_t count;

    if (!rdma_stream_get_number(f, "its count of open receives", can_have_one,
                                &count, errp)) {
        return false;
    }
    if (!count) {
        return true;
    }
    qp->current_recv = rdma_wr_new(qp->dev, rq);
    rdma_queue_add(qp->dev, rq, qp->current_recv);
    return rdma_wr_load(f, qp, rq, qp->current_recv, errp);
}

bool rdma_qp_load(RdmaStream *f, RdmaDevice *dev, Error **errp)
{
    RdmaQp template = { .dev = dev };
    RdmaQp *qp = NULL;

    if (rdma_stream_get(f, &vmstate_qp, &template, errp) &&
        rdma_qp_attr_check_loaded(&template, errp) &&
        rdma_qp_load_references(f, &template, errp) &&
        rdma_qp_load_queues(f, &template, errp)) {
        qp = rdma_qp_create(&template, errp);
    }
    if (!qp) {
        dev->frontend->free_ring(template.sq.ring);
        dev->frontend->free_ring(template.rq.ring);
        return false;
    }
    /* The source may have stopped in the middle of a flush. */
    if (rdma_qp_flushes_sends(qp)) {
        rdma_qp_flush_later(qp);
    }
    return rdma_sends_load(f, qp, errp) &&
           rdma_current_recv_load(f, qp, errp) &&
           rdma_early_load(f, qp, errp) && qp->ops->load(f, qp, errp);
}
