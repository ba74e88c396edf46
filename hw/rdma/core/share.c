/*
 * Shares: one process cannot use up what other processes and the kernel need
 *
 * The guest's kernel can limit a process's objects and its locked memory. The
 * kernel knows nothing of the budgets here, so each budget is divided. The
 * kernel has an eighth to itself, and the contexts have equal parts of a
 * quarter. The remainder is common, and an owner may hold four fifths of what
 * other owners leave of the common part. An owner that is alone thus gets half
 * of the budget.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "internal.h"

#define CQ_ENTRIES  (512 * 1024)

/* One part in this many of each device limit is kept for the guest's kernel. */
#define KERNEL_RESERVE 32

static const char *const units[RDMA_BUDGETS] = {
    [RDMA_BUDGET_SENDS] = "requests under way",
    [RDMA_BUDGET_INLINE_BYTES] = "bytes for inline data",
    [RDMA_BUDGET_CQ_ENTRIES] = "entries beyond the rings of CQs",
    [RDMA_BUDGET_CQ_WITHHELD] = "completions that wait for a CQ's cleaning",
    [RDMA_BUDGET_DERIVED_MRS] = "windows and indirect MRs",
    [RDMA_BUDGET_PIECES] = "pieces of indirect MRs",
    [RDMA_BUDGET_MEMBERSHIPS] = "attachments to multicast groups",
};

void rdma_shares_init(RdmaDevice *dev)
{
    RdmaBudget *budgets = dev->budgets;

    budgets[RDMA_BUDGET_SENDS].total = RDMA_FETCHED_SHARED;
    budgets[RDMA_BUDGET_INLINE_BYTES].total = RDMA_INLINE_SHARED;
    budgets[RDMA_BUDGET_CQ_ENTRIES].total = CQ_ENTRIES;
    /* Any program needs this budget, so resizing is charged to another. */
    budgets[RDMA_BUDGET_CQ_WITHHELD].total = CQ_ENTRIES;
    /* Derived MRs take MR handles, and must leave half for ordinary MRs. */
    budgets[RDMA_BUDGET_DERIVED_MRS].total = dev->limits.max_mr / 2;
    /* A piece is an ordinary MR, so a context that is alone never runs out. */
    budgets[RDMA_BUDGET_PIECES].total = 2 * dev->limits.max_mr;
    budgets[RDMA_BUDGET_MEMBERSHIPS].total = 2 * RDMA_MAX_MEMBERSHIPS;
}

static uint64_t rdma_kernels_part(const RdmaBudget *budget)
{
    return budget->total / 8;
}

static uint64_t rdma_contexts_part(const RdmaBudget *budget)
{
    return budget->total / 4 / RDMA_MAX_OWNERS;
}

static uint64_t rdma_own_part(const RdmaBudget *budget, uint32_t owner)
{
    return owner == RDMA_OWNER_KERNEL ? rdma_kernels_part(budget)
                                      : rdma_contexts_part(budget);
}

static uint64_t rdma_common_held(const RdmaBudget *budget, uint32_t owner)
{
    uint64_t own = rdma_own_part(budget, owner);

    return MAX(budget->held[owner], own) - own;
}

/* The most that the owner may hold, given what the other owners hold now */
static uint64_t rdma_share_of(const RdmaBudget *budget, uint32_t owner)
{
    uint64_t common = budget->total - rdma_kernels_part(budget) -
                      RDMA_MAX_OWNERS * rdma_contexts_part(budget);
    uint64_t of_others = budget->common_used - rdma_common_held(budget, owner);
    uint64_t left = common - MIN(of_others, common);

    return rdma_own_part(budget, owner) + left - left / 5;
}

/*
 * A stream need not keep to the shares, which depend on the order in which its
 * objects were made. Before version 4, only the device's limits bound derived
 * MRs and their pieces.
 */
static uint64_t rdma_most_in_stream(RdmaDevice *dev, RdmaBudgetKind kind)
{
    uint64_t total = dev->budgets[kind].total;

    switch (kind) {
    case RDMA_BUDGET_DERIVED_MRS:
        return dev->limits.max_mr;
    case RDMA_BUDGET_PIECES:
        return total + dev->limits.max_registered / RDMA_PAGE_COST;
    default:
        /* Owners that came later have had their own parts on top. */
        return 2 * total;
    }
}

bool rdma_share_allows(RdmaDevice *dev, RdmaBudgetKind kind, uint32_t owner,
                       uint64_t more, Error **errp)
{
    const RdmaBudget *budget = &dev->budgets[kind];
    uint64_t held = budget->held[owner];

    if (dev->loading) {
        if (budget->used + more > rdma_most_in_stream(dev, kind)) {
            error_setg(errp, "there are too many %s", units[kind]);
            return false;
        }
        return true;
    }
    if (held + more <= rdma_share_of(budget, owner)) {
        return true;
    }
    error_setg(errp, "context %u has %" PRIu64 " %s, and its share is %" PRIu64,
               owner, held, units[kind], rdma_share_of(budget, owner));
    return false;
}

void rdma_share_add(RdmaDevice *dev, RdmaBudgetKind kind, uint32_t owner,
                    int64_t change)
{
    RdmaBudget *budget = &dev->budgets[kind];

    budget->common_used -= rdma_common_held(budget, owner);
    budget->held[owner] += change;
    budget->used += change;
    budget->common_used += rdma_common_held(budget, owner);
}

bool rdma_reserve_allows(RdmaDevice *dev, uint32_t owner, uint64_t use,
                         uint64_t limit, const char *unit, Error **errp)
{
    uint64_t reserve = limit / KERNEL_RESERVE;

    if (owner == RDMA_OWNER_KERNEL || dev->loading || use <= limit - reserve) {
        return true;
    }
    error_setg(errp, "the last %" PRIu64 " of %" PRIu64 " %ss are kept for the "
               "guest's kernel", reserve, limit, unit);
    return false;
}
