/*
 * Adding, listing and removing aimed faults, for the monitor
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qapi/clone-visitor.h"
#include "qapi/error.h"
#include "qapi/qapi-visit-rdma.h"
#include "fault.h"

/* Each packet is set against every fault, so there must not be too many. */
#define MAX_AIMS 256

static bool roce_fault_check(const RdmaFault *fault, Error **errp)
{
    bool is_nak = fault->action == RDMA_FAULT_NAK;

    if (is_nak != fault->has_nak) {
        error_setg(errp, "the action nak and a kind of NAK go together");
    } else if (fault->has_delay_us && fault->action != RDMA_FAULT_DELAY) {
        error_setg(errp, "delay-us is only for the action delay");
    } else if (fault->delay_us > ROCE_MAX_DELAY_US) {
        error_setg(errp, "delay-us must be at most %u", ROCE_MAX_DELAY_US);
    } else if (fault->has_nth && !fault->nth) {
        error_setg(errp, "nth counts from 1");
    } else if (fault->has_qpn && (!fault->qpn || fault->qpn > RDMA_24_BITS)) {
        error_setg(errp, "no QP can have the number %u", fault->qpn);
    } else if (is_nak && fault->has_opcode &&
               !roce_opcode_is_rc_request(fault->opcode)) {
        error_setg(errp, "a NAK answers an RC request, which %s is not",
                   RdmaPacketOpcode_str(fault->opcode));
    } else {
        return true;
    }
    return false;
}

static RdmaFaultInfo *roce_aim_add(Object *device, const RdmaFault *fault,
                                   Error **errp)
{
    RoceFaults *faults = roce_faults_of(device);
    g_autofree RoceAim *aim = g_new0(RoceAim, 1);
    RdmaFaultInfo *info;

    if (roce_dev(faults->roce)->backend->ops->has_adapter) {
        error_setg(errp, "with ibdev the adapter moves the packets, so no "
                   "fault can be aimed at them");
        return NULL;
    }
    if (!roce_fault_check(fault, errp)) {
        return NULL;
    }
    if (fault->peer && !gid_parse(fault->peer, &aim->gid)) {
        aim->peer_is_mac = true;
        if (!mac_parse(fault->peer, &aim->mac)) {
            error_setg(errp, "'%s' is no IPv4, IPv6 or MAC address",
                       fault->peer);
            return NULL;
        }
    }
    if (g_slist_length(faults->aims) == MAX_AIMS) {
        error_setg(errp, "the device has %u aimed faults: remove some",
                   MAX_AIMS);
        return NULL;
    }

    info = aim->info = g_new0(RdmaFaultInfo, 1);
    QAPI_CLONE_MEMBERS(RdmaFault, qapi_RdmaFaultInfo_base(info), fault);
    info->number = ++faults->last_aim;
    info->nth = fault->has_nth ? fault->nth : 1;
    info->count = fault->has_count ? fault->count : 1;
    info->has_nth = info->has_count = true;
    if (fault->action == RDMA_FAULT_DELAY && !fault->has_delay_us) {
        info->delay_us = ROCE_DEFAULT_DELAY_US;
        info->has_delay_us = true;
    }
    faults->aims = g_slist_append(faults->aims, g_steal_pointer(&aim));
    roce_faults_changed(faults);
    return QAPI_CLONE(RdmaFaultInfo, info);
}

static void roce_aim_forget(RoceFaults *faults, RoceAim *aim)
{
    faults->aims = g_slist_remove(faults->aims, aim);
    qapi_free_RdmaFaultInfo(aim->info);
    g_free(aim);
    roce_faults_changed(faults);
}

void roce_aims_clear(RoceFaults *faults)
{
    while (faults->aims) {
        roce_aim_forget(faults, faults->aims->data);
    }
}

static void roce_aim_remove(Object *device, const uint32_t *number,
                            Error **errp)
{
    RoceFaults *faults = roce_faults_of(device);

    if (!number) {
        roce_aims_clear(faults);
        return;
    }
    for (GSList *item = faults->aims; item; item = item->next) {
        RoceAim *aim = item->data;

        if (aim->info->number == *number) {
            roce_aim_forget(faults, aim);
            return;
        }
    }
    error_setg(errp, "there is no aimed fault %u", *number);
}

static RdmaFaultInfoList *roce_aims_list(Object *device)
{
    RdmaFaultInfoList *list = NULL, **tail = &list;

    for (GSList *item = roce_faults_of(device)->aims; item; item = item->next) {
        RoceAim *aim = item->data;

        QAPI_LIST_APPEND(tail, QAPI_CLONE(RdmaFaultInfo, aim->info));
    }
    return list;
}

const RdmaFaultCommands roce_aim_commands = {
    .add = roce_aim_add,
    .remove = roce_aim_remove,
    .list = roce_aims_list,
};
