/*
 * Protection domains
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "internal.h"

RdmaPd *rdma_pd_create(RdmaDevice *dev, uint32_t owner, Error **errp)
{
    uint32_t handle;
    RdmaPd *pd;

    if (!rdma_table_find_free(&dev->pds, 0, &handle, errp)) {
        return NULL;
    }
    pd = g_new(RdmaPd, 1);
    *pd = (RdmaPd) { .dev = dev, .handle = handle, .owner = owner };
    rdma_table_insert(&dev->pds, handle, pd);
    return pd;
}

static void rdma_pd_destroy_users(RdmaPd *pd)
{
    RdmaSrq *srq;
    RdmaQp *qp;
    RdmaMr *mr;

    RDMA_TABLE_FOREACH(qp, &pd->dev->qps) {
        if (qp->pd == pd) {
            rdma_qp_destroy(qp);
        }
    }
    RDMA_TABLE_FOREACH(srq, &pd->dev->srqs) {
        if (srq->pd == pd) {
            rdma_srq_destroy(srq);
        }
    }
    RDMA_TABLE_FOREACH(mr, &pd->dev->mrs) {
        if (mr->pd == pd) {
            rdma_mr_destroy(mr);
        }
    }
}

void rdma_pd_destroy(RdmaPd *pd)
{
    if (pd->users) {
        rdma_pd_destroy_users(pd);
    }
    if (pd->backend) {
        pd->dev->backend->ops->destroy_pd(pd);
    }
    rdma_table_remove(&pd->dev->pds, pd->handle);
    g_free(pd);
}
