/*
 * PDs, MRs and keys on the host
 *
 * The guest's key is the host's rkey, since the guest sends the key to peers.
 * The lkey is looked up for each SGE.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "adapter.h"

/* Rights go to the host as they are. */
#define SAME_RIGHT(name) \
    QEMU_BUILD_BUG_ON((int)RDMA_ACCESS_##name != (int)IBV_ACCESS_##name)

SAME_RIGHT(LOCAL_WRITE);
SAME_RIGHT(REMOTE_WRITE);
SAME_RIGHT(REMOTE_READ);
SAME_RIGHT(REMOTE_ATOMIC);

struct ibv_pd *hca_pd(RdmaPd *pd, Error **errp)
{
    Hca *h = hca_of(pd->dev);

    if (h->dead) {
        error_setg(errp, "the host device has gone");
        return NULL;
    }
    if (pd->owner == RDMA_OWNER_KERNEL) {
        return h->kernel_pd;
    }
    if (!pd->opaque) {
        pd->opaque = ibv_alloc_pd(h->context);
        if (!pd->opaque) {
            hca_refused(h, errno, "create a PD", errp);
        }
    }
    return pd->opaque;
}

void hca_destroy_pd(RdmaPd *pd)
{
    ibv_dealloc_pd(pd->opaque);
}

static bool hca_mr_acquire(Hca *h, RdmaMr *mr, Error **errp)
{
    struct ibv_pd *pd = hca_pd(mr->pd, errp);
    HcaRegion *region;

    if (!pd) {
        return false;
    }
    if (mr->type == RDMA_MR_FAST) {
        mr->opaque = hca_window_new(mr, errp);
        return mr->opaque;
    }
    /* All kernel PDs share one host PD, which cannot keep them apart. */
    if (pd == h->kernel_pd && mr->region.access & RDMA_ACCESS_REMOTE) {
        error_setg(errp, "the kernel grants remote rights by fast MRs only");
        return false;
    }
    if (mr->region.length) {
        region = hca_region_new(h, pd, &mr->region, mr->region.access, errp);
    } else {
        region = hca_region_without_access(h, errp);
    }
    if (region) {
        mr->key = region->mr->rkey ?: region->mr->lkey;
    }
    mr->opaque = region;
    return region;
}

bool hca_create_mr(RdmaBackend *backend, RdmaMr *mr, Error **errp)
{
    if (!hca_mr_acquire(hca_of(backend->dev), mr, errp)) {
        return false;
    }
    /*
     * A fast MR that has lost its window keeps a key that the host is free to
     * give out again.
     */
    if (rdma_mr_by_key(backend->dev, mr->key)) {
        error_setg(errp, "the host's key 0x%x is still in use", mr->key);
        hca_destroy_mr(mr);
        return false;
    }
    return true;
}

void hca_destroy_mr(RdmaMr *mr)
{
    if (mr->type == RDMA_MR_FAST) {
        hca_window_free(mr->opaque);
    } else {
        hca_region_free_unlocked(mr->pd->dev, mr->opaque);
    }
}

/* Returns the number of host SGEs, or -1 if the keys do not grant them. */
int hca_translate(const RdmaBuffer *buffer, struct ibv_sge *sges, int max_sge)
{
    Hca *h = hca_of(buffer->pd->dev);
    int count = 0;

    for (uint32_t i = 0; i < buffer->num_sge; i++) {
        RdmaSge left = buffer->sge[i];

        while (left.length) {
            RdmaMr *mr = rdma_mr_for_access(buffer->pd, &left, buffer->access);
            uint64_t len = left.length, iova = left.addr;
            HcaRegion *region;

            if (!mr || count == max_sge) {
                return -1;
            }
            if (mr->type == RDMA_MR_USER) {
                region = mr->opaque;
            } else if (mr->type == RDMA_MR_FAST) {
                region = hca_window_region(mr->opaque);
            } else {
                region = hca_ram_at(h, left.addr, &len, &iova);
            }
            if (!region) {
                return -1;
            }
            sges[count++] = (struct ibv_sge) { iova, len, region->mr->lkey };
            left.addr += len;
            left.length -= len;
        }
    }
    return count;
}
