/*
 * Multicast groups: which UD QPs are attached to which GIDs (IBA 11.3.1)
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "internal.h"

static RdmaMembership *rdma_membership_at(RdmaDevice *dev, unsigned index)
{
    return &g_array_index(dev->memberships, RdmaMembership, index);
}

/* Returns the index of qp's membership, or of any QP's if qp is NULL. */
static int rdma_membership_find(RdmaDevice *dev, const RdmaQp *qp,
                                const RdmaGid *group)
{
    for (unsigned i = 0; i < dev->memberships->len; i++) {
        RdmaMembership *member = rdma_membership_at(dev, i);

        if ((!qp || member->qp == qp) &&
            IN6_ARE_ADDR_EQUAL(&member->group, group)) {
            return i;
        }
    }
    return -1;
}

bool rdma_multicast_has_members(RdmaDevice *dev, const RdmaGid *group)
{
    return rdma_membership_find(dev, NULL, group) >= 0;
}

int rdma_multicast_attach(RdmaQp *qp, const RdmaGid *group, Error **errp)
{
    RdmaDevice *dev = qp->dev;
    RdmaMembership member = { qp, *group };

    if (qp->type != RDMA_QP_UD || !gid_is_multicast(group)) {
        error_setg(errp, "only a UD QP can be attached, and only to a "
                   "multicast GID");
        return -EINVAL;
    }
    /* By the specification, attaching twice gives one copy of each datagram. */
    if (rdma_membership_find(dev, qp, group) >= 0) {
        return 0;
    }
    if (!rdma_share_allows(dev, RDMA_BUDGET_MEMBERSHIPS, qp->pd->owner, 1,
                           errp)) {
        return -ENOMEM;
    }
    rdma_share_add(dev, RDMA_BUDGET_MEMBERSHIPS, qp->pd->owner, 1);
    g_array_append_val(dev->memberships, member);
    return 0;
}

static void rdma_membership_end(RdmaQp *qp, unsigned index)
{
    rdma_share_add(qp->dev, RDMA_BUDGET_MEMBERSHIPS, qp->pd->owner, -1);
    g_array_remove_index(qp->dev->memberships, index);
}

int rdma_multicast_detach(RdmaQp *qp, const RdmaGid *group, Error **errp)
{
    int index = rdma_membership_find(qp->dev, qp, group);

    if (index < 0) {
        error_setg(errp, "the QP is not attached to %s",
                   gid_text(group).text);
        return -EINVAL;
    }
    rdma_membership_end(qp, index);
    return 0;
}

void rdma_multicast_leave_all(RdmaQp *qp)
{
    for (int i = qp->dev->memberships->len - 1; i >= 0; i--) {
        if (rdma_membership_at(qp->dev, i)->qp == qp) {
            rdma_membership_end(qp, i);
        }
    }
}
