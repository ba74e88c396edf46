/*
 * rdma_cm through the host: the entry points for the ibverbs backend
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "hw/rdma/prefix.h"
#include "qemu/module.h"
#include "cm.h"

static bool hca_cm_new(Hca *h, Error **errp)
{
    HcaCm *cm = g_new(HcaCm, 1);

    *cm = (HcaCm) {
        .hca = h,
        .tap = { cm_mad_leaving, cm_mad_arriving },
        /* Start at random, so that the IDs seldom clash with a peer's. */
        .last_id = g_random_int(),
        .listeners = g_array_new(false, false, sizeof(CmListener)),
    };
    QTAILQ_INIT(&cm->connections);
    cm_peers_init(cm);
    cm_forwards_init(cm);
    h->cm = cm;
    roce_mad_set_tap(h->builtin, &cm->tap);
    if (h->config->cm_allow) {
        cm->allowed = ip_prefixes_parse("cm-allow", h->config->cm_allow,
                                        errp);
        if (!cm->allowed) {
            return false;
        }
    }
    return cm_listen(cm, h->config->cm_listen ?: "", errp);
}

static void hca_cm_reset(Hca *h)
{
    CmConnection *conn;

    while ((conn = QTAILQ_FIRST(&h->cm->connections))) {
        cm_connection_free(conn);
    }
}

static void cm_channel_destroy(void *events)
{
    rdma_destroy_event_channel(events);
}

static void hca_cm_free(Hca *h)
{
    HcaCm *cm = h->cm;

    hca_cm_reset(h);
    cm_listen(cm, "", &error_abort);
    roce_mad_set_tap(h->builtin, NULL);
    if (cm->events) {
        cma_channel_stop(cm->events);
        /* The thread may still have IDs of this channel. */
        cma_thread_run(cm_channel_destroy, cm->events);
    }
    g_clear_pointer(&cm->allowed, g_array_unref);
    g_array_unref(cm->peers);
    g_array_unref(cm->forwards);
    g_array_unref(cm->listeners);
    g_clear_pointer(&h->cm, g_free);
}

static void hca_cm_gids_changed(Hca *h)
{
    Error *err = NULL;

    if (!cm_listeners_update(h->cm, &err)) {
        hca_warn(h, "cm-listen", "%s", error_get_pretty(err));
        error_free(err);
    }
}

static bool hca_cm_listen(Hca *h, const char *ports, Error **errp)
{
    return cm_listen(h->cm, ports, errp);
}

/* A passive guest connects its QP before its REP tells us the QPN. */
static bool cm_connection_is_for(const CmConnection *conn, const RdmaQp *qp,
                                 const RdmaQpAttr *attr)
{
    return conn->has_path && conn->path.dest_qp_num == attr->dest_qpn &&
           IN6_ARE_ADDR_EQUAL(&conn->peer_gid, &attr->address.dgid) &&
           (!conn->guest_qpn || conn->guest_qpn == qp->qpn);
}

static bool hca_cm_path(Hca *h, const RdmaQp *qp, const RdmaQpAttr *attr,
                        struct ibv_qp_attr *ibattr)
{
    CmConnection *conn;

    /* A peer can reuse a QPN, which then belongs to the newest connection. */
    QTAILQ_FOREACH_REVERSE(conn, &h->cm->connections, next) {
        if (cm_connection_is_for(conn, qp, attr)) {
            ibattr->ah_attr = conn->path.ah_attr;
            ibattr->path_mtu = conn->path.path_mtu;
            ibattr->rq_psn = conn->path.rq_psn;
            ibattr->sq_psn = conn->path.sq_psn;
            return true;
        }
    }
    return false;
}

static void hca_cm_register(void)
{
    static const HcaCmOps ops = {
        hca_cm_new, hca_cm_free, hca_cm_reset, hca_cm_gids_changed,
        hca_cm_listen, hca_cm_path,
    };

    hca_cm = &ops;
}

type_init(hca_cm_register)
