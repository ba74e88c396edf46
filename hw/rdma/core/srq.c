/*
 * Shared receive queues
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "internal.h"

RdmaSrq *rdma_srq_create(RdmaPd *pd, const RdmaQueue *rq, Error **errp)
{
    uint32_t handle;
    RdmaSrq *srq;

    if (!rdma_table_find_free(&pd->dev->srqs, 0, &handle, errp)) {
        return NULL;
    }
    srq = g_new(RdmaSrq, 1);
    *srq = (RdmaSrq) { .pd = pd, .handle = handle, .rq = *rq };
    rdma_queue_init(&srq->rq, RDMA_RING_RECV, pd->owner);
    rdma_table_insert(&pd->dev->srqs, handle, srq);
    pd->users++;
    return srq;
}

void rdma_srq_free(RdmaSrq *srq)
{
    RdmaDevice *dev = srq->pd->dev;

    assert(!srq->users && !srq->former_users);
    if (srq->opaque) {
        dev->backend->ops->destroy_srq(srq);
    }
    rdma_table_remove(&dev->srqs, srq->handle);
    rdma_queue_finalize(dev, &srq->rq);
    srq->pd->users--;
    g_free(srq);
}

static bool rdma_srq_check_limit(const RdmaSrq *srq, uint32_t limit,
                                 Error **errp)
{
    if (limit > srq->rq.depth) {
        error_setg(errp, "a limit of %u is above the depth of %u", limit,
                   srq->rq.depth);
        return false;
    }
    return true;
}

bool rdma_srq_set_limit(RdmaSrq *srq, uint32_t limit, Error **errp)
{
    if (!rdma_srq_check_limit(srq, limit, errp)) {
        return false;
    }
    srq->limit = limit;
    return true;
}

void rdma_srq_posted(RdmaSrq *srq)
{
    if (srq->opaque) {
        srq->pd->dev->backend->ops->srq_posted(srq);
    }
}

static bool rdma_srq_may_replace(const RdmaSrq *from, const RdmaSrq *to,
                                 Error **errp)
{
    if (from == to) {
        error_setg(errp, "an SRQ cannot replace itself");
    } else if (to->users || to->former_users) {
        error_setg(errp, "SRQ %u has QPs", to->handle);
    } else if (from->is_ending || to->is_ending) {
        error_setg(errp, "an SRQ is being destroyed");
    } else if (from->rq.broken || to->rq.broken) {
        error_setg(errp, "an SRQ's ring is corrupt");
    } else if (from->rq.max_sge != to->rq.max_sge) {
        error_setg(errp, "the SRQs have %u and %u SGEs", from->rq.max_sge,
                   to->rq.max_sge);
    } else {
        return rdma_srq_check_limit(to, from->limit, errp);
    }
    return false;
}

/* This keeps the lock throughout, so no message finds the receives apart. */
int rdma_srq_replace(RdmaSrq *from, RdmaSrq *to, Error **errp)
{
    RdmaDevice *dev = from->pd->dev;
    RdmaWr *wr;
    RdmaQp *qp;

    assert(from->pd == to->pd && rdma_device_is_extended(dev));
    if (!rdma_srq_may_replace(from, to, errp) ||
        !dev->frontend->move_receives(from->rq.ring, to->rq.ring,
                                      from->rq.num_fetched, errp)) {
        return -EINVAL;
    }
    trace_rdma_srq_replace(from->handle, to->handle, from->users);
    /* Messages under way go on filling the receives that they have taken. */
    while ((wr = QTAILQ_FIRST(&from->rq.fetched))) {
        QTAILQ_REMOVE(&from->rq.fetched, wr, next);
        from->rq.num_fetched--;
        rdma_queue_add(dev, &to->rq, wr);
    }
    RDMA_TABLE_FOREACH(qp, &dev->qps) {
        if (qp->srq == from) {
            rdma_qp_move_to_srq(qp, to);
        }
    }
    to->limit = from->limit;
    from->limit = 0;
    return 0;
}

void rdma_srq_break(RdmaSrq *srq)
{
    srq->rq.broken = true;
    rdma_device_event(srq->pd->dev, RDMA_EVENT_SRQ_ERR, srq->handle);
}

RdmaWr *rdma_srq_fetch(RdmaSrq *srq)
{
    bool was_broken = srq->rq.broken;
    Error *err = NULL;
    RdmaWr *wr = rdma_queue_fetch_recv(srq->pd->dev, &srq->rq, &err);

    if (err) {
        rdma_guest_report(srq->pd->dev, err, "SRQ %u: RECV request 0x%" PRIx64,
                          srq->handle, wr->id);
    }
    if (srq->rq.broken && !was_broken) {
        rdma_srq_break(srq);
    }
    return wr;
}

void rdma_srq_retire(RdmaSrq *srq, RdmaWr *wr)
{
    RdmaDevice *dev = srq->pd->dev;
    int unread;

    rdma_queue_retire(dev, &srq->rq, wr);
    if (!srq->limit || !dev->running) {
        return;
    }
    /* The limit raises its event once, and the guest must then set it again. */
    unread = dev->frontend->unread(srq->rq.ring);
    if (unread >= 0 && unread + srq->rq.num_fetched < srq->limit) {
        srq->limit = 0;
        rdma_device_event(dev, RDMA_EVENT_SRQ_LIMIT_REACHED, srq->handle);
    }
}
