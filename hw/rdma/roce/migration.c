/*
 * Saving and loading the transport
 *
 * What was on the wire is lost in a migration, so a loaded requester begins
 * again at its oldest unacknowledged packet, once rollback.c has asked the
 * peer. The restart does not count as a retry.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "hw/rdma/stream.h"
#include "qapi/error.h"
#include "transport.h"

/* Limits on loaded times, above any RNR delay and any patience_ms */
#define MAX_RNR_WAIT_NS NANOSECONDS_PER_SECOND
#define MAX_SILENCE_NS  ((int64_t)UINT32_MAX * SCALE_MS)

#define SGE_FIELD(field, type) \
    VMSTATE_STRUCT(field, type, 1, rdma_vmstate_sge, RdmaSge)

/* In the stream, heard_ns and deadline_ns are relative to the save. */
static const VMStateDescription vmstate_requester = RDMA_VMSTATE("requester",
    VMSTATE_UINT32(req.unacked_psn, RoceQp),
    VMSTATE_UINT32(req.unsent_psn, RoceQp),
    VMSTATE_UINT32(req.next_psn, RoceQp),
    VMSTATE_UINT32(cc.cwnd.packets, RoceQp),
    VMSTATE_UINT8(req.retries, RoceQp),
    VMSTATE_UINT8(req.rnr_retries, RoceQp),
    VMSTATE_BOOL(req.rnr_wait, RoceQp),
    VMSTATE_INT64(req.heard_ns, RoceQp),
    VMSTATE_INT64(req.deadline_ns, RoceQp),
    VMSTATE_UINT32_V(req.psns_since_data, RoceQp, 4));

static const VMStateDescription vmstate_responder = RDMA_VMSTATE("responder",
    VMSTATE_UINT32(expected_psn, RoceResponder),
    VMSTATE_UINT32(msn, RoceResponder),
    VMSTATE_UINT32(message_kind, RoceResponder),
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
    VMSTATE_UINT8(kind, RoceResource),
    VMSTATE_BOOL(due, RoceResource),
    VMSTATE_BOOL(begun, RoceResource),
    VMSTATE_BOOL(answered, RoceResource));

const VMStateDescription roce_vmstate = RDMA_VMSTATE("roce",
    VMSTATE_UINT32(next_qpn, Roce),
    VMSTATE_UINT32(next_key, Roce));

QEMU_BUILD_BUG_ON(offsetof(Roce, backend));

void roce_qp_save(RdmaStream *f, RdmaQp *qp)
{
    RoceQp *q = qp->opaque;
    RoceQp saved = *q;
    RoceRequester *req = &saved.req;

    req->heard_ns = qp->sq.num_fetched ? roce_now() - req->heard_ns : 0;
    req->deadline_ns = req->rnr_wait ? req->deadline_ns - roce_now() : 0;
    rdma_stream_put(f, &vmstate_requester, &saved);
    rdma_stream_put(f, &vmstate_responder, &q->resp);
    for (uint32_t i = 0; i < q->resp.num_resources; i++) {
        rdma_stream_put(f, &vmstate_resource, &q->resp.resources[i]);
    }
}

/* Whether the requester could have given the request those PSNs. */
static bool roce_request_is_sound(RoceQp *q, const RdmaWr *wr, uint32_t psn)
{
    const RocePsnRange *psns = roce_wr_psns(wr);
    bool is_last = !QTAILQ_NEXT(wr, next);

    if (psns->first != psn) {
        return false;
    }
    /*
     * The requester stops at a request that has failed, or at a local request
     * that must wait. So only the last can be such a request.
     */
    if (rdma_op_is_local(wr->opcode)) {
        bool done = wr->applied && wr->status == RDMA_SUCCESS;

        return !psns->count && (done || is_last);
    }
    if (!psns->count) {
        return wr->status != RDMA_SUCCESS && is_last;
    }
    /* A request that has failed was not checked when it was loaded. */
    return wr->opcode != RDMA_OP_INVALID && wr->length <= RDMA_MAX_MESSAGE &&
           psns->count == roce_packets_for(wr->length, q->qp->attr.mtu_bytes);
}

static bool roce_requester_is_sound(RoceQp *q)
{
    const RoceRequester *req = &q->req;
    const uint32_t most_unacked = roce_cc_max_cwnd(RDMA_MTU_MIN);
    RdmaWr *oldest = rdma_qp_oldest_send(q->qp), *wr;
    uint32_t psn = oldest ? roce_wr_psns(oldest)->first : req->next_psn;
    /* These count PSNs from the first of the oldest request. */
    uint32_t acked = (req->unacked_psn - psn) & RDMA_24_BITS;
    uint64_t sent = (req->unsent_psn - psn) & RDMA_24_BITS;
    uint64_t total = 0, before_last = 0;

    /* The requests' PSNs follow one another, and end at next_psn. */
    QTAILQ_FOREACH(wr, &q->qp->sq.fetched, next) {
        if (!roce_request_is_sound(q, wr, psn)) {
            return false;
        }
        before_last = total;
        total += roce_wr_psns(wr)->count;
        psn = roce_wr_end_psn(wr);
    }
    if (psn != req->next_psn) {
        return false;
    }
    /* A request that was over would have completed. */
    if (oldest && (oldest->status != RDMA_SUCCESS || oldest->applied)) {
        return false;
    }
    if (acked && (!oldest || acked >= roce_wr_psns(oldest)->count)) {
        return false;
    }
    /* A request is fetched only when all before it have been sent. */
    if (sent < acked || sent < before_last || sent > total) {
        return false;
    }
    if (sent - acked >
        most_unacked * ROCE_MAX_CWND_FACTOR + ROCE_READ_PACKETS) {
        return false;
    }
    return q->cc.cwnd.packets >= 1 && q->cc.cwnd.packets <= most_unacked;
}

static bool roce_psns_are_sound(RoceQp *q, bool started)
{
    const RoceRequester *req = &q->req;

    if (req->unacked_psn > RDMA_24_BITS || req->unsent_psn > RDMA_24_BITS ||
        req->next_psn > RDMA_24_BITS) {
        return false;
    }
    if (started) {
        return roce_requester_is_sound(q);
    }
    /* A deadline would outlive the move to RTS, and find no request. */
    return req->unacked_psn == req->unsent_psn && !req->rnr_wait;
}

static int64_t roce_clamp(int64_t value, int64_t min, int64_t max)
{
    return MIN(MAX(value, min), max);
}

static bool roce_requester_load(RdmaStream *f, RoceQp *q, Error **errp)
{
    RoceRequester *req = &q->req;
    RdmaQpState state = q->qp->attr.state;
    bool started = q->qp->type == RDMA_QP_RC && state >= RDMA_QPS_RTS &&
                   state != RDMA_QPS_ERR;
    int64_t wait_ns;

    if (!rdma_stream_get(f, &vmstate_requester, q, errp)) {
        return false;
    }
    if (!roce_psns_are_sound(q, started)) {
        error_setg(errp, "its PSNs do not match its requests");
        return false;
    }
    req->send_psn = req->unacked_psn;
    req->sending = started ? rdma_qp_oldest_send(q->qp) : NULL;
    req->heard_ns = roce_now() - roce_clamp(req->heard_ns, 0, MAX_SILENCE_NS);
    wait_ns = roce_clamp(req->deadline_ns, 1, MAX_RNR_WAIT_NS);
    roce_qp_set_deadline(q, req->rnr_wait ? roce_now() + wait_ns : 0);
    return true;
}

static bool roce_message_is_sound(const RdmaQp *qp, const RoceResponder *resp)
{
    const RdmaWr *recv = qp->current_recv;
    /* Outside a SEND, a receive waits for its error or UC's next message. */
    bool recv_is_sound = !recv || roce_nak_is_fatal(resp->nak_due) ||
                         qp->type == RDMA_QP_UC;

    switch (resp->message_kind) {
    case ROCE_SEND:
        return recv && resp->received <= recv->length;
    case ROCE_WRITE:
        return resp->received <= resp->target.length && recv_is_sound;
    case ROCE_UNKNOWN:
        return !resp->received && recv_is_sound;
    default:
        return false;
    }
}

static bool roce_responder_is_sound(const RdmaQp *qp, const RoceResponder *resp)
{
    bool connected = rdma_qp_is_connected(qp);

    if (resp->expected_psn > RDMA_24_BITS || resp->ack_psn > RDMA_24_BITS ||
        resp->nak_psn > RDMA_24_BITS || resp->recv_status > RDMA_GENERAL_ERR) {
        return false;
    }
    if (!connected && (resp->num_resources || resp->ack_due || resp->nak_due)) {
        return false;
    }
    if (resp->num_resources &&
        resp->num_resources != pow2ceil(qp->attr.max_dest_rd_atomic)) {
        return false;
    }
    return resp->resources_taken - resp->first_due <= resp->num_resources &&
           roce_message_is_sound(qp, resp);
}

static bool roce_responder_load(RdmaStream *f, RoceQp *q, Error **errp)
{
    RoceResponder resp = {};

    if (!rdma_stream_get(f, &vmstate_responder, &resp, errp)) {
        return false;
    }
    if (!roce_responder_is_sound(q->qp, &resp)) {
        error_setg(errp, "its responder is in an impossible state");
        return false;
    }
    resp.resources = g_new0(RoceResource, resp.num_resources);
    q->resp = resp;
    for (uint32_t i = 0; i < resp.num_resources; i++) {
        if (!rdma_stream_get(f, &vmstate_resource, &resp.resources[i], errp)) {
            return false;
        }
        if (resp.resources[i].kind >= ROCE_RESOURCE_KINDS) {
            error_setg(errp, "its responder keeps a request of no known kind");
            return false;
        }
        resp.resources[i].psn &= RDMA_24_BITS;
    }
    return true;
}

bool roce_qp_load(RdmaStream *f, RdmaQp *qp, Error **errp)
{
    RoceQp *q = qp->opaque;

    if (!roce_requester_load(f, q, errp) || !roce_responder_load(f, q, errp)) {
        return false;
    }
    q->rollback.is_due = qp->type == RDMA_QP_RC;
    roce_qp_mark_ready(q);
    return true;
}
