/*
 * Requests of the guest library. extension-abi.h has the protocol.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "pvrdma.h"
#include "extension-abi.h"

#define KEYS_PER_PAGE (PVRDMA_EXT_PAGE / sizeof(uint32_t))

/* Enough pieces of a GiB for the largest max-registered */
#define MAX_PIECES (16 * 1024 + 1)

QEMU_BUILD_BUG_ON(PVRDMA_EXT_PAGE != PVRDMA_PAGE_SIZE);

/* One request, in our own copy, which also takes the answer */
typedef struct Call {
    PvrdmaState *s;
    RdmaPd *pd;
    const RdmaRegion *where;
    PvrdmaExtRequest request;
} Call;

static int pvrdma_ext_hello(Call *call, Error **errp)
{
    RdmaDevice *dev = &call->s->rdma;

    call->s->uses_extension[call->pd->owner] = true;
    call->request.max_mr_size = cpu_to_le64(rdma_indirect_max_length(dev));
    call->request.max_windows = cpu_to_le32(rdma_max_windows(dev));
    call->request.max_memberships = cpu_to_le32(RDMA_MAX_MEMBERSHIPS);
    return 0;
}

static uint64_t *pvrdma_ext_read_keys(Call *call, uint32_t count, Error **errp)
{
    const RdmaRegion *where = call->where;
    g_autofree uint64_t *keys = NULL;
    uint32_t page[KEYS_PER_PAGE];

    if (!count || count > MAX_PIECES ||
        where->length < PVRDMA_EXT_PAGE + count * sizeof(uint32_t) ||
        where->num_pages < 1 + DIV_ROUND_UP(count, KEYS_PER_PAGE)) {
        error_setg(errp, "the request cannot have %u keys", count);
        return NULL;
    }
    keys = g_new(uint64_t, count);
    for (uint32_t i = 0; i < count; i++) {
        if (i % KEYS_PER_PAGE == 0 &&
            !rdma_dma_read(&call->s->rdma, where->pages[1 + i / KEYS_PER_PAGE],
                           page, sizeof(page))) {
            error_setg(errp, "the keys are not in RAM");
            return NULL;
        }
        keys[i] = le32_to_cpu(page[i % KEYS_PER_PAGE]);
    }
    return g_steal_pointer(&keys);
}

static int pvrdma_ext_create_indirect_mr(Call *call, Error **errp)
{
    PvrdmaExtRequest *request = &call->request;
    uint32_t access = le32_to_cpu(request->access);
    RdmaRegion region = {
        .iova = le64_to_cpu(request->iova),
        .length = le64_to_cpu(request->length),
        .num_pages = le32_to_cpu(request->count),
        .page_shift = MIN(le32_to_cpu(request->piece_shift), UINT8_MAX),
        .access = access & RDMA_ACCESS_ALL,
    };
    RdmaMr *mr;
    int error;

    region.pages = pvrdma_ext_read_keys(call, region.num_pages, errp);
    if (!region.pages) {
        return -EINVAL;
    }
    error = rdma_indirect_create(call->pd, &region, le64_to_cpu(request->base),
                                 access & RDMA_ACCESS_MW_BIND, &mr, errp);
    if (error) {
        g_free(region.pages);
        return error;
    }
    request->key = cpu_to_le32(mr->key);
    return 0;
}

static int pvrdma_ext_create_window(Call *call, Error **errp)
{
    uint32_t type = le32_to_cpu(call->request.count);
    RdmaMr *window;
    int error;

    if (type != 1 && type != 2) {
        error_setg(errp, "there is no window of type %u", type);
        return -EINVAL;
    }
    error = rdma_window_create(call->pd,
                               type == 1 ? RDMA_MR_WINDOW_1 : RDMA_MR_WINDOW_2,
                               &window, errp);
    if (!error) {
        call->request.key = cpu_to_le32(window->key);
    }
    return error;
}

static int pvrdma_ext_destroy_key(Call *call, Error **errp)
{
    RdmaMr *mr = rdma_pd_find_key(call->pd, le32_to_cpu(call->request.key),
                                  errp);

    if (!mr) {
        return -EINVAL;
    }
    /*
     * The guest's kernel still holds this MR's handle. If we freed the MR, the
     * kernel's own destroy could hit another MR that had reused the handle.
     */
    if (!rdma_mr_is_derived(mr)) {
        error_setg(errp, "that MR is the kernel's to destroy");
        return -EINVAL;
    }
    rdma_mr_destroy(mr);
    return 0;
}

static int pvrdma_ext_check_unbound(Call *call, Error **errp)
{
    RdmaMr *mr = rdma_pd_find_key(call->pd, le32_to_cpu(call->request.key),
                                  errp);

    if (!mr) {
        return -EINVAL;
    }
    return mr->num_windows ? -EBUSY : 0;
}

/* The requests that name a QP, which must be of the caller's PD */
static int pvrdma_ext_on_qp(Call *call, Error **errp)
{
    PvrdmaExtRequest *request = &call->request;
    RdmaQp *qp = rdma_qp_by_qpn(&call->s->rdma, le32_to_cpu(request->qpn));
    RdmaGid group;

    if (!qp || qp->pd != call->pd) {
        error_setg(errp, "this PD has no QP 0x%x", le32_to_cpu(request->qpn));
        return -EINVAL;
    }
    memcpy(&group, request->gid, sizeof(group));
    switch (le32_to_cpu(request->op)) {
    case PVRDMA_EXT_RESIZE_CQ:
        return rdma_cq_resize(qp->send_cq, le32_to_cpu(request->count), errp);
    case PVRDMA_EXT_SEND_ROOM:
        request->count = cpu_to_le32(pvrdma_ring_free_slots(qp->sq.ring));
        return 0;
    case PVRDMA_EXT_MAKE_UC:
        return rdma_qp_make_uc(qp, errp);
    case PVRDMA_EXT_ATTACH_MCAST:
        return rdma_multicast_attach(qp, &group, errp);
    default:
        return rdma_multicast_detach(qp, &group, errp);
    }
}

static int (*const handlers[])(Call *call, Error **errp) = {
    [PVRDMA_EXT_HELLO] = pvrdma_ext_hello,
    [PVRDMA_EXT_CREATE_INDIRECT_MR] = pvrdma_ext_create_indirect_mr,
    [PVRDMA_EXT_CREATE_WINDOW] = pvrdma_ext_create_window,
    [PVRDMA_EXT_DESTROY_KEY] = pvrdma_ext_destroy_key,
    [PVRDMA_EXT_CHECK_UNBOUND] = pvrdma_ext_check_unbound,
    [PVRDMA_EXT_RESIZE_CQ] = pvrdma_ext_on_qp,
    [PVRDMA_EXT_MAKE_UC] = pvrdma_ext_on_qp,
    [PVRDMA_EXT_ATTACH_MCAST] = pvrdma_ext_on_qp,
    [PVRDMA_EXT_DETACH_MCAST] = pvrdma_ext_on_qp,
    [PVRDMA_EXT_SEND_ROOM] = pvrdma_ext_on_qp,
};

static uint32_t pvrdma_ext_error(int error)
{
    switch (error) {
    case 0:
        return 0;
    case -ENOMEM:
        return PVRDMA_EXT_ENOMEM;
    case -EBUSY:
        return PVRDMA_EXT_EBUSY;
    case -EOPNOTSUPP:
        return PVRDMA_EXT_EOPNOTSUPP;
    default:
        return PVRDMA_EXT_EINVAL;
    }
}

/* We write the answer in the region, so the region must be writable. */
static bool pvrdma_region_can_hold_request(const RdmaRegion *region)
{
    return region->access & RDMA_ACCESS_LOCAL_WRITE && region->num_pages &&
           region->iova % PVRDMA_EXT_PAGE == 0 &&
           region->length >= PVRDMA_EXT_PAGE;
}

/* Carry out the request, if the region that is being registered holds any. */
void pvrdma_extension_serve(PvrdmaState *s, RdmaPd *pd,
                            const RdmaRegion *region, uint32_t access)
{
    Call call = { s, pd, region };
    PvrdmaExtRequest *request = &call.request;
    int error = -EOPNOTSUPP;
    Error *err = NULL;
    uint32_t op;

    if (!(access & PVRDMA_EXT_ACCESS_REQUEST) ||
        !rdma_device_is_extended(&s->rdma) || pd->owner == RDMA_OWNER_KERNEL ||
        !pvrdma_region_can_hold_request(region) ||
        !rdma_dma_read(&s->rdma, region->pages[0], request, sizeof(*request)) ||
        le64_to_cpu(request->magic) != PVRDMA_EXT_MAGIC) {
        return;
    }
    op = le32_to_cpu(request->op);
    if (op < ARRAY_SIZE(handlers) && handlers[op]) {
        error = handlers[op](&call, &err);
    }
    trace_pvrdma_extension(op, -error);
    if (err) {
        rdma_guest_report(&s->rdma, err, "request %u of the guest library", op);
    }
    request->error = cpu_to_le32(pvrdma_ext_error(error));
    request->answered = cpu_to_le32(1);
    rdma_dma_write(&s->rdma, region->pages[0], request, sizeof(*request));
}
