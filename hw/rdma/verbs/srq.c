/*
 * SRQs on the host
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "adapter.h"

static void verbs_srq_free(VerbsSrq *s)
{
    if (s->host) {
        ibv_destroy_srq(s->host);
    }
    if (s->overflow) {
        ibv_dereg_mr(s->overflow);
    }
    g_free(s);
}

/*
 * The host gets an SRQ only with its first QP, since it might instead serve the
 * built-in transport.
 */
bool verbs_srq_attach(Verbs *v, RdmaSrq *srq, bool datagrams, Error **errp)
{
    struct ibv_srq_init_attr init = {
        .srq_context = srq,
        .attr = { srq->rq.depth, verbs_sges_for(srq->pd, &srq->rq, datagrams) },
    };
    struct ibv_pd *pd = verbs_pd(srq->pd, errp);
    VerbsSrq *s;

    if (!pd || srq->backend) {
        return pd;
    }
    s = g_new0(VerbsSrq, 1);
    s->host = ibv_create_srq(pd, &init);
    if (!s->host) {
        verbs_refused(v, errno, "create an SRQ", errp);
    } else if (datagrams) {
        s->overflow = verbs_overflow_new(v, pd, errp);
    }
    if (!s->host || (datagrams && !s->overflow)) {
        verbs_srq_free(s);
        return false;
    }
    srq->backend = s;
    verbs_srq_posted(srq);
    return true;
}

void verbs_destroy_srq(RdmaSrq *srq)
{
    verbs_srq_free(srq->backend);
    rdma_slice_count(srq->pd->dev, RDMA_HOST_CALL_STEPS);
}
