/*
 * The requester: turns an RC QP's send queue into bursts
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "transport.h"

static const struct {
    RoceKind kind;
    uint8_t last_flags;
} requests[RDMA_OP__MAX] = {
    [RDMA_OP_WRITE] = { ROCE_WRITE },
    [RDMA_OP_WRITE_IMM] = { ROCE_WRITE, ROCE_IMM },
    [RDMA_OP_SEND] = { ROCE_SEND },
    [RDMA_OP_SEND_IMM] = { ROCE_SEND, ROCE_IMM },
    [RDMA_OP_SEND_INV] = { ROCE_SEND, ROCE_INV },
    [RDMA_OP_READ] = { ROCE_READ },
    [RDMA_OP_CMP_SWAP] = { ROCE_CMP_SWAP },
    [RDMA_OP_FETCH_ADD] = { ROCE_FETCH_ADD },
};

void roce_requester_start(RoceQp *q, uint32_t psn, uint32_t mtu)
{
    q->req = (RoceRequester) {
        .unacked_psn = psn,
        .send_psn = psn,
        .unsent_psn = psn,
        .next_psn = psn,
        .max_unacked = roce_max_unacked(mtu),
    };
}

static RdmaWr *roce_requester_fetch(RoceQp *q)
{
    RdmaWr *wr = rdma_qp_fetch_send(q->qp);

    if (wr) {
        wr->psn = q->req.next_psn;
        if (wr->status == RDMA_SUCCESS && !rdma_op_is_local(wr->opcode)) {
            wr->psns = roce_packets_for(wr->length, q->qp->attr.mtu_bytes);
        }
        q->req.next_psn = psn_add(wr->psn, wr->psns);
        q->req.sending = wr;
    }
    return wr;
}

/* The completer reports it when every request before it has completed. */
static bool roce_requester_fail(RoceQp *q, RdmaWr *wr, RdmaStatus status)
{
    wr->status = status;
    roce_completer_retire(q);
    return false;
}

static bool roce_requester_do_local(RoceQp *q, RdmaWr *wr)
{
    if (!wr->applied) {
        RdmaStatus status;

        /* An earlier request may yet be sent again, from that memory. */
        if (wr->opcode == RDMA_OP_LOCAL_INV && rdma_wr_key_is_busy(q->qp, wr)) {
            return false;
        }
        status = rdma_wr_apply_local(q->qp, wr);
        if (status != RDMA_SUCCESS) {
            return roce_requester_fail(q, wr, status);
        }
    }
    roce_spend(q->roce, 0);
    q->req.sending = QTAILQ_NEXT(wr, next);
    roce_completer_retire(q);
    return true;
}

/* These return how many PSNs the burst takes, starting `done` into wr's. */

static uint32_t roce_build_rd_atomic(RoceQp *q, const RdmaWr *wr, uint32_t done,
                                     RoceBurst *burst)
{
    uint32_t mtu = q->qp->attr.mtu_bytes;
    /* Pieces keep their ends, since a duplicate must lie within the first. */
    uint32_t psns = MIN(wr->psns - done,
                        ROCE_READ_PACKETS - done % ROCE_READ_PACKETS);

    burst->remote = (RdmaSge) {
        .addr = wr->remote.addr + done * mtu,
        .length = MIN(wr->length - done * mtu, psns * mtu),
        .key = wr->remote.key,
    };
    burst->compare = wr->opcode == RDMA_OP_CMP_SWAP ? wr->remote.compare_add
                                                    : 0;
    burst->swap_add = wr->opcode == RDMA_OP_CMP_SWAP ? wr->remote.swap
                                                     : wr->remote.compare_add;
    q->req.rd_atomics_out++;
    return psns;
}

static uint32_t roce_build_data(RoceQp *q, const RdmaWr *wr, uint32_t done,
                                uint32_t room, RoceBurst *burst)
{
    uint32_t mtu = q->qp->attr.mtu_bytes;
    uint32_t psns = MIN(MIN(wr->psns - done, room), ROCE_MAX_BURST / mtu);

    burst->flags = done ? ROCE_MIDDLE : ROCE_FIRST;
    if (done + psns == wr->psns) {
        burst->flags |= ROCE_LAST | requests[wr->opcode].last_flags;
        burst->solicited = wr->solicited && wr->opcode != RDMA_OP_WRITE;
        burst->imm = wr->opcode == RDMA_OP_SEND_INV ? wr->key : wr->imm;
    }
    burst->remote = (RdmaSge) { wr->remote.addr, wr->length, wr->remote.key };
    burst->packets = psns;
    burst->length = MIN(wr->length - done * mtu, psns * mtu);
    return psns;
}

static void roce_requester_advance(RoceQp *q, RdmaWr *wr, uint32_t psns)
{
    RoceRequester *req = &q->req;

    if (req->unacked_psn == req->unsent_psn) {
        req->heard_ns = roce_now();
    }
    if (req->send_psn != req->unsent_psn) {
        roce_count(q->roce, RDMA_COUNT_RETRANSMISSIONS, psns);
    }
    req->send_psn = psn_add(req->send_psn, psns);
    if (psn_diff(req->send_psn, req->unsent_psn) > 0) {
        req->unsent_psn = req->send_psn;
    }
    if (req->send_psn == psn_add(wr->psn, wr->psns)) {
        req->sending = QTAILQ_NEXT(wr, next);
    }
    if (!req->deadline_ns) {
        roce_completer_restart_timer(q);
    }
}

static bool roce_requester_send(RoceQp *q, RdmaWr *wr)
{
    RdmaQp *qp = q->qp;
    RoceRequester *req = &q->req;
    int32_t room = req->max_unacked - psn_diff(req->send_psn, req->unacked_psn);
    uint32_t done = psn_diff(req->send_psn, wr->psn);
    uint32_t mtu = qp->attr.mtu_bytes;
    bool rd_atomic = rdma_op_is_rd_atomic(wr->opcode);
    struct iovec iov[ROCE_MAX_IOV];
    RoceBurst burst;
    RoceLink *link;
    uint32_t psns;

    if (room <= 0 ||
        (rd_atomic && req->rd_atomics_out >= qp->attr.max_rd_atomic)) {
        return false;
    }
    link = roce_route_or_wait(q, &qp->attr.address);
    if (!link) {
        return false;
    }

    burst = roce_burst_to_peer(q);
    burst.kind = requests[wr->opcode].kind;
    burst.psn = req->send_psn;
    /* Our next turn may be far off, and the timer runs from now. */
    burst.ack_request = true;
    psns = rd_atomic ? roce_build_rd_atomic(q, wr, done, &burst)
                     : roce_build_data(q, wr, done, room, &burst);
    if (!roce_payload_of_send(q, &burst, wr, done * mtu, iov)) {
        return roce_requester_fail(q, wr, RDMA_LOC_PROT_ERR);
    }
    roce_requester_advance(q, wr, psns);
    roce_transmit(link, &burst, mtu);
    return true;
}

bool roce_requester_step(RoceQp *q)
{
    RoceRequester *req = &q->req;
    RdmaWr *wr = req->rnr_wait ? NULL : req->sending ?: roce_requester_fetch(q);

    if (!wr) {
        return false;
    }
    if (wr->status != RDMA_SUCCESS) {
        return roce_requester_fail(q, wr, wr->status);
    }
    if (wr->fence && req->rd_atomics_out && req->send_psn == wr->psn) {
        return false;
    }
    return rdma_op_is_local(wr->opcode) ? roce_requester_do_local(q, wr)
                                        : roce_requester_send(q, wr);
}
