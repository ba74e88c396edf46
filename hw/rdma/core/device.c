/*
 * The life cycle of the device as a whole
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "internal.h"

void rdma_device_init(RdmaDevice *dev)
{
    rdma_table_init(&dev->pds, "PD", dev->limits.max_pd);
    rdma_table_init(&dev->mrs, "MR", dev->limits.max_mr);
    rdma_table_init(&dev->cqs, "CQ", dev->limits.max_cq);
    rdma_table_init(&dev->srqs, "SRQ", dev->limits.max_srq);
    rdma_table_init(&dev->qps, "QP", dev->limits.max_qp);
    QTAILQ_INIT(&dev->flushing);
    dev->memberships = g_array_new(false, false, sizeof(RdmaMembership));
    rdma_shares_init(dev);
    rdma_ram_init(dev);
    rdma_spare_wrs_init(dev);
    rdma_keys_init(dev);
    rdma_gids_init(dev);
    rdma_turns_init(dev);
}

void rdma_device_finalize(RdmaDevice *dev)
{
    rdma_device_reset(dev);
    rdma_device_finish_reset(dev);
    dev->backend->ops->free(dev->backend);
    rdma_turns_finalize(dev);
    rdma_gids_finalize(dev);
    rdma_keys_finalize(dev);
    rdma_spare_wrs_finalize(dev);
    rdma_ram_finalize(dev);
    g_array_unref(dev->memberships);
    rdma_table_finalize(&dev->pds);
    rdma_table_finalize(&dev->mrs);
    rdma_table_finalize(&dev->cqs);
    rdma_table_finalize(&dev->srqs);
    rdma_table_finalize(&dev->qps);
}

bool rdma_device_is_extended(RdmaDevice *dev)
{
    return dev->backend->ops->is_extended;
}

bool rdma_device_start(RdmaDevice *dev, Error **errp)
{
    return dev->backend->ops->start(dev->backend, errp);
}

void rdma_device_remove(RdmaDevice *dev)
{
    rdma_ram_detach(dev);
    rdma_device_update_running(dev);
}
