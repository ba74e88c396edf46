/*
 * What the monitor asks of a device that does RDMA
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef HW_RDMA_MONITOR_H
#define HW_RDMA_MONITOR_H

#include "qapi/qapi-types-rdma.h"
#include "qom/object.h"

#define TYPE_RDMA_MONITORED "rdma-monitored"

typedef struct RdmaMonitoredClass {
    InterfaceClass parent;

    RdmaDeviceInfo *(*describe)(Object *obj);
    /* Every object if there is no page. A page has its first and its count. */
    RdmaObjectsInfo *(*describe_objects)(Object *obj, const RdmaPage *page);
    bool (*fail_qp)(Object *obj, uint32_t qpn, Error **errp);
} RdmaMonitoredClass;

DECLARE_CLASS_CHECKERS(RdmaMonitoredClass, RDMA_MONITORED, TYPE_RDMA_MONITORED)

/* Whoever carries out the commands for aimed faults sets these. */
typedef struct RdmaFaultCommands {
    RdmaFaultInfo *(*add)(Object *obj, const RdmaFault *fault, Error **errp);
    /* Every fault if there is no number */
    void (*remove)(Object *obj, const uint32_t *number, Error **errp);
    RdmaFaultInfoList *(*list)(Object *obj);
} RdmaFaultCommands;

void rdma_monitor_set_fault_commands(const RdmaFaultCommands *commands);

void rdma_print_device(GString *out, const RdmaDeviceInfo *info);

#endif
