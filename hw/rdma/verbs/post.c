/*
 * From the guest's rings to the host's queues
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "adapter.h"

/* Requests in one call to the host, which on some is a system call */
#define BATCH 32

static const enum ibv_wr_opcode opcodes[RDMA_OP__MAX] = {
    [RDMA_OP_WRITE] = IBV_WR_RDMA_WRITE,
    [RDMA_OP_WRITE_IMM] = IBV_WR_RDMA_WRITE_WITH_IMM,
    [RDMA_OP_SEND] = IBV_WR_SEND,
    [RDMA_OP_SEND_IMM] = IBV_WR_SEND_WITH_IMM,
    [RDMA_OP_SEND_INV] = IBV_WR_SEND_WITH_INV,
    [RDMA_OP_READ] = IBV_WR_RDMA_READ,
    [RDMA_OP_CMP_SWAP] = IBV_WR_ATOMIC_CMP_AND_SWP,
    [RDMA_OP_FETCH_ADD] = IBV_WR_ATOMIC_FETCH_AND_ADD,
};

static RdmaStatus verbs_send_operands(VerbsQp *q, const RdmaWr *wr,
                                      struct ibv_send_wr *host)
{
    Error *err = NULL;

    if (wr->opcode == RDMA_OP_SEND_INV) {
        host->invalidate_rkey = wr->key;
    } else {
        host->imm_data = cpu_to_be32(wr->imm);
    }
    if (q->qp->type != RDMA_QP_RC) {
        host->wr.ud.ah = verbs_handle(q, wr, &err);
        host->wr.ud.remote_qpn = wr->ud.qpn;
        host->wr.ud.remote_qkey = wr->ud.qkey;
    } else if (rdma_op_is_atomic(wr->opcode)) {
        host->wr.atomic.remote_addr = wr->remote.addr;
        host->wr.atomic.compare_add = wr->remote.compare_add;
        host->wr.atomic.swap = wr->remote.swap;
        host->wr.atomic.rkey = wr->remote.key;
    } else {
        host->wr.rdma.remote_addr = wr->remote.addr;
        host->wr.rdma.rkey = wr->remote.key;
    }
    if (err) {
        rdma_guest_report(q->qp->dev, err, "QP 0x%x", q->qp->qpn);
        return RDMA_LOC_QP_OP_ERR;
    }
    return RDMA_SUCCESS;
}

/* False if the host has no part in the request, or it has failed. */
static bool verbs_send_build(VerbsQp *q, RdmaWr *wr, struct ibv_send_wr *host,
                             struct ibv_sge *sge)
{
    RdmaQp *qp = q->qp;
    /* The right to write was checked at the fetch. */
    RdmaBuffer buffer = rdma_wr_buffer(qp->pd, wr, RDMA_ACCESS_LOCAL_READ);

    *host = (struct ibv_send_wr) {
        .wr_id = (uintptr_t)wr,
        .sg_list = sge,
        .opcode = opcodes[wr->opcode],
        .send_flags = IBV_SEND_SIGNALED | (wr->fence ? IBV_SEND_FENCE : 0) |
                      (wr->solicited ? IBV_SEND_SOLICITED : 0),
    };
    if (rdma_op_is_local(wr->opcode)) {
        return verbs_window_request(q, wr, host);
    }
    host->num_sge = verbs_translate(&buffer, sge,
                                    verbs_sges_for(qp->pd, &qp->sq));
    wr->status = host->num_sge < 0 ? RDMA_LOC_PROT_ERR
                                   : verbs_send_operands(q, wr, host);
    return wr->status == RDMA_SUCCESS;
}

/* Those that the host refuses are ours again, to complete in error. */
static void verbs_send_batch(VerbsQp *q, struct ibv_send_wr *batch, int count)
{
    struct ibv_send_wr *refused = batch + count, *bad = NULL;

    for (int i = 0; i < count; i++) {
        batch[i].next = i + 1 < count ? &batch[i + 1] : NULL;
    }
    /* Providers may write to `bad` even when they take everything. */
    if (count && ibv_post_send(q->host, batch, &bad)) {
        refused = bad >= batch && bad < batch + count ? bad : batch;
    }
    for (struct ibv_send_wr *host = batch; host < batch + count; host++) {
        RdmaWr *wr = (RdmaWr *)(uintptr_t)host->wr_id;

        if (host < refused) {
            trace_verbs_post(q->qp->qpn, wr->id, host->opcode);
            verbs_window_posted(host);
            continue;
        }
        if (rdma_op_is_local(wr->opcode)) {
            verbs_window_done(q, wr, RDMA_LOC_QP_OP_ERR);
        }
        wr->on_adapter = false;
        wr->status = RDMA_LOC_QP_OP_ERR;
        q->unposted = wr;
    }
}

/* Whether the guest may have posted more. */
bool verbs_post_sends(VerbsQp *q)
{
    struct ibv_sge sge[BATCH][VERBS_MAX_SGE];
    struct ibv_send_wr batch[BATCH];
    int taken, count = 0;

    for (taken = 0; taken < BATCH; taken++) {
        RdmaWr *wr = q->unposted ?: rdma_qp_fetch_send(q->qp);

        /* Until it has completed, a failed request holds up the rest. */
        q->unposted = wr;
        if (!wr || wr->status != RDMA_SUCCESS ||
            verbs_handle_must_wait(q, wr)) {
            break;
        }
        /* From now, or a flush at the next fetch would free it. */
        wr->on_adapter = verbs_send_build(q, wr, &batch[count], sge[count]);
        count += wr->on_adapter;
        if (wr->status != RDMA_SUCCESS) {
            break;
        }
        q->unposted = NULL;
        /* A bind ends the batch, since it changes the window's key. */
        if (wr->opcode == RDMA_OP_FAST_REG) {
            verbs_send_batch(q, batch, count);
            count = 0;
        }
    }
    verbs_send_batch(q, batch, count);
    verbs_retire_own(q);
    return taken == BATCH;
}

/* A bad receive fails only when a message comes, so the host must have it. */
static struct ibv_recv_wr verbs_recv_build(RdmaPd *pd, const RdmaQueue *rq,
                                           RdmaWr *wr, struct ibv_sge *sge)
{
    RdmaBuffer buffer = rdma_wr_buffer(pd, wr, RDMA_ACCESS_LOCAL_WRITE);
    int count = wr->status != RDMA_SUCCESS
                ? -1 : verbs_translate(&buffer, sge, verbs_sges_for(pd, rq));

    if (count < 0) {
        struct ibv_mr *barred = verbs_of(pd->dev)->barred->mr;

        *sge = (struct ibv_sge) { 0, RDMA_MAX_MESSAGE, barred->lkey };
        wr->status = wr->status ?: RDMA_LOC_PROT_ERR;
        count = 1;
    }
    return (struct ibv_recv_wr) { (uintptr_t)wr, NULL, sge, count };
}

/* A ring's worth: whatever the guest adds meanwhile has its own doorbell. */
void verbs_post_recvs(VerbsQp *q)
{
    struct ibv_sge sge[VERBS_MAX_SGE];
    struct ibv_recv_wr host, *refused;
    RdmaQp *qp = q->qp;
    RdmaWr *wr;

    for (uint32_t i = 0; i < qp->rq.depth && (wr = rdma_qp_fetch_recv(qp));
         i++) {
        host = verbs_recv_build(qp->pd, &qp->rq, wr, sge);
        wr->on_adapter = !ibv_post_recv(q->host, &host, &refused);
        if (!wr->on_adapter) {
            rdma_qp_note_error(qp, "the host refused a receive");
            rdma_qp_fail(qp, RDMA_EVENT_QP_FATAL);
            return;
        }
    }
}

void verbs_srq_posted(RdmaSrq *srq)
{
    struct ibv_sge sge[VERBS_MAX_SGE];
    struct ibv_recv_wr host, *refused;
    RdmaWr *wr;

    for (uint32_t i = 0; i < srq->rq.depth && (wr = rdma_srq_fetch(srq)); i++) {
        host = verbs_recv_build(srq->pd, &srq->rq, wr, sge);
        if (ibv_post_srq_recv(srq->backend, &host, &refused)) {
            rdma_srq_break(srq);
            return;
        }
    }
}
