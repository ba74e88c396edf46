/*
 * The device and its objects, as the operator sees them
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "../internal.h"

#define NEW(type, ...) \
    ((type *)g_memdup2((&(type) { __VA_ARGS__ }), sizeof(type)))

static RdmaMrInfo *rdma_mr_describe(const RdmaMr *mr)
{
    static const char *const types[] = { "user", "dma", "fast" };
    static const char *const rights[] = {
        "local-write", "remote-write", "remote-read", "remote-atomic",
    };
    strList *access = NULL, **tail = &access;

    for (int i = 0; i < ARRAY_SIZE(rights); i++) {
        if (mr->region.access & BIT(i)) {
            QAPI_LIST_APPEND(tail, g_strdup(rights[i]));
        }
    }
    return NEW(RdmaMrInfo, .handle = mr->handle, .pd = mr->pd->handle,
               .type = g_strdup(types[mr->type]), .key = mr->key,
               .valid = mr->valid, .iova = mr->region.iova,
               .length = mr->region.length, .access = access);
}

static RdmaCqInfo *rdma_cq_describe(const RdmaCq *cq)
{
    static const char *const arms[] = { "no", "solicited", "any" };

    return NEW(RdmaCqInfo, .handle = cq->handle, .context = cq->owner,
               .users = cq->users, .armed = g_strdup(arms[cq->arm]),
               .overrun = cq->overrun,
               .ring = cq->dev->frontend->describe_ring(cq->ring,
                                                        RDMA_RING_CQ));
}

static RdmaSrqInfo *rdma_srq_describe(const RdmaSrq *srq)
{
    return NEW(RdmaSrqInfo, .handle = srq->handle, .pd = srq->pd->handle,
               .users = srq->users, .limit = srq->limit,
               .ring = srq->pd->dev->frontend->describe_ring(srq->rq.ring,
                                                             RDMA_RING_RECV));
}

static RdmaPeerInfo *rdma_peer_describe(const RdmaQp *qp)
{
    const RdmaAddress *address = &qp->attr.address;
    const RdmaGid *sgid = &qp->dev->gids[address->sgid_index];

    return NEW(RdmaPeerInfo, .qpn = qp->attr.dest_qpn,
               .mtu = qp->attr.mtu_bytes,
               .gid = g_strdup(rdma_gid_text(&address->dgid).text),
               .mac = g_strdup(rdma_mac_text(address->dmac).text),
               .source_gid = g_strdup(rdma_gid_text(sgid).text));
}

static RdmaQpInfo *rdma_qp_describe(RdmaQp *qp)
{
    static const char *const types[] = {
        [RDMA_QP_GSI] = "GSI", [RDMA_QP_RC] = "RC", [RDMA_QP_UD] = "UD",
    };
    const RdmaFrontendOps *frontend = qp->dev->frontend;
    RdmaQpAttr attr = rdma_qp_query(qp);
    RdmaQpInfo *info = NEW(RdmaQpInfo, .handle = qp->handle, .qpn = qp->qpn,
                           .type = g_strdup(types[qp->type]),
                           .state = g_strdup(rdma_qp_state_name(attr.state)),
                           .pd = qp->pd->handle, .send_cq = qp->send_cq->handle,
                           .recv_cq = qp->recv_cq->handle,
                           .sq_psn = attr.sq_psn, .rq_psn = attr.rq_psn);

    info->sq = frontend->describe_ring(qp->sq.ring, RDMA_RING_SEND);
    if (qp->srq) {
        info->has_srq = true;
        info->srq = qp->srq->handle;
    } else {
        info->rq = frontend->describe_ring(qp->rq.ring, RDMA_RING_RECV);
    }
    /* A QP is given its path MTU together with its peer. */
    if (attr.mtu_bytes) {
        info->peer = rdma_peer_describe(qp);
    }
    if (qp->sq.num_fetched) {
        info->waiting = qp->ops->waiting(qp);
    }
    if (qp->last_error[0]) {
        info->last_error = g_strdup(qp->last_error);
    }
    return info;
}

static RdmaPdInfo *rdma_pd_describe(const RdmaPd *pd)
{
    return NEW(RdmaPdInfo, .handle = pd->handle, .context = pd->owner,
               .users = pd->users);
}

/* The table's objects that are on the page, or all of them without one. */
static GPtrArray *rdma_objects_select(const RdmaTable *table,
                                      RdmaObjectKind kind, const RdmaPage *page,
                                      RdmaObjectsInfo *info)
{
    GPtrArray *selected = g_ptr_array_new();
    uint32_t handle = page ? page->first : 0;
    void *object;

    if (page && page->kind != kind) {
        return selected;
    }
    for (; (object = rdma_table_next(table, &handle)); handle++) {
        if (page && selected->len == page->count) {
            info->has_next = true;
            info->next = handle;
            break;
        }
        g_ptr_array_add(selected, object);
    }
    return selected;
}

#define DESCRIBE(name, kind)                                              \
    do {                                                                  \
        g_autoptr(GPtrArray) selected =                                   \
            rdma_objects_select(&dev->name##s, kind, page, info);         \
        typeof(&info->name##s) tail = &info->name##s;                     \
                                                                          \
        for (unsigned i = 0; i < selected->len; i++) {                    \
            QAPI_LIST_APPEND(tail,                                        \
                             rdma_##name##_describe(selected->pdata[i])); \
        }                                                                 \
    } while (0)

/* Contexts are the frontend's to add. */
RdmaObjectsInfo *rdma_objects_describe(RdmaDevice *dev, const RdmaPage *page)
{
    RdmaObjectsInfo *info = g_new0(RdmaObjectsInfo, 1);

    DESCRIBE(pd, RDMA_OBJECT_KIND_PD);
    DESCRIBE(mr, RDMA_OBJECT_KIND_MR);
    DESCRIBE(cq, RDMA_OBJECT_KIND_CQ);
    DESCRIBE(srq, RDMA_OBJECT_KIND_SRQ);
    DESCRIBE(qp, RDMA_OBJECT_KIND_QP);
    return info;
}

static RdmaUsageInfoList *rdma_usage_describe(RdmaDevice *dev)
{
    const RdmaTable *tables[] = {
        &dev->pds, &dev->mrs, &dev->cqs, &dev->srqs, &dev->qps,
    };
    RdmaUsageInfoList *list = NULL, **tail = &list;

    for (int i = 0; i < ARRAY_SIZE(tables); i++) {
        QAPI_LIST_APPEND(tail, NEW(RdmaUsageInfo,
                                   .name = g_ascii_strdown(tables[i]->kind, -1),
                                   .used = tables[i]->count,
                                   .limit = tables[i]->size));
    }
    QAPI_LIST_APPEND(tail, NEW(RdmaUsageInfo,
                               .name = g_strdup("registered-bytes"),
                               .used = dev->registered_pages * RDMA_PAGE_COST,
                               .limit = dev->limits.max_registered));
    return list;
}

RdmaDeviceInfo *rdma_device_describe(RdmaDevice *dev)
{
    RdmaDeviceInfo *info = g_new0(RdmaDeviceInfo, 1);
    RdmaCounterInfoList **counters = &info->counters;
    RdmaGidInfoList **gids = &info->gids;

    info->backend = g_strdup(dev->backend->ops->name);
    info->usage = rdma_usage_describe(dev);
    dev->backend->ops->describe_links(dev->backend, &info->links);
    for (int i = 0; i < RDMA_MAX_GIDS; i++) {
        if (rdma_gid_get(dev, i)) {
            QAPI_LIST_APPEND(gids, NEW(
                RdmaGidInfo, .index = i,
                .gid = g_strdup(rdma_gid_text(&dev->gids[i]).text)));
        }
    }
    for (int i = 0; i < RDMA_COUNT__MAX; i++) {
        QAPI_LIST_APPEND(counters, NEW(RdmaCounterInfo,
                                       .name = g_strdup(rdma_counter_names[i]),
                                       .value = dev->counters[i]));
    }
    return info;
}
