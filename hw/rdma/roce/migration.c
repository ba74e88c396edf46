/*
 * Saving and loading the transport
 *
 * What was on the wire is lost in a move, so a loaded requester begins again at
 * its oldest unacknowledged packet. That does not count as a retry.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "hw/rdma/stream.h"
#include "qapi/error.h"
#include "transport.h"

/* Longer than any RNR delay, and than any patience */
#define MAX_RNR_WAIT_NS NANOSECONDS_PER_SECOND
#define MAX_SILENCE_NS  ((int64_t)UINT32_MAX * SCALE_MS)

#define SGE_FIELD(field, type) \
    VMSTATE_STRUCT(field, type, 1, rdma_vmstate_sge, RdmaSge)

/* Its times are relative to now. */
static const VMStateDescription vmstate_requester = RDMA_VMSTATE("requester",
    VMSTATE_UINT32(unacked_psn, RoceRequester),
    VMSTATE_UINT32(unsent_psn, RoceRequester),
    VMSTATE_UINT32(next_psn, RoceRequester),
    VMSTATE_UINT32(max_unacked, RoceRequester),
    VMSTATE_UINT8(retries, RoceRequester),
    VMSTATE_UINT8(rnr_retries, RoceRequester),
    VMSTATE_BOOL(rnr_wait, RoceRequester),
    VMSTATE_INT64(heard_ns, RoceRequester),
    VMSTATE_INT64(deadline_ns, RoceRequester));

static const VMStateDescription vmstate_responder = RDMA_VMSTATE("responder",
    VMSTATE_UINT32(expected_psn, RoceResponder),
    VMSTATE_UINT32(msn, RoceResponder),
    VMSTATE_UINT32(message, RoceResponder),
    VMSTATE_UINT32(received, RoceResponder),
    SGE_FIELD(target, RoceResponder),
    VMSTATE_BOOL(established, RoceResponder),
    VMSTATE_BOOL(ack_due, RoceResponder),
    VMSTATE_UINT32(ack_psn, RoceResponder),
    VMSTATE_UINT8(nak_due, RoceResponder),
    VMSTATE_UINT32(nak_psn, RoceResponder),
    VMSTATE_UINT32(recv_status, RoceResponder),
    VMSTATE_BOOL(out_of_sequence, RoceResponder),
    VMSTATE_UINT32(stray_psn, RoceResponder),
    VMSTATE_UINT32(num_resources, RoceResponder),
    VMSTATE_UINT32(resources_taken, RoceResponder),
    VMSTATE_UINT32(first_due, RoceResponder),
    VMSTATE_SINGLE(access_violation, RoceResponder, 2, vmstate_info_bool,
                   bool));

static const VMStateDescription vmstate_resource = RDMA_VMSTATE("reply",
    VMSTATE_UINT32(first_psn, RoceResource),
    VMSTATE_UINT32(packets, RoceResource),
    VMSTATE_UINT32(psn, RoceResource),
    VMSTATE_UINT32(msn, RoceResource),
    SGE_FIELD(unsent, RoceResource),
    VMSTATE_UINT64(original, RoceResource),
    VMSTATE_BOOL(atomic, RoceResource),
    VMSTATE_BOOL(due, RoceResource),
    VMSTATE_BOOL(begun, RoceResource),
    VMSTATE_BOOL(answered, RoceResource));

const VMStateDescription roce_vmstate = RDMA_VMSTATE("roce",
    VMSTATE_UINT32(next_qpn, Roce),
    VMSTATE_UINT32(next_key, Roce));

QEMU_BUILD_BUG_ON(offsetof(Roce, backend));

void roce_qp_save(RdmaStream *f, RdmaQp *qp)
{
    RoceQp *q = qp->backend;
    RoceRequester req = q->req;

    req.heard_ns = qp->sq.num_fetched ? roce_now() - req.heard_ns : 0;
    req.deadline_ns = req.rnr_wait ? req.deadline_ns - roce_now() : 0;
    rdma_stream_put(f, &vmstate_requester, &req);
    rdma_stream_put(f, &vmstate_responder, &q->resp);
    for (uint32_t i = 0; i < q->resp.num_resources; i++) {
        rdma_stream_put(f, &vmstate_resource, &q->resp.resources[i]);
    }
}

static bool roce_request_is_sound(RoceQp *q, const RdmaWr *wr, uint32_t psn)
{
    bool local = rdma_op_is_local(wr->opcode);
    bool halts_queue = local ? !wr->applied || wr->status : !wr->psns;

    return wr->psn == psn && !(halts_queue && QTAILQ_NEXT(wr, next)) &&
           (wr->psns ? !local && wr->opcode != RDMA_OP_INVALID &&
                       wr->length <= RDMA_MAX_MESSAGE &&
                       wr->psns == roce_packets_for(wr->length,
                                                    q->qp->attr.mtu_bytes)
                     : local || wr->status);
}

/* The requests tile the PSNs up to next_psn, and the oldest is not over. */
static bool roce_requester_is_sound(RoceQp *q)
{
    const RoceRequester *req = &q->req;
    RdmaWr *oldest = rdma_qp_oldest_send(q->qp), *wr;
    uint32_t psn = oldest ? oldest->psn : req->next_psn;
    uint32_t acked = (req->unacked_psn - psn) & RDMA_24_BITS;
    uint64_t sent = (req->unsent_psn - psn) & RDMA_24_BITS;
    uint64_t total = 0, before_last = 0;

    QTAILQ_FOREACH(wr, &q->qp->sq.fetched, next) {
        if (!roce_request_is_sound(q, wr, psn)) {
            return false;
        }
        before_last = total;
        total += wr->psns;
        psn = psn_add(psn, wr->psns);
    }
    if (oldest && (oldest->status || oldest->applied)) {
        return false;
    }
    return psn == req->next_psn && acked < MAX(oldest ? oldest->psns : 0, 1) &&
           acked <= sent && before_last <= sent && sent <= total &&
           sent - acked <= roce_max_unacked(RDMA_MTU_MIN) + ROCE_READ_PACKETS &&
           req->max_unacked &&
           req->max_unacked <= roce_max_unacked(RDMA_MTU_MIN);
}

static bool roce_requester_load(RdmaStream *f, RoceQp *q, Error **errp)
{
    RoceRequester *req = &q->req;
    RdmaQpState state = q->qp->attr.state;
    bool started = q->qp->type == RDMA_QP_RC && state >= RDMA_QPS_RTS &&
                   state != RDMA_QPS_ERR;

    if (!rdma_stream_get(f, &vmstate_requester, req, errp)) {
        return false;
    }
    if ((req->unacked_psn | req->unsent_psn | req->next_psn) > RDMA_24_BITS ||
        (started ? !roce_requester_is_sound(q)
                 : req->unacked_psn != req->unsent_psn)) {
        error_setg(errp, "its PSNs do not match its requests");
        return false;
    }
    req->send_psn = req->unacked_psn;
    req->sending = started ? rdma_qp_oldest_send(q->qp) : NULL;
    req->heard_ns = roce_now() - MIN(MAX(req->heard_ns, 0), MAX_SILENCE_NS);
    roce_qp_set_deadline(q, !req->rnr_wait ? 0 : roce_now() +
                         MIN(MAX(req->deadline_ns, 1), MAX_RNR_WAIT_NS));
    return true;
}

static bool roce_message_is_sound(const RoceResponder *resp,
                                  const RdmaWr *current_recv)
{
    bool ending = resp->nak_due > ROCE_SYNDROME_SEQUENCE;

    switch (resp->message) {
    case ROCE_SEND:
        return current_recv && resp->received <= current_recv->length;
    case ROCE_WRITE:
        return resp->received <= resp->target.length &&
               (!current_recv || ending);
    case ROCE_UNKNOWN:
        return !resp->received && (!current_recv || ending);
    default:
        return false;
    }
}

static bool roce_responder_load(RdmaStream *f, RoceQp *q, Error **errp)
{
    const RdmaQp *qp = q->qp;
    bool connected = qp->type == RDMA_QP_RC && rdma_qp_can_receive(qp);
    RoceResponder resp = {};

    if (!rdma_stream_get(f, &vmstate_responder, &resp, errp)) {
        return false;
    }
    if ((resp.expected_psn | resp.ack_psn | resp.nak_psn) > RDMA_24_BITS ||
        resp.recv_status > RDMA_GENERAL_ERR ||
        !roce_message_is_sound(&resp, qp->current_recv) ||
        resp.resources_taken - resp.first_due > resp.num_resources ||
        (resp.num_resources &&
         resp.num_resources != pow2ceil(qp->attr.max_dest_rd_atomic)) ||
        (!connected && (resp.num_resources || resp.ack_due || resp.nak_due))) {
        error_setg(errp, "its responder is in an impossible state");
        return false;
    }
    resp.resources = g_new0(RoceResource, resp.num_resources);
    q->resp = resp;
    for (uint32_t i = 0; i < resp.num_resources; i++) {
        if (!rdma_stream_get(f, &vmstate_resource, &resp.resources[i], errp)) {
            return false;
        }
        resp.resources[i].psn &= RDMA_24_BITS;
    }
    return true;
}

bool roce_qp_load(RdmaStream *f, RdmaQp *qp, Error **errp)
{
    RoceQp *q = qp->backend;

    if (!roce_requester_load(f, q, errp) || !roce_responder_load(f, q, errp)) {
        return false;
    }
    roce_qp_mark_ready(q);
    return true;
}
