/*
 * Saving and loading multicast memberships and waiting completions
 *
 * Both refer to QPs, and so follow the QPs in the stream.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "parts.h"

static const VMStateDescription vmstate_wc = RDMA_VMSTATE("completion",
    VMSTATE_UINT64(wr_id, RdmaWc),
    VMSTATE_UINT32(opcode, RdmaWc),
    VMSTATE_UINT32(status, RdmaWc),
    VMSTATE_UINT32(grh, RdmaWc),
    VMSTATE_UINT32(length, RdmaWc),
    VMSTATE_UINT32(imm, RdmaWc),
    VMSTATE_UINT32(src_qpn, RdmaWc),
    VMSTATE_UINT8(service_level, RdmaWc),
    VMSTATE_BOOL(has_imm, RdmaWc),
    VMSTATE_BOOL(invalidated, RdmaWc),
    VMSTATE_UINT64_V(time, RdmaWc, 5));

void rdma_relations_save(RdmaStream *f, RdmaDevice *dev)
{
    RdmaCq *cq;

    rdma_stream_put_number(f, dev->memberships->len);
    for (unsigned i = 0; i < dev->memberships->len; i++) {
        RdmaMembership *member = &g_array_index(dev->memberships,
                                                RdmaMembership, i);

        rdma_stream_put_number(f, member->qp->handle);
        rdma_stream_put_bytes(f, &member->group, sizeof(member->group));
    }
    RDMA_TABLE_FOREACH(cq, &dev->cqs) {
        rdma_stream_put_number(f, cq->waiting.length);
        for (GList *item = cq->waiting.head; item; item = item->next) {
            RdmaWaitingWc *entry = item->data;

            rdma_stream_put_number(f, entry->qp->handle);
            rdma_stream_put(f, &vmstate_wc, &entry->wc);
        }
    }
}

static bool rdma_memberships_load(RdmaStream *f, RdmaDevice *dev, Error **errp)
{
    uint32_t count;

    if (!rdma_stream_get_number(f, "the count of multicast attachments",
                                UINT32_MAX, &count, errp)) {
        return false;
    }
    while (count--) {
        RdmaQp *qp = rdma_load_reference(f, &dev->qps, errp);
        RdmaGid group;

        if (!qp || !rdma_stream_get_bytes(f, &group, sizeof(group), errp) ||
            rdma_multicast_attach(qp, &group, errp)) {
            return false;
        }
    }
    return true;
}

static bool rdma_waiting_load(RdmaStream *f, RdmaCq *cq, Error **errp)
{
    uint32_t count;

    if (!rdma_stream_get_number(f, "a CQ's count of waiting completions",
                                cq->depth + cq->extra_depth, &count, errp)) {
        return false;
    }
    while (count--) {
        RdmaQp *qp = rdma_load_reference(f, &cq->dev->qps, errp);
        RdmaWc wc = {};

        if (!qp || !rdma_stream_get(f, &vmstate_wc, &wc, errp)) {
            return false;
        }
        if ((qp->send_cq != cq && qp->recv_cq != cq) ||
            wc.opcode >= RDMA_OP__MAX) {
            error_setg(errp, "CQ %u cannot have that completion", cq->handle);
            return false;
        }
        if (!rdma_cq_keep(cq, qp, &wc, errp)) {
            return false;
        }
    }
    return true;
}

bool rdma_relations_load(RdmaStream *f, RdmaDevice *dev, Error **errp)
{
    RdmaCq *cq;

    if (f->version < 3) {
        return true;
    }
    if (!rdma_memberships_load(f, dev, errp)) {
        return false;
    }
    RDMA_TABLE_FOREACH(cq, &dev->cqs) {
        bool has_list = f->version >= 4 || cq->extra_depth;

        if (has_list && !rdma_waiting_load(f, cq, errp)) {
            return false;
        }
    }
    return true;
}
