/*
 * The device as a whole: its life cycle, its turns and its GIDs
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/log.h"
#include "qemu/main-loop.h"
#include "internal.h"

const char *const rdma_counter_names[RDMA_COUNT__MAX] = {
    [RDMA_COUNT_TX_PACKETS] = "tx-packets",
    [RDMA_COUNT_TX_BYTES] = "tx-bytes",
    [RDMA_COUNT_RX_PACKETS] = "rx-packets",
    [RDMA_COUNT_RX_BYTES] = "rx-bytes",
    [RDMA_COUNT_RETRANSMISSIONS] = "retransmissions",
    [RDMA_COUNT_TX_NAKS] = "tx-naks",
    [RDMA_COUNT_RX_NAKS] = "rx-naks",
    [RDMA_COUNT_DUPLICATES] = "duplicates",
    [RDMA_COUNT_GUEST_ERRORS] = "guest-errors",
    [RDMA_DROP_MALFORMED] = "drop-malformed",
    [RDMA_DROP_ICRC] = "drop-icrc",
    [RDMA_DROP_NO_QP] = "drop-no-qp",
    [RDMA_DROP_WRONG_PEER] = "drop-wrong-peer",
    [RDMA_DROP_PKEY] = "drop-pkey",
    [RDMA_DROP_QKEY] = "drop-qkey",
    [RDMA_DROP_NO_RECEIVE] = "drop-no-receive",
    [RDMA_DROP_SEQUENCE] = "drop-sequence",
    [RDMA_DROP_STOPPED] = "drop-stopped",
    [RDMA_DROP_LINK] = "drop-link",
    [RDMA_DROP_EVENT] = "drop-event",
};

void rdma_guest_error(RdmaDevice *dev, const char *format, ...)
{
    g_autofree char *text = NULL;
    va_list args;

    va_start(args, format);
    text = g_strdup_vprintf(format, args);
    va_end(args);

    dev->counters[RDMA_COUNT_GUEST_ERRORS]++;
    trace_rdma_guest_error(text);
    qemu_log_mask(LOG_GUEST_ERROR, "%s: %s\n",
                  dev->qdev->id ?: object_get_typename(OBJECT(dev->qdev)),
                  text);
}

void rdma_device_event(RdmaDevice *dev, RdmaEvent event, uint32_t handle)
{
    trace_rdma_event(event, handle);
    dev->frontend->event(dev, event, handle);
}

void rdma_turn_begin(RdmaDevice *dev)
{
    dev->in_turn = true;
}

void rdma_turn_end(RdmaDevice *dev)
{
    if (dev->running) {
        bool more = dev->backend->ops->run(dev->backend);

        if (dev->cq_overran) {
            rdma_cq_fail_users_of_overrun(dev);
            more = true;
        }
        if (more) {
            qemu_bh_schedule(dev->bh);
        }
    }
    dev->in_turn = false;
    if (dev->running) {
        dev->frontend->end_turn(dev);
    }
}

void rdma_device_wake(RdmaDevice *dev)
{
    if (!dev->in_turn) {
        qemu_bh_schedule(dev->bh);
    }
}

static void rdma_device_bh(void *opaque)
{
    rdma_turn_begin(opaque);
    rdma_turn_end(opaque);
}

static void rdma_device_vm_state(void *opaque, bool running, RunState state)
{
    RdmaDevice *dev = opaque;

    dev->running = running;
    if (running) {
        rdma_device_wake(dev);
    }
}

void rdma_device_init(RdmaDevice *dev)
{
    rdma_table_init(&dev->pds, "PD", dev->limits.max_pd);
    rdma_table_init(&dev->mrs, "MR", dev->limits.max_mr);
    rdma_table_init(&dev->cqs, "CQ", dev->limits.max_cq);
    rdma_table_init(&dev->srqs, "SRQ", dev->limits.max_srq);
    rdma_table_init(&dev->qps, "QP", dev->limits.max_qp);
    dev->keys = g_hash_table_new(NULL, NULL);
    dev->bh = qemu_bh_new_guarded(rdma_device_bh, dev,
                                  &dev->qdev->mem_reentrancy_guard);
    dev->vm_state = qemu_add_vm_change_state_handler(rdma_device_vm_state, dev);
    dev->running = runstate_is_running();
}

void rdma_device_finalize(RdmaDevice *dev)
{
    rdma_device_reset(dev);
    dev->backend->ops->free(dev->backend);
    qemu_del_vm_change_state_handler(dev->vm_state);
    qemu_bh_delete(dev->bh);
    g_hash_table_unref(dev->keys);
    rdma_table_finalize(&dev->pds);
    rdma_table_finalize(&dev->mrs);
    rdma_table_finalize(&dev->cqs);
    rdma_table_finalize(&dev->srqs);
    rdma_table_finalize(&dev->qps);
}

bool rdma_device_start(RdmaDevice *dev, Error **errp)
{
    return dev->backend->ops->start(dev->backend, errp);
}

void rdma_device_reset(RdmaDevice *dev)
{
    bool was_running = dev->running;
    RdmaPd *pd;
    RdmaCq *cq;

    trace_rdma_reset();
    /* The guest may have reused its rings already, so nothing may move. */
    dev->running = false;
    RDMA_TABLE_FOREACH(pd, &dev->pds) {
        rdma_pd_destroy(pd);
    }
    RDMA_TABLE_FOREACH(cq, &dev->cqs) {
        rdma_cq_destroy(cq);
    }
    for (int i = 0; i < RDMA_MAX_GIDS; i++) {
        if (rdma_gid_get(dev, i)) {
            rdma_gid_unbind(dev, i, &error_abort);
        }
    }
    dev->running = was_running;
}

void rdma_device_release_owner(RdmaDevice *dev, uint32_t owner)
{
    RdmaPd *pd;
    RdmaCq *cq;

    RDMA_TABLE_FOREACH(pd, &dev->pds) {
        if (pd->owner == owner) {
            rdma_pd_destroy(pd);
        }
    }
    RDMA_TABLE_FOREACH(cq, &dev->cqs) {
        if (cq->owner == owner) {
            rdma_cq_destroy(cq);
        }
    }
}

RdmaPort rdma_device_port(RdmaDevice *dev)
{
    return dev->backend->ops->port(dev->backend);
}

const RdmaGid *rdma_gid_get(RdmaDevice *dev, uint32_t index)
{
    if (index >= RDMA_MAX_GIDS || IN6_IS_ADDR_UNSPECIFIED(&dev->gids[index])) {
        return NULL;
    }
    return &dev->gids[index];
}

bool rdma_gid_is_bound(RdmaDevice *dev, const RdmaGid *gid)
{
    for (int i = 0; i < RDMA_MAX_GIDS; i++) {
        if (IN6_ARE_ADDR_EQUAL(&dev->gids[i], gid)) {
            return !IN6_IS_ADDR_UNSPECIFIED(gid);
        }
    }
    return false;
}

bool rdma_gid_bind(RdmaDevice *dev, uint32_t index, const RdmaGid *gid,
                   Error **errp)
{
    char text[INET6_ADDRSTRLEN];

    inet_ntop(AF_INET6, gid, text, sizeof(text));
    if (index >= RDMA_MAX_GIDS || IN6_IS_ADDR_UNSPECIFIED(gid)) {
        error_setg(errp, "GID %u cannot be %s", index, text);
        return false;
    }
    trace_rdma_gid_bind(index, text);
    dev->gids[index] = *gid;
    return true;
}

bool rdma_gid_unbind(RdmaDevice *dev, uint32_t index, Error **errp)
{
    if (!rdma_gid_get(dev, index)) {
        error_setg(errp, "GID %u is not bound", index);
        return false;
    }
    trace_rdma_gid_unbind(index);
    dev->gids[index] = in6addr_any;
    return true;
}
