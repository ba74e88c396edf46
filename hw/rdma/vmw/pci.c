/*
 * -device pvrdma: VMware's paravirtual RDMA adapter, as a PCI function
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "hw/pci/msix.h"
#include "migration/vmstate.h"
#include "qemu/module.h"
#include "pvrdma.h"

static const RdmaFrontendOps pvrdma_frontend = {
    .unread = pvrdma_ring_unread,
    .read_send = pvrdma_read_send,
    .read_recv = pvrdma_read_recv,
    .release_slot = pvrdma_ring_release,
    .rewind = pvrdma_ring_rewind,
    .free_ring = pvrdma_ring_free,
    .write_completion = pvrdma_write_completion,
    .notify = pvrdma_notify_cq,
    .event = pvrdma_post_event,
    .end_turn = pvrdma_interrupt,
    .get_nic = pvrdma_sibling_nic,
};

static RdmaBackend *pvrdma_backend_new(PvrdmaState *s, Error **errp)
{
    return roce_backend_new(&s->rdma, &s->roce, RDMA_GSI_QPN + 1, errp);
}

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

static void pvrdma_instance_init(Object *obj)
{
    PvrdmaState *s = PVRDMA(obj);

    for (int i = 0; i < RDMA_COUNT__MAX; i++) {
        object_property_add_uint64_ptr(obj, rdma_counter_names[i],
                                       &s->rdma.counters[i],
                                       OBJ_PROP_FLAG_READ);
    }
}

#define DEFINE_PROP_LIMIT(name, field, value) \
    DEFINE_PROP_UINT32(name, PvrdmaState, rdma.limits.field, value)

static const Property pvrdma_properties[] = {
    DEFINE_PROP_LIMIT("dev-caps-max-qp", max_qp, 8192),
    DEFINE_PROP_LIMIT("dev-caps-max-cq", max_cq, 8192),
    DEFINE_PROP_LIMIT("dev-caps-max-mr", max_mr, 262144),
    DEFINE_PROP_LIMIT("dev-caps-max-pd", max_pd, 4096),
    DEFINE_PROP_LIMIT("dev-caps-max-ah", max_ah, 65536),
    DEFINE_PROP_LIMIT("dev-caps-max-srq", max_srq, 1024),
    DEFINE_PROP_LIMIT("dev-caps-qp-rd-atom", max_qp_rd_atom, 128),
    DEFINE_PROP_LIMIT("dev-caps-max-qp-init-rd-atom", max_qp_init_rd_atom, 128),
    DEFINE_PROP_SIZE("dev-caps-max-mr-size", PvrdmaState,
                     rdma.limits.max_mr_size, 1 * GiB),
    DEFINE_PROP_SIZE("max-registered", PvrdmaState,
                     rdma.limits.max_registered, 64 * GiB),
    DEFINE_PROP_UINT32("patience-ms", PvrdmaState, roce.patience_ms, 10000),
};

static const VMStateDescription pvrdma_vmstate = {
    .name = TYPE_PVRDMA,
    .unmigratable = true,
};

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
    dc->desc = "VMware paravirtual RDMA adapter";
    dc->vmsd = &pvrdma_vmstate;
    device_class_set_props(dc, pvrdma_properties);
    set_bit(DEVICE_CATEGORY_NETWORK, dc->categories);
}

static const TypeInfo pvrdma_types[] = {
    {
        .name = TYPE_PVRDMA,
        .parent = TYPE_PCI_DEVICE,
        .instance_size = sizeof(PvrdmaState),
        .instance_init = pvrdma_instance_init,
        .class_init = pvrdma_class_init,
        .interfaces = (InterfaceInfo[]) {
            { INTERFACE_CONVENTIONAL_PCI_DEVICE },
            { }
        },
    },
};

DEFINE_TYPES(pvrdma_types)
