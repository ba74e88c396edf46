/*
 * Completion queues: arming, and what follows an overrun
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "internal.h"

RdmaCq *rdma_cq_create(RdmaDevice *dev, uint32_t owner, uint32_t depth,
                       RdmaRing *ring, Error **errp)
{
    uint32_t handle;
    RdmaCq *cq;

    if (!rdma_table_find_free(&dev->cqs, 0, &handle, errp)) {
        return NULL;
    }
    cq = g_new(RdmaCq, 1);
    *cq = (RdmaCq) {
        .dev = dev, .ring = ring, .handle = handle, .owner = owner,
        .depth = depth,
    };
    rdma_table_insert(&dev->cqs, handle, cq);
    return cq;
}

void rdma_cq_destroy(RdmaCq *cq)
{
    RdmaDevice *dev = cq->dev;
    RdmaQp *qp;

    if (cq->users) {
        RDMA_TABLE_FOREACH(qp, &dev->qps) {
            if (qp->send_cq == cq || qp->recv_cq == cq) {
                rdma_qp_destroy(qp);
            }
        }
    }
    rdma_table_remove(&dev->cqs, cq->handle);
    dev->frontend->free_ring(cq->ring);
    g_free(cq);
}

void rdma_cq_arm(RdmaCq *cq, RdmaArm arm)
{
    /* Asking for solicited completions does not withdraw a wider request. */
    cq->arm = MAX(cq->arm, arm);
    trace_rdma_cq_arm(cq->handle, cq->arm);
    rdma_turn_arms(cq->dev);
}

void rdma_cq_poll(RdmaCq *cq)
{
    rdma_turn_polls(cq->dev);
    if (cq->dev->backend->ops->poll_cq) {
        cq->dev->backend->ops->poll_cq(cq);
    }
}

void rdma_cq_post(RdmaCq *cq, RdmaQp *qp, const RdmaWc *wc)
{
    RdmaDevice *dev = cq->dev;

    if (!cq->overrun && !dev->frontend->write_completion(cq, qp, wc)) {
        rdma_guest_error(dev, "CQ %u is full or corrupt", cq->handle);
        rdma_device_event(dev, RDMA_EVENT_CQ_ERR, cq->handle);
        cq->overrun = true;
    }
    if (cq->overrun) {
        /* Not now, since our callers are in the middle of using those QPs. */
        dev->cq_overran = true;
        rdma_device_wake(dev);
        return;
    }

    trace_rdma_cq_post(cq->handle, qp->qpn, wc->wr_id, wc->opcode, wc->status,
                       wc->length);
    if (cq->arm == RDMA_ARM_ANY ||
        (cq->arm == RDMA_ARM_SOLICITED &&
         (wc->solicited || wc->status != RDMA_SUCCESS))) {
        trace_rdma_cq_notify(cq->handle);
        cq->arm = RDMA_ARM_NONE;
        dev->frontend->notify(cq);
    }
}

void rdma_cq_fail_users_of_overrun(RdmaDevice *dev)
{
    RdmaQp *qp;

    dev->cq_overran = false;
    RDMA_TABLE_FOREACH(qp, &dev->qps) {
        if (qp->send_cq->overrun || qp->recv_cq->overrun) {
            rdma_qp_note_error(qp, "its CQ has overrun");
            rdma_qp_fail(qp, RDMA_EVENT_QP_FATAL);
        }
    }
}
