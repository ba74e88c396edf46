/*
 * What the responder sends: READ and atomic responses, then ACKs and NAKs
 *
 * An ACK that overtook a response would tell the peer that it had been lost.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "transport.h"

static RoceReply *roce_reply_at(RoceResponder *resp, uint32_t index)
{
    return &resp->replies[index & (resp->reply_slots - 1)];
}

bool roce_replies_due(RoceResponder *resp)
{
    while (resp->replying != resp->replies_saved &&
           !roce_reply_at(resp, resp->replying)->due) {
        resp->replying++;
    }
    return resp->replying != resp->replies_saved;
}

/* NULL if the peer has more outstanding than it was allowed. */
RoceReply *roce_reply_new(RoceQp *q, uint32_t psn, uint32_t packets)
{
    RoceResponder *resp = &q->resp;
    RoceReply *reply;

    if (!q->qp->attr.max_dest_rd_atomic) {
        return NULL;
    }
    if (!resp->replies) {
        resp->reply_slots = pow2ceil(q->qp->attr.max_dest_rd_atomic);
        resp->replies = g_new0(RoceReply, resp->reply_slots);
    }
    reply = roce_reply_at(resp, resp->replies_saved);
    if (reply->due && !reply->answered) {
        return NULL;
    }
    if (resp->replies_saved++ - resp->replying == resp->reply_slots) {
        resp->replying++;
    }
    *reply = (RoceReply) {
        .first_psn = psn,
        .packets = packets,
        .psn = psn,
        .msn = psn_add(resp->msn, 1),
    };
    return reply;
}

static bool roce_reply_covers(RoceQp *q, const RoceReply *reply,
                              const RoceBurst *request)
{
    int32_t skipped = psn_diff(request->psn, reply->first_psn);

    return skipped >= 0 && reply->atomic == (request->kind != ROCE_READ) &&
           skipped + roce_packets_for(request->remote.length,
                                      q->qp->attr.mtu_bytes) <= reply->packets;
}

/* A READ is done again, perhaps in part. An atomic never is. */
void roce_reply_repeat(RoceQp *q, const RoceBurst *request)
{
    RoceResponder *resp = &q->resp;

    for (uint32_t age = 1; age <= resp->reply_slots; age++) {
        RoceReply *reply = roce_reply_at(resp, resp->replies_saved - age);

        if (roce_reply_covers(q, reply, request)) {
            reply->psn = request->psn;
            reply->unsent = request->remote;
            reply->due = true;
            reply->begun = false;
            if (resp->replies_saved - resp->replying < age) {
                resp->replying = resp->replies_saved - age;
            }
            roce_qp_ready(q);
            return;
        }
    }
    roce_drop(q->roce, RDMA_DROP_SEQUENCE, request);
}

static bool roce_reply_read(RoceQp *q, RoceReply *reply, RoceBurst *burst,
                            struct iovec *iov)
{
    RdmaBuffer source = {
        q->qp->pd, &reply->unsent, 1, RDMA_ACCESS_REMOTE_READ,
    };

    burst->kind = ROCE_READ_RESPONSE;
    burst->length = MIN(reply->unsent.length, ROCE_MAX_BURST);
    burst->packets = roce_packets_for(burst->length, q->qp->attr.mtu_bytes);
    burst->flags = (reply->begun ? 0 : ROCE_FIRST) |
                   (burst->length == reply->unsent.length ? ROCE_LAST : 0);
    if (!roce_payload_map(burst, &source, 0, iov)) {
        return false;
    }
    reply->unsent.addr += burst->length;
    reply->unsent.length -= burst->length;
    reply->psn = psn_add(reply->psn, burst->packets);
    reply->begun = true;
    return true;
}

/* The key went after the request was taken. */
static void roce_reply_refuse(RoceQp *q, RoceReply *reply)
{
    RoceResponder *resp = &q->resp;

    reply->due = false;
    /* A stale duplicate must not end a connection that has moved on. */
    if (!reply->answered) {
        resp->replying = resp->replies_saved;
        resp->nak_due = ROCE_SYNDROME_ACCESS;
        resp->nak_psn = reply->psn;
    }
}

bool roce_reply_step(RoceQp *q)
{
    RoceResponder *resp = &q->resp;
    struct iovec iov[ROCE_MAX_IOV];
    RoceReply *reply;
    RoceBurst burst;
    RoceLink *link;

    if (!roce_replies_due(resp)) {
        if (resp->ack_due || resp->nak_due) {
            roce_qp_owes_ack(q);
        }
        return false;
    }
    link = roce_link_or_wait(q, &q->qp->attr.address);
    if (!link) {
        return false;
    }

    reply = roce_reply_at(resp, resp->replying);
    burst = roce_burst_to_peer(q);
    burst.psn = reply->psn;
    burst.syndrome = ROCE_SYNDROME_ACK;
    burst.msn = reply->msn;
    if (reply->atomic) {
        burst.kind = ROCE_ATOMIC_ACK;
        burst.original = reply->original;
    } else if (!roce_reply_read(q, reply, &burst, iov)) {
        roce_reply_refuse(q, reply);
        return true;
    }
    if (burst.flags & ROCE_LAST) {
        reply->due = false;
        reply->answered = true;
    }
    roce_transmit(link, &burst, q->qp->attr.mtu_bytes);
    return true;
}

/* A NAK also acknowledges all that came before its PSN. */
static bool roce_take_ack(RoceQp *q, RoceBurst *ack)
{
    RoceResponder *resp = &q->resp;

    if ((!resp->ack_due && !resp->nak_due) || roce_replies_due(resp)) {
        return false;
    }
    *ack = roce_burst_to_peer(q);
    ack->kind = ROCE_ACK;
    ack->msn = resp->msn;
    ack->syndrome = resp->nak_due ?: ROCE_SYNDROME_ACK;
    ack->psn = resp->nak_due ? resp->nak_psn : resp->ack_psn;
    if (resp->nak_due) {
        trace_roce_nak_sent(q->qp->qpn, ack->psn, ack->syndrome);
        roce_count(q->roce, RDMA_COUNT_TX_NAKS, 1);
    }
    resp->ack_due = false;
    resp->nak_due = 0;
    return true;
}

/* The guest is told by its receive if one is open, and else by an event. */
static void roce_responder_fail(RoceQp *q, uint8_t syndrome)
{
    RdmaQp *qp = q->qp;
    RdmaWc wc = { .status = q->resp.recv_status ?: RDMA_REM_INV_REQ_ERR };

    if (qp->filling) {
        rdma_qp_complete_recv(qp, qp->filling, &wc);
    } else if (syndrome == ROCE_SYNDROME_ACCESS || q->resp.access_violation) {
        rdma_qp_fail(qp, RDMA_EVENT_QP_ACCESS_ERR);
    } else {
        rdma_qp_fail(qp, RDMA_EVENT_QP_REQ_ERR);
    }
}

void roce_reply_acknowledge(RoceQp *q)
{
    RoceBurst ack;

    if (!roce_take_ack(q, &ack)) {
        return;
    }
    if (ack.syndrome > ROCE_SYNDROME_SEQUENCE) {
        roce_responder_fail(q, ack.syndrome);
    }
    roce_transmit(roce_link_to(q->roce, &ack.route.dgid, ack.dmac), &ack,
                  RDMA_MTU_MAX);
}

/* A guest can see a message and destroy the QP before our next turn. */
void roce_reply_last_words(RoceQp *q)
{
    RoceBurst ack;

    if (q->qp->dev->running && roce_take_ack(q, &ack)) {
        g_array_append_val(q->roce->last_words, ack);
        rdma_device_wake(q->qp->dev);
    }
}
