/*
 * Where the guest's RAM is, for a DMA address
 *
 * QEMU's translation is slow, so we cache all of RAM as spans, and rebuild the
 * spans whenever the memory map changes. RAM behind an IOMMU is never cached,
 * since the guest changes IOMMU mappings without changing the memory map.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "hw/rdma/trace.h"
#include "qemu/rcu.h"
#include "internal.h"

static const MemTxAttrs ram_only = { .memory = true };

static bool rdma_is_ram(MemoryRegion *region, bool is_write)
{
    return memory_region_is_ram(region) &&
           !memory_region_is_ram_device(region) &&
           !(is_write && memory_region_is_rom(region));
}

RdmaRam rdma_ram_translate(RdmaDevice *dev, dma_addr_t addr, uint64_t len,
                           bool is_write)
{
    MemoryRegion *region;
    hwaddr offset;

    if (!dev->as) {
        return (RdmaRam) {};
    }
    RCU_READ_LOCK_GUARD();
    region = address_space_translate(dev->as, addr, &offset, &len, is_write,
                                     ram_only);
    if (!rdma_is_ram(region, is_write)) {
        trace_rdma_dma_fault(addr, len, is_write);
        return (RdmaRam) {};
    }
    return (RdmaRam) {
        (uint8_t *)memory_region_get_ram_ptr(region) + offset, len,
    };
}

/* Unmapping is how QEMU lets a device tell migration and TCG of a write. */
void rdma_translated_ram_written(RdmaDevice *dev, void *hva, uint64_t len)
{
    ram_addr_t offset;

    memory_region_ref(memory_region_from_host(hva, &offset));
    address_space_unmap(dev->as, hva, len, true, len);
}

static bool rdma_ram_note_range(Int128 start, Int128 len,
                                const MemoryRegion *found, hwaddr offset,
                                void *opaque)
{
    MemoryRegion *region = (MemoryRegion *)found;
    RdmaDevice *dev = opaque;
    RdmaRamSpan span = { .start = int128_get64(start) };

    if (rdma_is_ram(region, true)) {
        address_space_cache_init(&span.cache, dev->as, span.start,
                                 int128_get64(len), true);
        g_array_append_val(dev->ram.spans, span);
    }
    if (memory_region_get_iommu(region)) {
        dev->ram.is_behind_iommu = true;
    }
    return false;
}

/* The largest spans come first, since most accesses are to them. */
static int rdma_span_compare(const void *a, const void *b)
{
    const RdmaRamSpan *one = a, *other = b;

    if (one->cache.len == other->cache.len) {
        return 0;
    }
    return one->cache.len > other->cache.len ? -1 : 1;
}

static void rdma_span_clear(void *span)
{
    address_space_cache_destroy(&((RdmaRamSpan *)span)->cache);
}

/* What the device has mapped may no longer be within its reach. */
static void rdma_ram_forget_spans(RdmaDevice *dev)
{
    rdma_mem_release(dev, NULL);
    g_array_set_size(dev->ram.spans, 0);
    dev->ram.is_behind_iommu = false;
}

static void rdma_ram_map_changed(MemoryListener *listener)
{
    RdmaDevice *dev = container_of(listener, RdmaDevice, ram.listener);

    RCU_READ_LOCK_GUARD();
    rdma_ram_forget_spans(dev);
    flatview_for_each_range(address_space_to_flatview(dev->as),
                            rdma_ram_note_range, dev);
    g_array_sort(dev->ram.spans, rdma_span_compare);
}

void rdma_ram_init(RdmaDevice *dev)
{
    dev->ram.spans = g_array_new(false, false, sizeof(RdmaRamSpan));
    g_array_set_clear_func(dev->ram.spans, rdma_span_clear);
    dev->ram.listener = (MemoryListener) {
        .name = "rdma",
        .commit = rdma_ram_map_changed,
    };
    memory_listener_register(&dev->ram.listener, dev->as);
}

void rdma_ram_detach(RdmaDevice *dev)
{
    memory_listener_unregister(&dev->ram.listener);
    rdma_ram_forget_spans(dev);
    dev->as = NULL;
}

void rdma_ram_finalize(RdmaDevice *dev)
{
    assert(notifier_list_empty(&dev->ram.on_release));
    g_array_unref(dev->ram.spans);
}
