/*
 * The guest's RAM as a whole: whether the adapter can use it, and pinning it
 *
 * The guest's kernel can name any of its RAM through the DMA MR. Pinning all
 * RAM takes seconds, so pinning is done when the kernel creates its first QP on
 * the host, and never in a doorbell.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "hw/mem/memory-device.h"
#include "system/hostmem.h"
#include "adapter.h"

static int hca_collect_ram(Object *obj, void *all)
{
    HostMemoryBackend *memory = (HostMemoryBackend *)
        object_dynamic_cast(obj, TYPE_MEMORY_BACKEND);

    if (memory && host_memory_backend_is_mapped(memory)) {
        MemoryRegion *ram = host_memory_backend_get_memory(memory);

        memory_region_ref(ram);
        g_ptr_array_add(all, ram);
    }
    return 0;
}

/* The MemoryRegion of each HostMemoryBackend that the machine uses */
static GPtrArray *hca_guest_ram(void)
{
    GPtrArray *all = g_ptr_array_new_with_free_func(
        (GDestroyNotify)memory_region_unref);

    object_child_foreach(object_get_objects_root(), hca_collect_ram, all);
    return all;
}

/* Since 6.5, Linux does not pin a file's pages if it may write them back. */
static bool hca_host_can_pin(Hca *h, MemoryRegion *ram)
{
    struct ibv_mr *mr = ibv_reg_mr(h->kernel_pd, memory_region_get_ram_ptr(ram),
                                   HCA_PAGE_BYTES, IBV_ACCESS_LOCAL_WRITE);

    if (!mr) {
        /* The memlock limit gets a message of its own, when it is reached. */
        return errno == ENOMEM;
    }
    ibv_dereg_mr(mr);
    return true;
}

/*
 * Only main memory must be pinnable. A guest can do without DMA to other RAM,
 * such as pmem.
 */
static bool hca_is_main_memory(MemoryRegion *ram)
{
    return ram == current_machine->ram ||
           ram->container == current_machine->ram;
}

static bool hca_ram_check(Hca *h, Error **errp)
{
    g_autoptr(GPtrArray) all = hca_guest_ram();

    for (unsigned i = 0; i < all->len; i++) {
        MemoryRegion *ram = all->pdata[i];
        const char *reason = hca_ram_why_unusable(ram);

        if (qemu_real_host_page_size() != HCA_PAGE_BYTES) {
            error_setg(errp, "ibdev needs a host with pages of 4 KiB");
            return false;
        }
        if (!reason && hca_is_main_memory(ram) &&
            !hca_host_can_pin(h, ram)) {
            reason = "the host will not pin, as with a file on a disk";
        }
        if (reason) {
            error_setg(errp, "ibdev cannot use guest RAM '%s', which %s: add "
                       "-object memory-backend-memfd,id=ram,size=SIZE -machine "
                       "memory-backend=ram",
                       object_get_canonical_path_component(ram->owner),
                       reason);
            return false;
        }
    }
    return true;
}

static HcaRegion *hca_pinned_ram_at(Hca *h, void *hva)
{
    for (unsigned i = 0; i < h->all_ram->len; i++) {
        HcaRegion *region = h->all_ram->pdata[i];

        if ((size_t)(hva - region->mr->addr) < region->mr->length) {
            return region;
        }
    }
    return NULL;
}

static HcaRegion *hca_ram_pin_one(Hca *h, MemoryRegion *ram)
{
    HcaRegion *region = hca_region_of_ram(h, ram, NULL);

    if (region) {
        g_ptr_array_add(h->all_ram, region);
    }
    return region;
}

/* A region's reference would keep unplugged RAM allocated. */
static void hca_ram_unpin_unplugged(Hca *h, Object *leaving)
{
    for (int i = h->all_ram->len - 1; i >= 0; i--) {
        HcaRegion *region = h->all_ram->pdata[i];
        Object *owner = memory_region_owner(region->ram->pdata[0]);
        HostMemoryBackend *memory = (HostMemoryBackend *)
            object_dynamic_cast(owner, TYPE_MEMORY_BACKEND);

        if (memory ? !host_memory_backend_is_mapped(memory)
                   : leaving && owner == leaving) {
            g_ptr_array_remove_index(h->all_ram, i);
        }
    }
}

/* The operator is told of a failure, and the guest when it uses that RAM. */
void hca_ram_pin(Hca *h)
{
    g_autoptr(GPtrArray) all = hca_guest_ram();

    for (unsigned i = 0; i < all->len; i++) {
        MemoryRegion *ram = all->pdata[i];

        if (!memory_region_is_rom(ram) &&
            !hca_pinned_ram_at(h, memory_region_get_ram_ptr(ram))) {
            hca_ram_pin_one(h, ram);
        }
    }
    /* A DIMM can have gone while the host was pinning it. */
    hca_ram_unpin_unplugged(h, NULL);
}

void hca_ram_unpin(RdmaBackend *backend)
{
    GPtrArray *all_ram = hca_of(backend->dev)->all_ram;

    while (all_ram->len) {
        hca_region_free_unlocked(backend->dev,
                                 g_ptr_array_steal_index(all_ram, 0));
    }
}

/* It is too late to refuse a DIMM that is plugged after this device. */
static void hca_device_realized(DeviceListener *listener, DeviceState *qdev)
{
    Hca *h = container_of(listener, Hca, ram_listener);
    Error *err = NULL;

    if (h->dead || !object_dynamic_cast(OBJECT(qdev), TYPE_MEMORY_DEVICE)) {
        return;
    }
    if (!hca_ram_check(h, &err)) {
        warn_report_err(err);
    }
    if (h->all_ram->len) {
        hca_ram_pin(h);
    }
}

static void hca_device_unrealized(DeviceListener *listener, DeviceState *qdev)
{
    hca_ram_unpin_unplugged(container_of(listener, Hca, ram_listener),
                            OBJECT(qdev));
}

bool hca_ram_init(Hca *h, Error **errp)
{
    if (!hca_ram_check(h, errp)) {
        return false;
    }
    h->ram_listener.realize = hca_device_realized;
    h->ram_listener.unrealize = hca_device_unrealized;
    device_listener_register(&h->ram_listener);
    return true;
}

void hca_ram_finalize(Hca *h)
{
    if (h->ram_listener.realize) {
        device_listener_unregister(&h->ram_listener);
    }
}

/*
 * The MR for the RAM at a DMA address. Shortens *len to what is contiguous, and
 * gives the address in that MR's terms.
 */
HcaRegion *hca_ram_at(Hca *h, dma_addr_t addr, uint64_t *len,
                      uint64_t *iova)
{
    RdmaDevice *dev = h->backend.dev;
    void *hva = rdma_dma_map(dev, addr, len, true);
    HcaRegion *region;
    ram_addr_t offset;

    if (!hva) {
        return NULL;
    }
    *iova = (uintptr_t)hva;
    region = hca_pinned_ram_at(h, hva);
    /*
     * RAM that is not pinned yet is small, such as a display's memory. Our
     * caller is in the middle of a queue, so no other turn may run meanwhile.
     */
    if (!region) {
        enum RdmaActivity before = rdma_lock_keep(dev);

        region = hca_ram_pin_one(h, memory_region_from_host(hva, &offset));
        rdma_lock_keep_end(dev, before);
    }
    return region;
}
