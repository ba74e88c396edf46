/*
 * The guest's RAM as a whole: whether the adapter can use it, and pinning it
 *
 * The guest's kernel can name any of its RAM through the DMA MR. Pinning that
 * takes seconds, so it is done when the kernel creates its first QP on the
 * host, and never in a doorbell.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "hw/mem/memory-device.h"
#include "system/hostmem.h"
#include "adapter.h"

static int verbs_collect_ram(Object *obj, void *all)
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

/* The MemoryRegion of each memory backend that the machine uses */
static GPtrArray *verbs_guest_ram(void)
{
    GPtrArray *all = g_ptr_array_new_with_free_func(
        (GDestroyNotify)memory_region_unref);

    object_child_foreach(object_get_objects_root(), verbs_collect_ram, all);
    return all;
}

/* Since 6.5, Linux does not pin a file's pages if it may write them back. */
static bool verbs_host_can_pin(Verbs *v, MemoryRegion *ram)
{
    struct ibv_mr *mr = ibv_reg_mr(v->kernel_pd, memory_region_get_ram_ptr(ram),
                                   VERBS_PAGE_BYTES, IBV_ACCESS_LOCAL_WRITE);

    if (!mr) {
        /* The memlock limit gets a message of its own, when it is reached. */
        return errno == ENOMEM;
    }
    ibv_dereg_mr(mr);
    return true;
}

/*
 * Only main memory must be pinnable. A guest can do without DMA to the rest,
 * such as pmem.
 */
static bool verbs_is_main_memory(MemoryRegion *ram)
{
    return ram == current_machine->ram ||
           ram->container == current_machine->ram;
}

static bool verbs_ram_check(Verbs *v, Error **errp)
{
    g_autoptr(GPtrArray) all = verbs_guest_ram();

    for (unsigned i = 0; i < all->len; i++) {
        MemoryRegion *ram = all->pdata[i];
        const char *reason = verbs_ram_why_unusable(ram);

        if (qemu_real_host_page_size() != VERBS_PAGE_BYTES) {
            error_setg(errp, "ibdev needs a host with pages of 4 KiB");
            return false;
        }
        if (!reason && verbs_is_main_memory(ram) &&
            !verbs_host_can_pin(v, ram)) {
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

static VerbsRegion *verbs_pinned_ram_at(Verbs *v, void *host)
{
    for (unsigned i = 0; i < v->all_ram->len; i++) {
        VerbsRegion *region = v->all_ram->pdata[i];

        if ((size_t)(host - region->mr->addr) < region->mr->length) {
            return region;
        }
    }
    return NULL;
}

static VerbsRegion *verbs_ram_pin_one(Verbs *v, MemoryRegion *ram)
{
    VerbsRegion *region = verbs_region_of_ram(v, ram, NULL);

    if (region) {
        g_ptr_array_add(v->all_ram, region);
    }
    return region;
}

/* The region holds its RAM, which would stay allocated for as long. */
static void verbs_ram_unpin_unplugged(Verbs *v, Object *leaving)
{
    for (int i = v->all_ram->len - 1; i >= 0; i--) {
        VerbsRegion *region = v->all_ram->pdata[i];
        Object *owner = memory_region_owner(region->ram->pdata[0]);
        HostMemoryBackend *memory = (HostMemoryBackend *)
            object_dynamic_cast(owner, TYPE_MEMORY_BACKEND);

        if (memory ? !host_memory_backend_is_mapped(memory)
                   : leaving && owner == leaving) {
            g_ptr_array_remove_index(v->all_ram, i);
        }
    }
}

/* The operator is told of a failure, and the guest when it uses that RAM. */
void verbs_ram_pin(Verbs *v)
{
    g_autoptr(GPtrArray) all = verbs_guest_ram();

    for (unsigned i = 0; i < all->len; i++) {
        MemoryRegion *ram = all->pdata[i];

        if (!memory_region_is_rom(ram) &&
            !verbs_pinned_ram_at(v, memory_region_get_ram_ptr(ram))) {
            verbs_ram_pin_one(v, ram);
        }
    }
    /* A DIMM can have gone while the host was pinning it. */
    verbs_ram_unpin_unplugged(v, NULL);
}

void verbs_ram_unpin(RdmaBackend *backend)
{
    GPtrArray *all_ram = verbs_of(backend->dev)->all_ram;

    while (all_ram->len) {
        verbs_region_free_unlocked(backend->dev,
                                   g_ptr_array_steal_index(all_ram, 0));
    }
}

/* It is too late to refuse a DIMM that comes after us. */
static void verbs_device_realized(DeviceListener *listener, DeviceState *qdev)
{
    Verbs *v = container_of(listener, Verbs, ram_listener);
    Error *err = NULL;

    if (v->dead || !object_dynamic_cast(OBJECT(qdev), TYPE_MEMORY_DEVICE)) {
        return;
    }
    if (!verbs_ram_check(v, &err)) {
        warn_report_err(err);
    }
    if (v->all_ram->len) {
        verbs_ram_pin(v);
    }
}

static void verbs_device_unrealized(DeviceListener *listener, DeviceState *qdev)
{
    verbs_ram_unpin_unplugged(container_of(listener, Verbs, ram_listener),
                              OBJECT(qdev));
}

bool verbs_ram_init(Verbs *v, Error **errp)
{
    if (!verbs_ram_check(v, errp)) {
        return false;
    }
    v->ram_listener.realize = verbs_device_realized;
    v->ram_listener.unrealize = verbs_device_unrealized;
    device_listener_register(&v->ram_listener);
    return true;
}

void verbs_ram_finalize(Verbs *v)
{
    if (v->ram_listener.realize) {
        device_listener_unregister(&v->ram_listener);
    }
}

/*
 * The MR for the RAM at a DMA address. Shortens *len to what is contiguous, and
 * gives the address in that MR's terms.
 */
VerbsRegion *verbs_ram_at(Verbs *v, dma_addr_t addr, uint64_t *len,
                          uint64_t *iova)
{
    RdmaDevice *dev = v->backend.dev;
    void *host = rdma_dma_map(dev, addr, len, true);
    VerbsRegion *region;
    ram_addr_t offset;

    if (!host) {
        return NULL;
    }
    *iova = (uintptr_t)host;
    region = verbs_pinned_ram_at(v, host);
    /*
     * RAM that is not pinned yet is small, such as a display's memory. Our
     * caller is in the middle of a queue, so no other turn may run meanwhile.
     */
    if (!region) {
        bool may_unlock = dev->may_unlock;

        dev->may_unlock = false;
        region = verbs_ram_pin_one(v, memory_region_from_host(host, &offset));
        dev->may_unlock = may_unlock;
    }
    return region;
}
