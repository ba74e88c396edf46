/*
 * Completion queues: arming, and what follows an overrun
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "internal.h"

bool rdma_cq_check_depth(RdmaDevice *dev, uint32_t depth, Error **errp)
{
    if (depth > dev->limits.max_cqe) {
        trace_rdma_err_cq_depth();
        error_setg(errp, "%u entries is above the limit of %u", depth,
                   dev->limits.max_cqe);
        return false;
    }
    return true;
}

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
    dev->owners[owner].cqs++;
    return cq;
}

void rdma_cq_free(RdmaCq *cq)
{
    RdmaDevice *dev = cq->dev;

    assert(!cq->users);
    dev->owners[cq->owner].cqs--;
    rdma_table_remove(&dev->cqs, cq->handle);
    dev->frontend->free_ring(cq->ring);
    g_free(cq);
}

void rdma_cq_arm(RdmaCq *cq, RdmaArm arm)
{
    /* Asking for solicited completions does not withdraw a wider request. */
    cq->arm = MAX(cq->arm, arm);
    trace_rdma_cq_arm(cq->handle, cq->arm);
    rdma_wake_note_arm(cq->dev);
}

void rdma_cq_poll(RdmaCq *cq)
{
    rdma_wake_note_empty_poll(cq->dev);
    if (cq->dev->backend->ops->poll_cq) {
        cq->dev->backend->ops->poll_cq(cq);
    }
}

/*
 * The CQ's QPs fail at the end of the turn, since our callers are in the middle
 * of using them.
 */
static void rdma_cq_note_overrun(RdmaCq *cq)
{
    cq->overrun = true;
    cq->dev->cq_overran = true;
    rdma_device_wake(cq->dev);
}

void rdma_cq_post(RdmaCq *cq, RdmaQp *qp, const RdmaWc *wc)
{
    RdmaDevice *dev = cq->dev;

    if (cq->overrun) {
        if (qp->attr.state != RDMA_QPS_ERR) {
            rdma_cq_note_overrun(cq);
        }
        return;
    }
    if (!dev->frontend->write_completion(cq, qp, wc)) {
        trace_rdma_err_cq_overrun();
        rdma_guest_error(dev, "CQ %u is full or corrupt", cq->handle);
        rdma_device_event(dev, RDMA_EVENT_CQ_ERR, cq->handle);
        rdma_cq_note_overrun(cq);
        return;
    }

    trace_rdma_cq_post(cq->handle, qp->qpn, wc->wr_id, wc->opcode, wc->status,
                       wc->length);
    if (cq->arm == RDMA_ARM_ANY ||
        (cq->arm == RDMA_ARM_SOLICITED &&
         (wc->solicited || wc->status != RDMA_SUCCESS))) {
        trace_rdma_cq_notify(cq->handle);
        cq->arm = RDMA_ARM_NO;
        dev->frontend->notify(cq);
    }
}
