/*
 * The device's one port: its state, its GID table, and QMP's GID events
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qapi/qapi-events-rdma.h"
#include "qemu/timer.h"
#include "internal.h"

/* Monitors queue events without limit, and libvirt logs each one. */
#define CHANGES_PER_PERIOD (4 * RDMA_MAX_GIDS)

RdmaPort rdma_device_port(RdmaDevice *dev)
{
    return dev->backend->ops->port(dev->backend);
}

RdmaPort rdma_device_report_port(RdmaDevice *dev)
{
    RdmaPort port = rdma_device_port(dev);

    if (!port.active && dev->backend->ops->port_reported_down) {
        dev->backend->ops->port_reported_down(dev->backend);
    }
    return port;
}

void rdma_link_describe(RdmaLinkInfoList **list, RdmaLinkKind kind,
                        const char *peer, bool up)
{
    RdmaLinkInfo *info = g_new0(RdmaLinkInfo, 1);

    info->kind = kind;
    info->peer = g_strdup(peer);
    info->up = up;
    QAPI_LIST_PREPEND(*list, info);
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
    for (int i = 0; i < dev->gids_in_use; i++) {
        if (IN6_ARE_ADDR_EQUAL(&dev->gids[i], gid)) {
            return !IN6_IS_ADDR_UNSPECIFIED(gid);
        }
    }
    return false;
}

static void rdma_gid_send_event(RdmaDevice *dev, const RdmaGid *gid, bool bound)
{
    if (!IN6_IS_ADDR_UNSPECIFIED(gid)) {
        /* libvirt adds the address to the host interface of that name. */
        qapi_event_send_rdma_gid_status_changed(
            dev->port_name ?: dev->qdev->canonical_path, bound,
            ldq_le_p(gid->s6_addr), ldq_le_p(gid->s6_addr + 8));
    }
}

static void rdma_gids_announce(void *opaque)
{
    RdmaDevice *dev = opaque;

    for (int i = 0; i < RDMA_MAX_GIDS; i++) {
        if (IN6_ARE_ADDR_EQUAL(&dev->announced_gids[i], &dev->gids[i])) {
            continue;
        }
        if (!rdma_quota_take(&dev->announcements, CHANGES_PER_PERIOD)) {
            timer_mod(dev->announce_timer, dev->announcements.ends_ms);
            return;
        }
        rdma_gid_send_event(dev, &dev->announced_gids[i], false);
        rdma_gid_send_event(dev, &dev->gids[i], true);
        dev->announced_gids[i] = dev->gids[i];
    }
}

void rdma_gids_init(RdmaDevice *dev)
{
    dev->announce_timer = timer_new_ms(QEMU_CLOCK_VIRTUAL, rdma_gids_announce,
                                       dev);
}

/* There will be no later chance, so the last changes ignore the quota. */
void rdma_gids_finalize(RdmaDevice *dev)
{
    dev->announcements = (RdmaQuota) {};
    rdma_gids_announce(dev);
    timer_free(dev->announce_timer);
}

void rdma_gids_changed(RdmaDevice *dev)
{
    dev->gids_in_use = RDMA_MAX_GIDS;
    while (dev->gids_in_use && !rdma_gid_get(dev, dev->gids_in_use - 1)) {
        dev->gids_in_use--;
    }
    if (dev->backend->ops->gids_changed) {
        dev->backend->ops->gids_changed(dev->backend);
    }
    rdma_gids_announce(dev);
}

bool rdma_gid_bind(RdmaDevice *dev, uint32_t index, const RdmaGid *gid,
                   Error **errp)
{
    if (index >= RDMA_MAX_GIDS || IN6_IS_ADDR_UNSPECIFIED(gid)) {
        error_setg(errp, "GID %u cannot be %s", index, gid_text(gid).text);
        return false;
    }
    trace_rdma_gid_bind(index, gid_text(gid).text);
    dev->gids[index] = *gid;
    rdma_gids_changed(dev);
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
    rdma_gids_changed(dev);
    return true;
}
