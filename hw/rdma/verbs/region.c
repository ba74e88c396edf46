/*
 * Guest RAM as host MRs
 *
 * A host MR covers a range of our address space, so scattered guest pages are
 * first mapped side by side. That takes RAM which is shared.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qemu/iov.h"
#include "qemu/rcu.h"
#include "system/hostmem.h"
#include "adapter.h"

#define MAX_RAM_PIECES  256
#define GUEST_PAGE_BYTES (4 * KiB)

/* Leave the rest of QEMU this share of the process's mappings. */
#define MAPPINGS_RESERVE 8

/* Of all devices, since the limit is the process's */
static unsigned alias_mappings;

static const char *verbs_ram_objection(MemoryRegion *ram)
{
    if (!qemu_ram_is_shared(ram->ram_block)) {
        return "is not shared";
    }
    if (qemu_ram_pagesize(ram->ram_block) != GUEST_PAGE_BYTES) {
        return "has pages larger than 4 KiB";
    }
    return NULL;
}

static int verbs_check_backend(Object *obj, void *errp)
{
    HostMemoryBackend *memory = (HostMemoryBackend *)
        object_dynamic_cast(obj, TYPE_MEMORY_BACKEND);
    const char *objection = memory && host_memory_backend_is_mapped(memory)
        ? verbs_ram_objection(host_memory_backend_get_memory(memory)) : NULL;

    if (objection) {
        error_setg(errp, "ibdev cannot use guest RAM '%s', which %s: add "
                   "-object memory-backend-memfd,id=ram,size=SIZE -machine "
                   "memory-backend=ram",
                   object_get_canonical_path_component(obj), objection);
    }
    return !!objection;
}

bool verbs_ram_check(Verbs *v, Error **errp)
{
    return !object_child_foreach(object_get_objects_root(), verbs_check_backend,
                                 errp);
}

static VerbsRegion *verbs_region_alloc(void)
{
    VerbsRegion *region = g_new0(VerbsRegion, 1);

    region->ram = g_ptr_array_new_with_free_func(
        (GDestroyNotify)memory_region_unref);
    return region;
}

void verbs_region_free(void *opaque)
{
    VerbsRegion *region = opaque;

    if (!region) {
        return;
    }
    if (region->mr) {
        ibv_dereg_mr(region->mr);
    }
    if (region->alias) {
        munmap(region->alias, region->alias_bytes);
        alias_mappings -= region->mappings;
    }
    g_ptr_array_unref(region->ram);
    g_free(region);
}

static MemoryRegion *verbs_region_hold(VerbsRegion *region, void *host)
{
    ram_addr_t offset;
    MemoryRegion *ram = memory_region_from_host(host, &offset);

    if (!g_ptr_array_find(region->ram, ram, NULL)) {
        memory_region_ref(ram);
        g_ptr_array_add(region->ram, ram);
    }
    return ram;
}

static bool verbs_region_register(Verbs *v, VerbsRegion *region,
                                  struct ibv_pd *pd, void *host,
                                  uint64_t length, unsigned access,
                                  Error **errp)
{
    region->mr = ibv_reg_mr_iova2(pd, host, length, region->iova, access);
    if (!region->mr) {
        verbs_refused(v, errno, "register guest memory", errp);
        return false;
    }
    trace_verbs_register(region->mr->lkey, region->iova, length,
                         region->mappings);
    return true;
}

/* An MR that grants nothing, but holds a key that no other can have. */
VerbsRegion *verbs_region_barred(Verbs *v, Error **errp)
{
    static uint8_t nothing QEMU_ALIGNED(GUEST_PAGE_BYTES);
    VerbsRegion *region = verbs_region_alloc();

    if (!verbs_region_register(v, region, v->kernel_pd, &nothing,
                               sizeof(nothing), 0, errp)) {
        verbs_region_free(region);
        return NULL;
    }
    return region;
}

static unsigned verbs_mapping_limit(void)
{
    static unsigned limit;
    g_autofree char *text = NULL;

    if (!limit) {
        limit = g_file_get_contents("/proc/sys/vm/max_map_count", &text, NULL,
                                    NULL) ? atoi(text) : UINT16_MAX;
    }
    return limit;
}

/* The runs of whole pages, in our address space, that the region lies in */
static GArray *verbs_find_runs(RdmaDevice *dev, const RdmaRegion *guest)
{
    g_autoptr(GArray) runs = g_array_new(false, false, sizeof(struct iovec));
    const RdmaMr mr = { .type = RDMA_MR_USER, .region = *guest };
    uint64_t addr = ROUND_DOWN(guest->iova, GUEST_PAGE_BYTES);
    uint64_t left = ROUND_UP(guest->iova - addr + guest->length,
                             GUEST_PAGE_BYTES);

    while (left) {
        uint64_t len = left;
        dma_addr_t dma = rdma_mr_translate(&mr, addr, &len);
        struct iovec run = { rdma_dma_map(dev, dma, &len, true), 0 };

        if (!run.iov_base || ((uintptr_t)run.iov_base | len) %
                             GUEST_PAGE_BYTES) {
            return NULL;
        }
        run.iov_len = len;
        g_array_append_val(runs, run);
        addr += len;
        left -= len;
    }
    return g_steal_pointer(&runs);
}

static void *verbs_region_alias(Verbs *v, VerbsRegion *region, GArray *runs,
                                Error **errp)
{
    struct iovec *run = &g_array_index(runs, struct iovec, 0);
    unsigned limit = verbs_mapping_limit();
    void *at;

    if (alias_mappings + runs->len > limit - limit / MAPPINGS_RESERVE) {
        error_setg(errp, "the host's limit of mappings is reached");
        verbs_warn(v, "mappings", "the guest's scattered pages need %u "
                   "mappings: raise sysctl vm.max_map_count above its %u",
                   alias_mappings + runs->len, limit);
        return NULL;
    }
    region->alias_bytes = iov_size(run, runs->len);
    at = mmap(NULL, region->alias_bytes, PROT_NONE,
              MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (at == MAP_FAILED) {
        verbs_refused(v, errno, "map guest memory", errp);
        return NULL;
    }
    region->alias = at;
    region->mappings = runs->len;
    alias_mappings += runs->len;

    for (unsigned i = 0; i < runs->len; at += run[i++].iov_len) {
        const char *objection =
            verbs_ram_objection(verbs_region_hold(region, run[i].iov_base));

        if (objection) {
            error_setg(errp, "a page is in RAM that %s", objection);
            verbs_warn(v, "ram", "some guest RAM %s", objection);
            return NULL;
        }
        /* With an old size of 0, this maps shared pages once more. */
        if (mremap(run[i].iov_base, 0, run[i].iov_len,
                   MREMAP_MAYMOVE | MREMAP_FIXED, at) == MAP_FAILED) {
            verbs_refused(v, errno, "map guest memory", errp);
            return NULL;
        }
    }
    return region->alias;
}

/* The guest's region is not empty. */
VerbsRegion *verbs_region_new(Verbs *v, struct ibv_pd *pd,
                              const RdmaRegion *guest, unsigned access,
                              Error **errp)
{
    g_autoptr(GArray) runs = verbs_find_runs(v->backend.dev, guest);
    VerbsRegion *region;
    void *host;

    if (!runs) {
        error_setg(errp, "a page is not in RAM");
        return NULL;
    }
    region = verbs_region_alloc();
    region->iova = guest->iova;
    host = g_array_index(runs, struct iovec, 0).iov_base;
    verbs_region_hold(region, host);
    if (runs->len > 1) {
        host = verbs_region_alias(v, region, runs, errp);
    }
    if (!host || !verbs_region_register(v, region, pd,
                                        host + guest->iova % GUEST_PAGE_BYTES,
                                        guest->length, access, errp)) {
        verbs_region_free(region);
        return NULL;
    }
    return region;
}

typedef struct RamPiece {
    dma_addr_t start;
    uint64_t size;
} RamPiece;

/* Widens a piece of no size to the whole range that it lies in. */
static bool verbs_widen_piece(Int128 start, Int128 size, const MemoryRegion *mr,
                              hwaddr offset, void *opaque)
{
    RamPiece *piece = opaque;

    if (int128_ge(int128_make64(piece->start), int128_add(start, size))) {
        return false;
    }
    *piece = (RamPiece) { int128_get64(start), int128_getlo(size) };
    return true;
}

static VerbsRegion *verbs_ram_register(Verbs *v, dma_addr_t addr, Error **errp)
{
    RdmaDevice *dev = v->backend.dev;
    RamPiece piece = { addr };
    VerbsRegion *region;
    void *host;

    if (v->all_ram->len == MAX_RAM_PIECES) {
        error_setg(errp, "guest RAM is in too many pieces");
        return NULL;
    }
    WITH_RCU_READ_LOCK_GUARD() {
        flatview_for_each_range(address_space_to_flatview(dev->as),
                                verbs_widen_piece, &piece);
    }
    host = rdma_dma_map(dev, piece.start, &piece.size, true);
    region = verbs_region_alloc();
    region->iova = piece.start;
    verbs_region_hold(region, host);
    if (!verbs_region_register(v, region, v->kernel_pd, host, piece.size,
                               IBV_ACCESS_LOCAL_WRITE, errp)) {
        verbs_region_free(region);
        return NULL;
    }
    g_ptr_array_add(v->all_ram, region);
    return region;
}

/*
 * The local-only MR for the RAM at a DMA address, which is pinned at first
 * need. Shortens *len to what that covers, and gives the address in its terms.
 */
VerbsRegion *verbs_ram_at(Verbs *v, dma_addr_t addr, uint64_t *len,
                          uint64_t *iova, Error **errp)
{
    void *host = rdma_dma_map(v->backend.dev, addr, len, true);
    VerbsRegion *region = NULL;
    size_t offset;

    if (!host) {
        error_setg(errp, "0x%" PRIx64 " is not in RAM", addr);
        return NULL;
    }
    for (unsigned i = 0; i < v->all_ram->len && !region; i++) {
        VerbsRegion *known = v->all_ram->pdata[i];

        if ((size_t)(host - known->mr->addr) < known->mr->length) {
            region = known;
        }
    }
    region = region ?: verbs_ram_register(v, addr, errp);
    if (region) {
        offset = host - region->mr->addr;
        *len = MIN(*len, region->mr->length - offset);
        *iova = region->iova + offset;
    }
    return region;
}
