/*
 * Indirect MRs and memory windows, whose keys lead to other MRs
 *
 * The guest's kernel pins memory for an ordinary MR, and knows nothing of
 * derived MRs. A program can deregister the ordinary MR at any time, and the
 * pages are then reused. So a derived MR holds only keys, which are looked up
 * and checked at every use.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "internal.h"

#define MIN_PIECE_SHIFT 12
#define WRITING (RDMA_ACCESS_LOCAL_WRITE | RDMA_ACCESS_REMOTE_WRITE | \
                 RDMA_ACCESS_REMOTE_ATOMIC)

/* The right that the underlying MR must have for this access */
static unsigned rdma_right_behind(unsigned access)
{
    return access & WRITING ? RDMA_ACCESS_LOCAL_WRITE : RDMA_ACCESS_LOCAL_READ;
}

/*
 * Go one step from a derived MR, in which the range lies, to the underlying MR.
 * Translates *addr to the underlying MR, and shortens *len to fit.
 */
RdmaMr *rdma_mr_follow(const RdmaMr *mr, uint64_t *addr, uint64_t *len,
                       unsigned access)
{
    RdmaSge range = { .addr = *addr - mr->region.iova + mr->base };
    RdmaMr *behind;

    if (rdma_mr_is_window(mr)) {
        range.key = mr->bound_key;
    } else {
        unsigned shift = mr->region.page_shift;
        uint64_t piece_bytes = 1ULL << shift;

        range.key = mr->region.pages[(range.addr >> shift) -
                                     (mr->base >> shift)];
        *len = MIN(*len, piece_bytes - range.addr % piece_bytes);
    }
    range.length = *len;
    *addr = range.addr;
    behind = rdma_mr_for_access(mr->pd, &range, rdma_right_behind(access));

    /* Only a window leads to an indirect MR, so there are at most two steps. */
    if (behind && behind->type == RDMA_MR_USER) {
        return behind;
    }
    if (behind && behind->type == RDMA_MR_INDIRECT && rdma_mr_is_window(mr)) {
        return behind;
    }
    return NULL;
}

/* A lowered dev-caps-max-mr-size limits indirect MRs too. */
uint64_t rdma_indirect_max_length(RdmaDevice *dev)
{
    if (dev->limits.max_mr_size < RDMA_MAX_MESSAGE) {
        return dev->limits.max_mr_size;
    }
    return dev->limits.max_registered;
}

/* Check all that rdma_mr_follow() relies on. Loaded MRs are checked too. */
bool rdma_derived_check(const RdmaMr *mr, Error **errp)
{
    const RdmaRegion *region = &mr->region;
    RdmaRegion behind = *region;

    if (region->length > rdma_indirect_max_length(mr->pd->dev) ||
        region->iova + region->length < region->iova ||
        mr->base + region->length < mr->base) {
        error_setg(errp, "%" PRIu64 " bytes are too many, or wrap round the "
                   "address space", region->length);
        return false;
    }
    if (rdma_mr_is_window(mr)) {
        return true;
    }
    behind.iova = mr->base;
    if (region->page_shift < MIN_PIECE_SHIFT ||
        region->page_shift > RDMA_MAX_PAGE_SHIFT ||
        rdma_region_pages_needed(&behind) != region->num_pages) {
        error_setg(errp, "%u pieces of 2^%u bytes do not make the range",
                   region->num_pages, region->page_shift);
        return false;
    }
    return true;
}

int rdma_indirect_create(RdmaPd *pd, const RdmaRegion *region, uint64_t base,
                         bool bindable, RdmaMr **mr, Error **errp)
{
    RdmaMr template = {
        .pd = pd,
        .type = RDMA_MR_INDIRECT,
        .max_pages = region->num_pages,
        .valid = true,
        .region = *region,
        .bindable = bindable,
        .base = base,
    };

    if (!rdma_derived_check(&template, errp)) {
        return -EINVAL;
    }
    *mr = rdma_mr_add(&template, errp);
    return *mr ? 0 : -ENOMEM;
}

uint32_t rdma_max_windows(RdmaDevice *dev)
{
    return dev->budgets[RDMA_BUDGET_DERIVED_MRS].total / 2;
}

int rdma_window_create(RdmaPd *pd, RdmaMrType type, RdmaMr **mr, Error **errp)
{
    RdmaMr template = {
        .pd = pd,
        .type = type,
        .region.page_shift = MIN_PIECE_SHIFT,
    };

    *mr = rdma_mr_add(&template, errp);
    return *mr ? 0 : -ENOMEM;
}

RdmaMr *rdma_pd_find_key(RdmaPd *pd, uint32_t key, Error **errp)
{
    RdmaMr *mr = rdma_mr_by_key(pd->dev, key);

    /* Accepting part of an MR's key would help a process to guess the key. */
    if (!mr || mr->pd != pd || (mr->key != key && !rdma_mr_is_window(mr))) {
        error_setg(errp, "this PD has no key 0x%x", key);
        return NULL;
    }
    return mr;
}

/* An MR that a program has registered, by its whole key, or else NULL */
RdmaMr *rdma_owner_find_mr(RdmaDevice *dev, uint32_t owner, uint32_t key)
{
    RdmaMr *mr = rdma_mr_by_key(dev, key);

    return mr && mr->key == key && mr->type == RDMA_MR_USER &&
           mr->pd->owner == owner ? mr : NULL;
}

/* Returns the MR, if the bind is allowed by IBA C10-73, C10-74 and C10-75. */
static RdmaMr *rdma_bind_target(RdmaPd *pd, const RdmaWr *wr, Error **errp)
{
    RdmaMr *mr = rdma_pd_find_key(pd, wr->bind.mr_key, errp);
    uint64_t offset;

    if (!mr) {
        return NULL;
    }
    if (!mr->bindable ||
        rdma_right_behind(wr->bind.access & RDMA_ACCESS_REMOTE) &
        ~mr->region.access) {
        error_setg(errp, "the MR lacks MW_BIND, or LOCAL_WRITE for a window "
                   "that writes");
        return NULL;
    }
    offset = wr->bind.addr - mr->region.iova;
    if (offset > mr->region.length ||
        wr->bind.length > mr->region.length - offset) {
        error_setg(errp, "the range is outside the MR");
        return NULL;
    }
    return mr;
}

static bool rdma_window_may_bind(const RdmaMr *window, const RdmaWr *wr,
                                 Error **errp)
{
    if (!rdma_mr_is_window(window)) {
        error_setg(errp, "the key is not a window's");
        return false;
    }
    /* IBA o10-37.2.30 for type 2, and o10-36.2.2 for type 1 */
    if (window->type == RDMA_MR_WINDOW_2 && window->valid) {
        error_setg(errp, "the window has not been invalidated");
        return false;
    }
    if (window->type == RDMA_MR_WINDOW_2 && !wr->bind.length) {
        error_setg(errp, "a window of type 2 cannot have no length");
        return false;
    }
    if (window->type == RDMA_MR_WINDOW_1 &&
        wr->bind.access & RDMA_ACCESS_ZERO_BASED) {
        error_setg(errp, "a window of type 1 cannot be zero-based");
        return false;
    }
    return true;
}

static bool rdma_window_try_bind(RdmaQp *qp, const RdmaWr *wr, Error **errp)
{
    RdmaMr *window = rdma_pd_find_key(qp->pd, wr->key, errp);
    RdmaMr *mr = NULL;

    if (!window || !rdma_window_may_bind(window, wr, errp)) {
        return false;
    }
    /* A window of type 1 is freed by a bind of no bytes, which needs no MR. */
    if (wr->bind.length) {
        mr = rdma_bind_target(qp->pd, wr, errp);
        if (!mr) {
            return false;
        }
    }
    rdma_mr_revoke(window);
    window->key = wr->key;
    if (!mr) {
        return true;
    }
    mr->num_windows++;
    window->valid = true;
    window->bound_key = mr->key;
    window->bound_qpn = qp->qpn;
    window->base = wr->bind.addr;
    window->region.iova = wr->bind.access & RDMA_ACCESS_ZERO_BASED
                          ? 0 : wr->bind.addr;
    window->region.length = wr->bind.length;
    window->region.access = wr->bind.access & RDMA_ACCESS_REMOTE;
    trace_rdma_mr_register(window->key, window->region.iova,
                           window->region.length, window->region.access);
    return true;
}

RdmaStatus rdma_window_bind(RdmaQp *qp, const RdmaWr *wr)
{
    Error *err = NULL;

    if (!rdma_window_try_bind(qp, wr, &err)) {
        error_prepend(&err, "window 0x%x: ", wr->key);
        rdma_wr_report(qp, wr, err);
        return RDMA_MW_BIND_ERR;
    }
    return RDMA_SUCCESS;
}
