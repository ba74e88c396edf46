/*
 * -device pvrdma: VMware's paravirtual RDMA adapter, as a PCI function
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "hw/pci/msix.h"
#include "hw/rdma/monitor.h"
#include "qemu/module.h"
#include "pvrdma.h"

static const RdmaFrontendOps pvrdma_frontend = {
    .unread = pvrdma_ring_unread,
    .read_send = pvrdma_read_send,
    .read_recv = pvrdma_read_recv,
    .release_slot = pvrdma_ring_release,
    .rewind = pvrdma_ring_rewind,
    .free_ring = pvrdma_ring_free,
    .describe_ring = pvrdma_ring_describe,
    .save_ring = pvrdma_ring_save,
    .load_ring = pvrdma_ring_load,
    .write_completion = pvrdma_write_completion,
    .notify = pvrdma_notify_cq,
    .event = pvrdma_post_event,
    .end_turn = pvrdma_interrupt,
    .get_nic = pvrdma_sibling_nic,
};

static void pvrdma_init_bars(PvrdmaState *s)
{
    PCIDevice *pci = &s->parent_obj;

    memory_region_init_io(&s->regs, OBJECT(s), &pvrdma_regs_ops, s,
                          "pvrdma-regs", PVRDMA_PAGE_SIZE);
    pci_register_bar(pci, PVRDMA_BAR_REGS, PCI_BASE_ADDRESS_SPACE_MEMORY,
                     &s->regs);
    memory_region_init_io(&s->uar, OBJECT(s), &pvrdma_uar_ops, &s->rdma,
                          "pvrdma-uar", PVRDMA_CONTEXTS * PVRDMA_PAGE_SIZE);
    pci_register_bar(pci, PVRDMA_BAR_UAR, PCI_BASE_ADDRESS_SPACE_MEMORY,
                     &s->uar);
}

static void pvrdma_realize(PCIDevice *pci, Error **errp)
{
    PvrdmaState *s = PVRDMA(pci);
    RdmaDevice *dev = &s->rdma;
    /* Hot plug adds function 0 last, since that is what shows the slot. */
    bool sibling_may_follow = DEVICE(s)->hotplugged && PCI_FUNC(pci->devfn);

    dev->qdev = DEVICE(s);
    dev->as = pci_get_address_space(pci);
    dev->frontend = &pvrdma_frontend;
    pvrdma_sibling_init(s);
    if ((!sibling_may_follow && !pvrdma_sibling_check(s, errp)) ||
        !pvrdma_limits_check(&dev->limits, errp) ||
        msix_init_exclusive_bar(pci, PVRDMA_VECTORS, PVRDMA_BAR_MSIX, errp)) {
        return;
    }
    dev->backend = pvrdma_backend_new(s, errp);
    if (!dev->backend) {
        msix_uninit_exclusive_bar(pci);
        return;
    }

    for (int vector = 0; vector < PVRDMA_VECTORS; vector++) {
        msix_vector_use(pci, vector);
    }
    pci_config_set_interrupt_pin(pci->config, 1);
    pvrdma_init_bars(s);
    pvrdma_events_init(s);
    rdma_device_init(dev);
}

static void pvrdma_exit(PCIDevice *pci)
{
    PvrdmaState *s = PVRDMA(pci);

    pvrdma_reset(s);
    rdma_device_finalize(&s->rdma);
    pvrdma_events_finalize(s);
    msix_unuse_all_vectors(pci);
    msix_uninit_exclusive_bar(pci);
}

static void pvrdma_reset_hold(Object *obj, ResetType type)
{
    PvrdmaState *s = PVRDMA(obj);

    pvrdma_reset(s);
    s->dsr_low = 0;
}

static RdmaContextInfoList *pvrdma_describe_contexts(PvrdmaState *s,
                                                     RdmaObjectsInfo *objects)
{
    RdmaContextInfoList *list = NULL, **tail = &list;

    for (uint32_t handle = 0; handle < PVRDMA_CONTEXTS; handle++) {
        RdmaContextInfo info = { .handle = handle };

        if (!s->contexts[handle]) {
            continue;
        }
        for (RdmaPdInfoList *pd = objects->pds; pd; pd = pd->next) {
            info.pds += pd->value->context == handle;
        }
        for (RdmaCqInfoList *cq = objects->cqs; cq; cq = cq->next) {
            info.cqs += cq->value->context == handle;
        }
        QAPI_LIST_APPEND(tail, g_memdup2(&info, sizeof(info)));
    }
    return list;
}

static RdmaDeviceInfo *pvrdma_describe(Object *obj, bool detail)
{
    PvrdmaState *s = PVRDMA(obj);
    RdmaDeviceInfo *info = rdma_device_describe(&s->rdma, detail);

    if (detail) {
        info->objects->contexts = pvrdma_describe_contexts(s, info->objects);
    }
    return info;
}

static bool pvrdma_fail_qp(Object *obj, uint32_t qpn, Error **errp)
{
    return rdma_device_fail_qp(&PVRDMA(obj)->rdma, qpn, errp);
}

static void pvrdma_class_init(ObjectClass *oc, RdmaClassData *data)
{
    DeviceClass *dc = DEVICE_CLASS(oc);
    PCIDeviceClass *pc = PCI_DEVICE_CLASS(oc);

    pc->realize = pvrdma_realize;
    pc->exit = pvrdma_exit;
    pc->vendor_id = PCI_VENDOR_ID_VMWARE;
    pc->device_id = PVRDMA_PCI_DEVICE_ID;
    pc->revision = 1;
    pc->class_id = PCI_CLASS_NETWORK_OTHER;
    RESETTABLE_CLASS(oc)->phases.hold = pvrdma_reset_hold;
    RDMA_PROVIDER_CLASS(oc)->describe = pvrdma_describe;
    RDMA_PROVIDER_CLASS(oc)->fail_qp = pvrdma_fail_qp;
    dc->desc = "VMware paravirtual RDMA adapter";
    dc->vmsd = &pvrdma_vmstate;
    pvrdma_options_class_init(dc);
    set_bit(DEVICE_CATEGORY_NETWORK, dc->categories);
}

static const TypeInfo pvrdma_types[] = {
    {
        .name = TYPE_PVRDMA,
        .parent = TYPE_PCI_DEVICE,
        .instance_size = sizeof(PvrdmaState),
        .instance_init = pvrdma_options_init,
        .instance_finalize = pvrdma_options_finalize,
        .class_init = pvrdma_class_init,
        .interfaces = (InterfaceInfo[]) {
            { INTERFACE_CONVENTIONAL_PCI_DEVICE },
            { TYPE_RDMA_PROVIDER },
            { }
        },
    },
};

DEFINE_TYPES(pvrdma_types)
