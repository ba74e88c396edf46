/*
 * The device's one port, whose state and links the backend knows
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "internal.h"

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
