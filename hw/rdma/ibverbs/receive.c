/*
 * From the guest's receive rings to the host's receive queues
 *
 * An adapter ends a QP whose receive is too short for a datagram, which anybody
 * can send. So such a receive gets one more SGE, into which the excess
 * overflows. The completion's length then shows that the datagram is to be
 * dropped.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "adapter.h"

#define LONGEST_DATAGRAM (RDMA_GRH_BYTES + RDMA_MTU_MAX)

struct ibv_mr *hca_overflow_new(Hca *h, struct ibv_pd *pd, Error **errp)
{
    /* Nobody reads the sink, so all queues can share it. */
    static uint8_t sink[LONGEST_DATAGRAM];
    struct ibv_mr *mr = ibv_reg_mr(pd, sink, sizeof(sink),
                                   IBV_ACCESS_LOCAL_WRITE);

    if (!mr) {
        hca_refused(h, errno, "register a buffer", errp);
    }
    return mr;
}

static struct ibv_recv_wr hca_recv_build(RdmaPd *pd, const RdmaQueue *rq,
                                         struct ibv_mr *overflow, RdmaWr *wr,
                                         struct ibv_sge *sge)
{
    RdmaBuffer buffer = rdma_wr_buffer(pd, wr, RDMA_ACCESS_LOCAL_WRITE);
    int max_sge = hca_sges_for(pd, rq, overflow != NULL);
    int count = -1;

    if (wr->status == RDMA_SUCCESS) {
        count = hca_translate(&buffer, sge, max_sge);
    }
    if (count < 0) {
        /* A bad receive must fail only when a message comes, so post it. */
        struct ibv_mr *no_access = hca_of(pd->dev)->no_access->mr;

        *sge = (struct ibv_sge) { 0, RDMA_MAX_MESSAGE, no_access->lkey };
        wr->status = wr->status ?: RDMA_LOC_PROT_ERR;
        count = 1;
    } else if (overflow && wr->length < LONGEST_DATAGRAM && count < max_sge) {
        sge[count++] = (struct ibv_sge) {
            (uintptr_t)overflow->addr, overflow->length, overflow->lkey,
        };
    }
    return (struct ibv_recv_wr) { (uintptr_t)wr, NULL, sge, count };
}

static bool hca_srq_post_recv(RdmaSrq *srq, RdmaWr *wr)
{
    HcaSrq *s = srq->opaque;
    struct ibv_sge sge[HCA_MAX_SGE];
    struct ibv_recv_wr ibwr, *refused;

    ibwr = hca_recv_build(srq->pd, &srq->rq,
                          s->serves_connections ? NULL : s->overflow, wr,
                          sge);
    return !ibv_post_srq_recv(s->ibsrq, &ibwr, &refused);
}

/* Give the host a receive of the QP or of its SRQ. */
bool hca_post_recv(HcaQp *q, RdmaWr *wr)
{
    struct ibv_sge sge[HCA_MAX_SGE];
    struct ibv_recv_wr ibwr, *refused;
    RdmaQp *qp = q->qp;

    if (qp->srq) {
        return hca_srq_post_recv(qp->srq, wr);
    }
    ibwr = hca_recv_build(qp->pd, &qp->rq, q->overflow, wr, sge);
    wr->held_by_host = !ibv_post_recv(q->ibqp, &ibwr, &refused);
    return wr->held_by_host;
}

/*
 * Post at most one ring of receives. Receives that the guest adds meanwhile
 * come with a doorbell of their own.
 */
void hca_post_recvs(HcaQp *q)
{
    RdmaQp *qp = q->qp;
    RdmaWr *wr;

    for (uint32_t i = 0; i < qp->rq.depth && (wr = rdma_qp_fetch_recv(qp));
         i++) {
        if (q->ended || !hca_post_recv(q, wr)) {
            rdma_qp_fail(qp, RDMA_EVENT_QP_FATAL, "the host refused a receive");
            return;
        }
    }
}

void hca_srq_posted(RdmaSrq *srq)
{
    RdmaWr *wr;

    for (uint32_t i = 0; i < srq->rq.depth && (wr = rdma_srq_fetch(srq)); i++) {
        if (!hca_srq_post_recv(srq, wr)) {
            rdma_srq_break(srq);
            return;
        }
    }
}
