/*
 * What the host can really do, which is found out by trying
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "adapter.h"

/* bnxt_re's kernel driver claims windows, but its provider has none. */
static bool hca_host_has_windows(Hca *h)
{
    struct ibv_mw *window = ibv_alloc_mw(h->kernel_pd, IBV_MW_TYPE_2);

    if (!window) {
        return false;
    }
    ibv_dealloc_mw(window);
    return true;
}

/*
 * When a SEND_WITH_INV names a window that is free, rxe dereferences NULL in
 * the host's kernel. Any peer can send such a request, which never passes
 * through us. So on rxe a guest has no windows, and cannot invalidate a peer's
 * windows, unless the operator asks. Probing for this bug would crash the host.
 */
static bool hca_probe_windows(Hca *h, Error **errp)
{
    RdmaLimits *limits = &h->backend.dev->limits;
    OnOffAuto wanted = h->config->windows;
    bool possible = limits->max_fast_reg_pages && hca_host_has_windows(h);

    if (wanted == ON_OFF_AUTO_ON && !possible) {
        error_setg(errp, "'%s' has no type 2 memory windows: leave "
                   "memory-windows out", h->config->ibdev);
        return false;
    }
    h->forbids_invalidation = h->provider->driver == RDMA_DRIVER_RXE &&
                              wanted != ON_OFF_AUTO_ON;
    if (h->forbids_invalidation && wanted == ON_OFF_AUTO_AUTO) {
        hca_warn(h, "windows", "the guest has no fast registration, and so "
                 "no NVMe-oF or NFS, as a peer could use it to crash this "
                 "host's rxe: set memory-windows=on if you trust every peer, "
                 "or off to silence this");
    }
    if (possible && wanted == ON_OFF_AUTO_AUTO &&
        hca_provider_overruns_at_bind(h)) {
        hca_warn(h, "windows", "the guest has no fast registration, and so "
                 "no NVMe-oF or NFS, as this provider can overrun a queue "
                 "at a bind: install rdma-core 42 or later");
        possible = false;
    }
    if (!possible || wanted == ON_OFF_AUTO_OFF || h->forbids_invalidation) {
        limits->max_fast_reg_pages = 0;
    }
    return true;
}

static bool hca_qp_survives_reset(Hca *h, struct ibv_qp *qp)
{
    const int init_mask = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT |
                          IBV_QP_ACCESS_FLAGS;
    struct ibv_qp_attr init = {
        .qp_state = IBV_QPS_INIT, .port_num = h->config->ibport,
    };
    struct ibv_qp_attr reset = { .qp_state = IBV_QPS_RESET };

    return !ibv_modify_qp(qp, &init, init_mask) &&
           !ibv_modify_qp(qp, &reset, IBV_QP_STATE) &&
           !ibv_modify_qp(qp, &init, init_mask);
}

/* irdma takes RESET for ERR: it flushes the QP, which never works again. */
static bool hca_probe_reset(Hca *h, Error **errp)
{
    struct ibv_cq *cq = ibv_create_cq(h->context, 2, NULL, NULL, 0);
    struct ibv_qp_init_attr init = {
        .qp_type = IBV_QPT_RC,
        .send_cq = cq,
        .recv_cq = cq,
        .cap = { .max_send_wr = 1, .max_send_sge = 1,
                 .max_recv_wr = 1, .max_recv_sge = 1 },
    };
    struct ibv_qp *qp = cq ? ibv_create_qp(h->kernel_pd, &init) : NULL;
    bool created = qp != NULL;

    if (created) {
        h->reset_is_final = !hca_qp_survives_reset(h, qp);
        ibv_destroy_qp(qp);
    } else {
        hca_refused(h, errno, "create a QP", errp);
    }
    if (cq) {
        ibv_destroy_cq(cq);
    }
    if (h->reset_is_final) {
        hca_warn(h, "reset", "it cannot take a QP back from RESET, so the "
                 "guest must destroy such a QP and create another");
    }
    return created;
}

bool hca_probe(Hca *h, Error **errp)
{
    return hca_probe_windows(h, errp) && hca_probe_reset(h, errp);
}
