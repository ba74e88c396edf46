/*
 * Attaching UD QPs to multicast groups
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "library.h"

/* Returns the group's index, or the number of groups if it is not there. */
static size_t group_find(const Qp *qp, const union ibv_gid *gid)
{
    size_t index = 0;

    while (index < qp->num_groups &&
           memcmp(&qp->groups[index], gid, sizeof(*gid))) {
        index++;
    }
    return index;
}

static int group_tell_device(Qp *qp, uint32_t op, const union ibv_gid *gid)
{
    PvrdmaExtRequest request = {
        .op = op, .pd = ((Pd *)qp->verbs.pd)->id, .qpn = qp->verbs.qp_num,
    };

    memcpy(request.gid, gid, sizeof(request.gid));
    return extension_call(qp->context, &request);
}

static int group_attach(Qp *qp, const union ibv_gid *gid)
{
    union ibv_gid *groups = realloc(qp->groups, (qp->num_groups + 1) *
                                    sizeof(*gid));
    int error;

    if (!groups) {
        return with_errno(ENOMEM);
    }
    qp->groups = groups;
    error = group_tell_device(qp, PVRDMA_EXT_ATTACH_MCAST, gid);
    if (!error && group_find(qp, gid) == qp->num_groups) {
        groups[qp->num_groups++] = *gid;
    }
    return error;
}

static int group_detach(Qp *qp, const union ibv_gid *gid)
{
    size_t index = group_find(qp, gid);
    int error = group_tell_device(qp, PVRDMA_EXT_DETACH_MCAST, gid);

    if (!error && index < qp->num_groups) {
        qp->groups[index] = qp->groups[--qp->num_groups];
    }
    return error;
}

/* RoCE has no LIDs, so the group's LID is ignored (RoCEv2 A17.5.6). */
static int group_change(Qp *qp, const union ibv_gid *gid,
                        int (*change)(Qp *, const union ibv_gid *))
{
    int error;

    pthread_mutex_lock(&qp->groups_lock);
    error = change(qp, gid);
    pthread_mutex_unlock(&qp->groups_lock);
    return with_errno(error);
}

EXPORT int ibv_attach_mcast(struct ibv_qp *qp, const union ibv_gid *gid,
                            uint16_t lid)
{
    if (!IS_OURS(qp)) {
        return REAL(ibv_attach_mcast)(qp, gid, lid);
    }
    return group_change((Qp *)qp, gid, group_attach);
}

EXPORT int ibv_detach_mcast(struct ibv_qp *qp, const union ibv_gid *gid,
                            uint16_t lid)
{
    if (!IS_OURS(qp)) {
        return REAL(ibv_detach_mcast)(qp, gid, lid);
    }
    return group_change((Qp *)qp, gid, group_detach);
}
