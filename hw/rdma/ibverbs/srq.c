/*
 * SRQs on the host
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "adapter.h"

static void hca_srq_free(HcaSrq *s)
{
    if (s->ibsrq) {
        ibv_destroy_srq(s->ibsrq);
    }
    if (s->overflow) {
        ibv_dereg_mr(s->overflow);
    }
    g_free(s);
}

/* With an overflow SGE, the host would acknowledge a SEND that is too long. */
static bool hca_srq_can_serve_connections(RdmaSrq *srq, Error **errp)
{
    HcaSrq *s = srq->opaque;

    if (s->overflow && !s->serves_connections && srq->rq.num_fetched) {
        error_setg(errp, "SRQ %u has receives that were posted for datagrams: "
                   "create an RC QP on it before a UD QP, or before any post",
                   srq->handle);
        return false;
    }
    return true;
}

/*
 * The host gets an SRQ only with its first QP, since the SRQ might instead
 * serve the built-in transport.
 */
bool hca_srq_attach(Hca *h, RdmaSrq *srq, bool datagrams, Error **errp)
{
    struct ibv_srq_init_attr init = {
        .srq_context = srq,
        .attr = { srq->rq.depth, hca_sges_for(srq->pd, &srq->rq, datagrams) },
    };
    struct ibv_pd *pd = hca_pd(srq->pd, errp);
    HcaSrq *s;

    if (!pd) {
        return false;
    }
    if (srq->opaque) {
        return datagrams || hca_srq_can_serve_connections(srq, errp);
    }
    s = g_new0(HcaSrq, 1);
    s->ibsrq = ibv_create_srq(pd, &init);
    if (!s->ibsrq) {
        hca_refused(h, errno, "create an SRQ", errp);
    } else if (datagrams) {
        s->overflow = hca_overflow_new(h, pd, errp);
    }
    if (!s->ibsrq || (datagrams && !s->overflow)) {
        hca_srq_free(s);
        return false;
    }
    srq->opaque = s;
    hca_srq_posted(srq);
    return true;
}

void hca_destroy_srq(RdmaSrq *srq)
{
    hca_srq_free(srq->opaque);
    hca_count_call(hca_of(srq->pd->dev));
}
