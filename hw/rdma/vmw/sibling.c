/*
 * Function 0: the vmxnet3 whose addresses and netdev the device shares
 *
 * It is looked up each time, as it can come after us and go before us.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "hw/pci/pci_bus.h"
#include "pvrdma.h"
#include "hw/net/vmxnet3_defs.h"

#define DEFAULT_MTU 1500

static VMXNET3State *pvrdma_sibling(PvrdmaState *s)
{
    PCIDevice *pci = &s->parent_obj;
    PCIDevice *first = pci_get_bus(pci)->devices[PCI_DEVFN(PCI_SLOT(pci->devfn),
                                                           0)];

    /* Not a dynamic cast, which would cost every packet a search. */
    return first && OBJECT(first)->class == s->sibling_class &&
           first->qdev.realized ? (VMXNET3State *)first : NULL;
}

void pvrdma_sibling_init(PvrdmaState *s)
{
    s->sibling_class = object_class_by_name(TYPE_VMXNET3);
}

bool pvrdma_sibling_check(PvrdmaState *s, Error **errp)
{
    unsigned slot = PCI_SLOT(s->parent_obj.devfn);

    if (!pvrdma_sibling(s)) {
        error_setg(errp, "function 0 of the slot must be a vmxnet3: use "
                   "-device vmxnet3,netdev=ID,addr=%x.0,multifunction=on "
                   "and then -device pvrdma,addr=%x.1", slot, slot);
        return false;
    }
    return true;
}

bool pvrdma_sibling_nic(RdmaDevice *dev, RdmaNic *nic)
{
    VMXNET3State *sibling = pvrdma_sibling(pvrdma_of(dev));

    if (!sibling) {
        return false;
    }
    *nic = (RdmaNic) {
        .nc = qemu_get_queue(sibling->nic),
        .mac = sibling->conf.macaddr,
        .configured_mac = sibling->perm_mac,
        .mtu = sibling->mtu ?: DEFAULT_MTU,
    };
    return true;
}

MACAddr pvrdma_sibling_mac(PvrdmaState *s)
{
    RdmaNic nic = {};

    pvrdma_sibling_nic(&s->rdma, &nic);
    return nic.configured_mac;
}
