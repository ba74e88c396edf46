/*
 * Destroying an object together with all that uses it, and resetting the device
 *
 * Each case is one pass over the tables, which frees users before the objects
 * they use.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "internal.h"

/* Freeing an object takes about as long as completing this many requests. */
#define STEPS_TO_FREE 4

/* Which objects to destroy. One of the first five fields is set. */
typedef struct Scope {
    bool everything;
    const uint32_t *owner;
    RdmaPd *pd;
    RdmaCq *cq;
    RdmaSrq *srq;
    bool may_stop;      /* the sweep may stop at the end of the slice */
} Scope;

static bool rdma_scope_has_owner(const Scope *scope, uint32_t owner)
{
    return scope->everything || (scope->owner && *scope->owner == owner);
}

static bool rdma_scope_has_pd(const Scope *scope, const RdmaPd *pd)
{
    return pd == scope->pd || rdma_scope_has_owner(scope, pd->owner);
}

static bool rdma_scope_has_cq(const Scope *scope, const RdmaCq *cq)
{
    return cq == scope->cq || rdma_scope_has_owner(scope, cq->owner);
}

static bool rdma_scope_has_srq(const Scope *scope, const RdmaSrq *srq)
{
    return srq == scope->srq || rdma_scope_has_pd(scope, srq->pd);
}

static void rdma_sweep_qp(const Scope *scope, void *object)
{
    RdmaQp *qp = object;

    if (qp->first_srq && qp->srq == scope->srq) {
        rdma_qp_return_to_first_srq(qp);
        return;
    }
    if (rdma_scope_has_pd(scope, qp->pd) ||
        rdma_scope_has_cq(scope, qp->send_cq) ||
        rdma_scope_has_cq(scope, qp->recv_cq) ||
        (qp->srq && rdma_scope_has_srq(scope, qp->srq)) ||
        (qp->first_srq && rdma_scope_has_srq(scope, qp->first_srq))) {
        rdma_qp_destroy(qp);
    }
}

static void rdma_sweep_srq(const Scope *scope, void *srq)
{
    if (rdma_scope_has_srq(scope, srq)) {
        rdma_srq_free(srq);
    }
}

static void rdma_sweep_mr(const Scope *scope, void *object)
{
    RdmaMr *mr = object;

    if (rdma_scope_has_pd(scope, mr->pd)) {
        rdma_mr_destroy(mr);
    }
}

static void rdma_sweep_cq(const Scope *scope, void *cq)
{
    if (rdma_scope_has_cq(scope, cq)) {
        rdma_cq_free(cq);
    }
}

static void rdma_sweep_pd(const Scope *scope, void *pd)
{
    if (rdma_scope_has_pd(scope, pd)) {
        rdma_pd_free(pd);
    }
}

/* False if the sweep has stopped before the end of the table. */
static bool rdma_sweep_table(RdmaDevice *dev, const Scope *scope,
                             RdmaTable *table,
                             void (*sweep)(const Scope *scope, void *object))
{
    void *object;

    RDMA_TABLE_FOREACH(object, table) {
        if (scope->may_stop && rdma_slice_is_over(dev)) {
            return false;
        }
        sweep(scope, object);
        if (scope->may_stop) {
            rdma_slice_count(dev, STEPS_TO_FREE);
        } else {
            rdma_share_lock(dev, STEPS_TO_FREE);
        }
    }
    return true;
}

static bool rdma_sweep(RdmaDevice *dev, const Scope *scope)
{
    return rdma_sweep_table(dev, scope, &dev->qps, rdma_sweep_qp) &&
           rdma_sweep_table(dev, scope, &dev->srqs, rdma_sweep_srq) &&
           rdma_sweep_table(dev, scope, &dev->mrs, rdma_sweep_mr) &&
           rdma_sweep_table(dev, scope, &dev->cqs, rdma_sweep_cq) &&
           rdma_sweep_table(dev, scope, &dev->pds, rdma_sweep_pd);
}

void rdma_pd_destroy(RdmaPd *pd)
{
    if (pd->users) {
        pd->is_ending = true;
        rdma_sweep(pd->dev, &(Scope) { .pd = pd });
    } else {
        rdma_pd_free(pd);
    }
}

void rdma_cq_destroy(RdmaCq *cq)
{
    if (cq->users) {
        rdma_sweep(cq->dev, &(Scope) { .cq = cq });
    } else {
        rdma_cq_free(cq);
    }
}

void rdma_srq_destroy(RdmaSrq *srq)
{
    if (srq->users || srq->former_users) {
        /* The receives that QPs let go of must not touch the ring. */
        srq->pd->dev->frontend->hold(srq->rq.ring);
        srq->limit = 0;
        srq->is_ending = true;
        rdma_sweep(srq->pd->dev, &(Scope) { .srq = srq });
    } else {
        rdma_srq_free(srq);
    }
}

void rdma_device_release_owner(RdmaDevice *dev, uint32_t owner)
{
    if (dev->owners[owner].pds || dev->owners[owner].cqs) {
        rdma_sweep(dev, &(Scope) { .owner = &owner });
    }
}

static void rdma_reset_sweep(RdmaDevice *dev, bool may_stop)
{
    const Scope scope = { .everything = true, .may_stop = may_stop };

    if (!rdma_sweep(dev, &scope)) {
        rdma_device_wake(dev);
        return;
    }
    assert(!dev->registered_pages);
    for (RdmaBudgetKind kind = 0; kind < RDMA_BUDGETS; kind++) {
        assert(!rdma_budget_used(dev, kind));
    }
    if (dev->backend->ops->reset) {
        dev->backend->ops->reset(dev->backend);
    }
    dev->resetting = false;
    rdma_device_update_running(dev);
}

void rdma_device_continue_reset(RdmaDevice *dev)
{
    rdma_slice_begin(dev);
    rdma_reset_sweep(dev, true);
}

void rdma_device_finish_reset(RdmaDevice *dev)
{
    if (dev->resetting) {
        rdma_reset_sweep(dev, false);
    }
}

void rdma_device_reset(RdmaDevice *dev)
{
    trace_rdma_reset();
    rdma_mem_release(dev, NULL);
    /* The guest may have reused its rings already, so all DMA stops now. */
    dev->resetting = true;
    rdma_device_update_running(dev);
    memset(dev->gids, 0, sizeof(dev->gids));
    rdma_gids_changed(dev);
    if (dev->backend->ops->has_adapter) {
        rdma_device_finish_reset(dev);
    } else {
        rdma_device_continue_reset(dev);
    }
}
