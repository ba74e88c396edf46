/*
 * What the host can really do, which is found out by trying
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "adapter.h"

/* bnxt_re's kernel driver claims windows, but its provider has none. */
static bool verbs_host_has_windows(Verbs *v)
{
    struct ibv_mw *window = ibv_alloc_mw(v->kernel_pd, IBV_MW_TYPE_2);

    if (!window) {
        return false;
    }
    ibv_dealloc_mw(window);
    return true;
}

/*
 * When a SEND_WITH_INV names a window that is free, rxe dereferences NULL in
 * the host's kernel. Any peer can send one, and it never passes through us. So
 * on rxe a guest has no windows, and cannot invalidate those of others, unless
 * the operator asks. This one fault cannot be tried for.
 */
static bool verbs_probe_windows(Verbs *v, Error **errp)
{
    RdmaLimits *limits = &v->backend.dev->limits;
    OnOffAuto wanted = v->config->windows;
    bool possible = limits->max_fast_reg_pages && verbs_host_has_windows(v);

    if (wanted == ON_OFF_AUTO_ON && !possible) {
        error_setg(errp, "'%s' has no type 2 memory windows: leave "
                   "memory-windows out", v->config->ibdev);
        return false;
    }
    v->forbids_invalidation = v->provider->driver == RDMA_DRIVER_RXE &&
                              wanted != ON_OFF_AUTO_ON;
    if (v->forbids_invalidation && wanted == ON_OFF_AUTO_AUTO) {
        verbs_warn(v, "windows", "the guest has no fast registration, and so "
                   "no NVMe-oF or NFS, as a peer could use it to crash this "
                   "host's rxe: set memory-windows=on if you trust every peer, "
                   "or off to silence this");
    }
    if (possible && wanted == ON_OFF_AUTO_AUTO &&
        verbs_provider_overruns_at_bind(v)) {
        verbs_warn(v, "windows", "the guest has no fast registration, and so "
                   "no NVMe-oF or NFS, as this provider can overrun a queue "
                   "at a bind: install rdma-core 42 or later");
        possible = false;
    }
    if (!possible || wanted == ON_OFF_AUTO_OFF || v->forbids_invalidation) {
        limits->max_fast_reg_pages = 0;
    }
    return true;
}

static bool verbs_qp_survives_reset(Verbs *v, struct ibv_qp *qp)
{
    const int init_mask = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT |
                          IBV_QP_ACCESS_FLAGS;
    struct ibv_qp_attr init = {
        .qp_state = IBV_QPS_INIT, .port_num = v->config->ibport,
    };
    struct ibv_qp_attr reset = { .qp_state = IBV_QPS_RESET };

    return !ibv_modify_qp(qp, &init, init_mask) &&
           !ibv_modify_qp(qp, &reset, IBV_QP_STATE) &&
           !ibv_modify_qp(qp, &init, init_mask);
}

/* irdma takes RESET for ERR: it flushes the QP, which never works again. */
static bool verbs_probe_reset(Verbs *v, Error **errp)
{
    struct ibv_cq *cq = ibv_create_cq(v->context, 2, NULL, NULL, 0);
    struct ibv_qp_init_attr init = {
        .qp_type = IBV_QPT_RC,
        .send_cq = cq,
        .recv_cq = cq,
        .cap = { .max_send_wr = 1, .max_send_sge = 1,
                 .max_recv_wr = 1, .max_recv_sge = 1 },
    };
    struct ibv_qp *qp = cq ? ibv_create_qp(v->kernel_pd, &init) : NULL;
    bool created = qp != NULL;

    if (created) {
        v->reset_is_final = !verbs_qp_survives_reset(v, qp);
        ibv_destroy_qp(qp);
    } else {
        verbs_refused(v, errno, "create a QP", errp);
    }
    if (cq) {
        ibv_destroy_cq(cq);
    }
    if (v->reset_is_final) {
        verbs_warn(v, "reset", "it cannot take a QP back from RESET, so the "
                   "guest must destroy such a QP and create another");
    }
    return created;
}

bool verbs_probe(Verbs *v, Error **errp)
{
    return verbs_probe_windows(v, errp) && verbs_probe_reset(v, errp);
}
