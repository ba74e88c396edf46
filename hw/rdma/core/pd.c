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

    if (!rdma_table_find_free_for(dev, owner, &dev->pds, 0, &handle, errp)) {
        return NULL;
    }
    pd = g_new(RdmaPd, 1);
    *pd = (RdmaPd) { .dev = dev, .handle = handle, .owner = owner };
    rdma_table_insert(&dev->pds, handle, pd);
    dev->owners[owner].pds++;
    return pd;
}

void rdma_pd_free(RdmaPd *pd)
{
    assert(!pd->users);
    if (pd->opaque) {
        pd->dev->backend->ops->destroy_pd(pd);
    }
    rdma_table_remove(&pd->dev->pds, pd->handle);
    pd->dev->owners[pd->owner].pds--;
    g_free(pd);
}
