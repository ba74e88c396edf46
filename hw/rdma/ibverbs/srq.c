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

/* With an overflow SGE, the host would acknowledge a SEND that is too long. */
static bool verbs_srq_can_serve_connections(RdmaSrq *srq, Error **errp)
{
    VerbsSrq *s = srq->backend;

    if (s->overflow && !s->serves_connections && srq->rq.num_fetched) {
        trace_rdma_err_host_srq_overflows(srq->handle);
        error_setg(errp, "SRQ %u has receives that were posted for datagrams: "
                   "create an RC QP on it before a UD QP, or before any post",
                   srq->handle);
        return false;
    }
    return true;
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

    if (!pd) {
        return false;
    }
    if (srq->backend) {
        return datagrams || verbs_srq_can_serve_connections(srq, errp);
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
