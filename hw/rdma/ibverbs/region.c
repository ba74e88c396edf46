/*
 * Guest RAM as host MRs
 *
 * A host MR covers a range of our address space, so scattered guest pages are
 * first mapped side by side. Such a mapping needs shared RAM.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/iov.h"
#include "system/tcg.h"
#include "adapter.h"

/* One in this many of the process's mappings is left for the rest of QEMU. */
#define MAPPINGS_RESERVE 8

/* Counted over all devices, since the limit is the process's. */
static unsigned alias_mappings;

const char *hca_ram_why_unusable(MemoryRegion *ram)
{
    if (!qemu_ram_is_shared(ram->ram_block)) {
        return "is not shared";
    }
    if (qemu_ram_pagesize(ram->ram_block) != HCA_PAGE_BYTES) {
        return "has pages larger than 4 KiB";
    }
    return NULL;
}

static HcaRegion *hca_region_alloc(void)
{
    HcaRegion *region = g_new0(HcaRegion, 1);

    region->ram = g_ptr_array_new_with_free_func(
        (GDestroyNotify)memory_region_unref);
    return region;
}

/*
 * TCG keeps its translation of code until it is told of a write, and we do not
 * see a peer's WRITEs. So the translations of a region's pages go when the
 * region is registered, and again when it is deregistered.
 */
static void hca_region_drop_code(HcaRegion *region)
{
    GArray *runs = region->code_runs;

    for (unsigned i = 0; runs && i < runs->len && region->dev->as; i++) {
        struct iovec *run = &g_array_index(runs, struct iovec, i);

        rdma_translated_ram_written(region->dev, run->iov_base, run->iov_len);
    }
}

/* The slow part of freeing, which touches nothing of QEMU's. */
static void hca_region_unpin(HcaRegion *region)
{
    if (region->mr) {
        ibv_dereg_mr(g_steal_pointer(&region->mr));
    }
    if (region->alias) {
        munmap(g_steal_pointer(&region->alias), region->alias_bytes);
    }
}

void hca_region_free(void *opaque)
{
    HcaRegion *region = opaque;

    if (!region) {
        return;
    }
    hca_region_unpin(region);
    hca_region_drop_code(region);
    g_clear_pointer(&region->code_runs, g_array_unref);
    alias_mappings -= region->mappings;
    g_ptr_array_unref(region->ram);
    g_free(region);
}

/* For a region that no turn can find any more */
void hca_region_free_unlocked(RdmaDevice *dev, HcaRegion *region)
{
    bool unlocked = rdma_unlock(dev);

    hca_region_unpin(region);
    rdma_relock(dev, unlocked);
    hca_region_free(region);
}

static void hca_region_hold(HcaRegion *region, MemoryRegion *ram)
{
    if (!g_ptr_array_find(region->ram, ram, NULL)) {
        memory_region_ref(ram);
        g_ptr_array_add(region->ram, ram);
    }
}

static bool hca_region_register(Hca *h, HcaRegion *region,
                                struct ibv_pd *pd, void *hva,
                                uint64_t length, unsigned access,
                                Error **errp)
{
    bool unlocked = rdma_unlock(h->backend.dev);
    int error;

    region->mr = ibv_reg_mr_iova2(pd, hva, length, region->iova, access);
    error = errno;
    rdma_relock(h->backend.dev, unlocked);
    if (!region->mr) {
        hca_refused(h, error, "register guest memory", errp);
        return false;
    }
    trace_verbs_register(region->mr->lkey, region->iova, length,
                         region->mappings);
    return true;
}

/* An MR that grants nothing, but holds a key that no other MR can have. */
HcaRegion *hca_region_without_access(Hca *h, Error **errp)
{
    static uint8_t nothing QEMU_ALIGNED(HCA_PAGE_BYTES);
    HcaRegion *region = hca_region_alloc();

    if (!hca_region_register(h, region, h->kernel_pd, &nothing,
                             sizeof(nothing), 0, errp)) {
        hca_region_free(region);
        return NULL;
    }
    return region;
}

static unsigned hca_mapping_limit(void)
{
    static unsigned limit;
    g_autofree char *text = NULL;

    if (!limit) {
        limit = UINT16_MAX;
        if (g_file_get_contents("/proc/sys/vm/max_map_count", &text, NULL,
                                NULL)) {
            limit = atoi(text);
        }
    }
    return limit;
}

/*
 * The runs of whole pages, in our address space, that the guest's region lies
 * in. Our region holds their RAM from here on.
 */
static GArray *hca_find_runs(RdmaDevice *dev, HcaRegion *region,
                             const RdmaRegion *guest)
{
    g_autoptr(GArray) runs = g_array_new(false, false, sizeof(struct iovec));
    const RdmaMr mr = { .type = RDMA_MR_USER, .region = *guest };
    uint64_t addr = ROUND_DOWN(guest->iova, HCA_PAGE_BYTES);
    uint64_t left = ROUND_UP(guest->iova - addr + guest->length,
                             HCA_PAGE_BYTES);

    while (left) {
        uint64_t len = left;
        dma_addr_t dma = rdma_mr_translate(&mr, addr, &len);
        struct iovec run = { rdma_dma_map(dev, dma, &len, true), 0 };
        ram_addr_t offset;

        if (!run.iov_base ||
            !QEMU_PTR_IS_ALIGNED(run.iov_base, HCA_PAGE_BYTES) ||
            !QEMU_IS_ALIGNED(len, HCA_PAGE_BYTES)) {
            return NULL;
        }
        hca_region_hold(region, memory_region_from_host(run.iov_base,
                                                        &offset));
        run.iov_len = len;
        g_array_append_val(runs, run);
        addr += len;
        left -= len;
        rdma_share_lock(dev, 1);
    }
    return g_steal_pointer(&runs);
}

static bool hca_region_check_alias(Hca *h, HcaRegion *region,
                                   unsigned mappings, Error **errp)
{
    unsigned limit = hca_mapping_limit();

    if (alias_mappings + mappings > limit - limit / MAPPINGS_RESERVE) {
        error_setg(errp, "the host's limit of mappings is reached");
        hca_warn(h, "mappings", "the guest's scattered pages need %u "
                 "mappings: raise sysctl vm.max_map_count above its %u",
                 alias_mappings + mappings, limit);
        return false;
    }
    for (unsigned i = 0; i < region->ram->len; i++) {
        const char *reason = hca_ram_why_unusable(region->ram->pdata[i]);

        if (reason) {
            error_setg(errp, "a page is in RAM that %s", reason);
            hca_warn(h, "ram", "some guest RAM %s", reason);
            return false;
        }
    }
    return true;
}

/* Returns 0 or an errno, and touches nothing of QEMU's. */
static int hca_region_map_runs(HcaRegion *region, const struct iovec *runs)
{
    void *at;

    region->alias_bytes = iov_size(runs, region->mappings);
    at = mmap(NULL, region->alias_bytes, PROT_NONE,
              MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (at == MAP_FAILED) {
        return errno;
    }
    region->alias = at;
    for (unsigned i = 0; i < region->mappings; i++) {
        /* With an old size of 0, this maps shared pages once more. */
        if (mremap(runs[i].iov_base, 0, runs[i].iov_len,
                   MREMAP_MAYMOVE | MREMAP_FIXED, at) == MAP_FAILED) {
            return errno;
        }
        at += runs[i].iov_len;
    }
    return 0;
}

static void *hca_region_alias(Hca *h, HcaRegion *region, GArray *runs,
                              Error **errp)
{
    bool unlocked;
    int error;

    if (!hca_region_check_alias(h, region, runs->len, errp)) {
        return NULL;
    }
    region->mappings = runs->len;
    alias_mappings += runs->len;

    unlocked = rdma_unlock(h->backend.dev);
    error = hca_region_map_runs(region, (struct iovec *)runs->data);
    rdma_relock(h->backend.dev, unlocked);
    if (error) {
        hca_refused(h, error, "map guest memory", errp);
        return NULL;
    }
    return region->alias;
}

/* The guest's region is not empty. */
HcaRegion *hca_region_new(Hca *h, struct ibv_pd *pd,
                          const RdmaRegion *guest, unsigned access,
                          Error **errp)
{
    HcaRegion *region = hca_region_alloc();
    g_autoptr(GArray) runs = hca_find_runs(h->backend.dev, region, guest);
    void *hva = NULL;

    region->iova = guest->iova;
    if (!runs) {
        error_setg(errp, "a page is not in RAM");
    } else if (runs->len == 1) {
        hva = g_array_index(runs, struct iovec, 0).iov_base;
    } else {
        hva = hca_region_alias(h, region, runs, errp);
    }
    if (!hva || !hca_region_register(h, region, pd,
                                     hva + guest->iova % HCA_PAGE_BYTES,
                                     guest->length, access, errp)) {
        hca_region_free_unlocked(h->backend.dev, region);
        return NULL;
    }
    if (tcg_enabled() && access & IBV_ACCESS_LOCAL_WRITE) {
        region->dev = h->backend.dev;
        region->code_runs = g_steal_pointer(&runs);
        hca_region_drop_code(region);
    }
    return region;
}

/* A local-only MR for the guest's kernel, whose iovas are hvas. */
HcaRegion *hca_region_of_ram(Hca *h, MemoryRegion *ram, Error **errp)
{
    HcaRegion *region = hca_region_alloc();
    void *hva = memory_region_get_ram_ptr(ram);

    region->iova = (uintptr_t)hva;
    hca_region_hold(region, ram);
    if (!hca_region_register(h, region, h->kernel_pd, hva,
                             memory_region_size(ram), IBV_ACCESS_LOCAL_WRITE,
                             errp)) {
        hca_region_free(region);
        return NULL;
    }
    return region;
}
