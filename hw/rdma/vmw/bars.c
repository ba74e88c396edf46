/*
 * The BARs of the registers and the doorbells
 *
 * Firmware gives an empty hot-plug bridge 2 MiB of ordinary address space and 2
 * MiB of prefetchable. The doorbells alone are that large, so a device that is
 * plugged in behind a bridge has its doorbells in a prefetchable BAR. Linux
 * puts only a 64-bit BAR in prefetchable space. Everywhere else the BAR is an
 * ordinary 32-bit BAR, which firmware keeps within the reach of a 32-bit guest.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "hw/pci/pci_bus.h"
#include "hw/rdma/compat.h"
#include "pvrdma.h"

#define UAR_BYTES       (PVRDMA_CONTEXTS * PVRDMA_PAGE_SIZE)
#define UAR_REGISTER    PCI_BASE_ADDRESS_2
#define UAR_WIDE        (PCI_BASE_ADDRESS_MEM_TYPE_64 | \
                         PCI_BASE_ADDRESS_MEM_PREFETCH)

void pvrdma_bars_init(PvrdmaState *s)
{
    PCIDevice *pci = &s->parent_obj;
    bool wide = DEVICE(s)->hotplugged && !pci_bus_is_root(pci_get_bus(pci));

    memory_region_init_io(&s->regs, OBJECT(s), &pvrdma_regs_ops, s,
                          "pvrdma-regs", PVRDMA_PAGE_SIZE);
    pci_register_bar(pci, PVRDMA_BAR_REGS, PCI_BASE_ADDRESS_SPACE_MEMORY,
                     &s->regs);
    memory_region_init_io(&s->uar, OBJECT(s), &pvrdma_uar_ops, &s->rdma,
                          "pvrdma-uar", UAR_BYTES);
    memory_region_enable_lockless_io(&s->uar);
    pci_register_bar(pci, PVRDMA_BAR_UAR,
                     wide ? UAR_WIDE : PCI_BASE_ADDRESS_SPACE_MEMORY, &s->uar);
}

/*
 * The two ends of a migration need not agree on whether the device was hot
 * plugged. The guest must keep the BAR that it has, so take the stream's type.
 */
void pvrdma_bars_before_load(PvrdmaState *s)
{
    PCIDevice *pci = &s->parent_obj;

    pci_set_quad(pci->cmask + UAR_REGISTER, UINT32_MAX & ~UAR_WIDE);
}

void pvrdma_bars_after_load(PvrdmaState *s)
{
    PCIDevice *pci = &s->parent_obj;
    uint8_t type = pci->config[UAR_REGISTER] & UAR_WIDE;
    uint64_t address_bits = -(uint64_t)UAR_BYTES;

    if (!(type & PCI_BASE_ADDRESS_MEM_TYPE_64)) {
        address_bits &= UINT32_MAX;
    }
    pci->io_regions[PVRDMA_BAR_UAR].type = type;
    pci_set_quad(pci->wmask + UAR_REGISTER, address_bits);
    /* Writing the BAR makes QEMU map it again, by its new type. */
    pci_default_write_config(pci, UAR_REGISTER,
                             pci_get_long(pci->config + UAR_REGISTER), 4);
}
