/*
 * The ibverbs backend's life cycle, and which QPs go to the adapter
 *
 * A process cannot have the host's QP1, and mapped guests share one source GID,
 * to which no reply could find its way. So GSI and mapped UD datagrams take the
 * built-in transport, over function 0's netdev. cm/ takes rdma_cm's datagrams
 * for bare-metal peers.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "migration/blocker.h"
#include "adapter.h"

/* The built-in transport's QPNs begin far above any adapter's QPNs. */
#define FIRST_BUILTIN_QPN 0xff0000

const HcaCmOps *hca_cm;

/* An SRQ's first QP decides whether the SRQ is on the adapter. */
static bool hca_srq_suits(const RdmaSrq *srq, bool on_host)
{
    if (srq->opaque) {
        return on_host;
    }
    return !on_host || !srq->users;
}

static bool hca_choose_and_create_qp(RdmaBackend *backend, RdmaQp *qp,
                                     Error **errp)
{
    Hca *h = hca_of(backend->dev);
    bool on_host = qp->type == RDMA_QP_RC ||
                   (qp->type == RDMA_QP_UD && h->config->native);

    if (qp->srq && !hca_srq_suits(qp->srq, on_host)) {
        error_setg(errp, "an SRQ cannot serve both the host adapter and the "
                   "built-in transport");
        return false;
    }
    if (on_host) {
        return hca_create_qp(h, qp, errp);
    }
    return h->builtin->ops->create_qp(h->builtin, qp, errp);
}

static bool hca_start(RdmaBackend *backend, Error **errp)
{
    Hca *h = hca_of(backend->dev);

    if (backend->dev->qpn_is_handle) {
        error_setg(errp, "the driver is too old to take the host's QP numbers");
        hca_warn(h, "driver", "the guest needs Linux 5.5 or later");
        return false;
    }
    h->port = hca_host_port(h);
    return h->builtin->ops->start(h->builtin, errp);
}

static void hca_describe(RdmaBackend *backend, RdmaDeviceInfo *info)
{
    Hca *h = hca_of(backend->dev);
    g_autofree char *port = g_strdup_printf("%s/%u", h->config->ibdev,
                                            h->config->ibport);

    h->builtin->ops->describe(h->builtin, info);
    rdma_link_describe(&info->links, RDMA_LINK_ADAPTER, port, h->port.active);
}

static void hca_running_changed(RdmaBackend *backend)
{
    RdmaBackend *builtin = hca_of(backend->dev)->builtin;

    builtin->ops->running_changed(builtin);
}

static void hca_gids_changed(RdmaBackend *backend)
{
    Hca *h = hca_of(backend->dev);

    h->builtin->ops->gids_changed(h->builtin);
    if (h->cm) {
        hca_cm->gids_changed(h);
    }
}

static void hca_reset(RdmaBackend *backend)
{
    Hca *h = hca_of(backend->dev);

    if (h->cm) {
        hca_cm->reset(h);
    }
    hca_ram_unpin(backend);
}

bool hca_backend_listen(RdmaBackend *backend, const char *ports, Error **errp)
{
    if (!hca_cm) {
        error_setg(errp, "this QEMU was built without librdmacm, which "
                   "cm-allow and cm-listen need");
        return false;
    }
    return hca_cm->listen(hca_of(backend->dev), ports, errp);
}

static void hca_free(RdmaBackend *backend)
{
    Hca *h = container_of(backend, Hca, backend);

    if (h->cm) {
        hca_cm->close(h);
    }
    if (h->builtin) {
        h->builtin->ops->free(h->builtin);
    }
    hca_ram_finalize(h);
    g_ptr_array_unref(h->all_ram);
    hca_region_free(h->no_access);
    if (h->kernel_pd) {
        ibv_dealloc_pd(h->kernel_pd);
    }
    hca_events_stop(h);
    hca_host_close(h);
    if (h->discard_disabled) {
        ram_block_discard_disable(false);
    }
    migrate_del_blocker(&h->migration_blocker);
    g_hash_table_unref(h->warned);
    g_free(h);
}

static const RdmaBackendOps hca_ops = {
    .kind = RDMA_BACKEND_IBVERBS,
    .has_adapter = true,
    .free = hca_free,
    .start = hca_start,
    .run = hca_run,
    .port = hca_port,
    .describe = hca_describe,
    .create_mr = hca_create_mr,
    .create_qp = hca_choose_and_create_qp,
    .reset = hca_reset,
    .port_reported_down = hca_port_reported_down,
    .running_changed = hca_running_changed,
    .gids_changed = hca_gids_changed,
    .destroy_pd = hca_destroy_pd,
    .destroy_mr = hca_destroy_mr,
    .destroy_srq = hca_destroy_srq,
    .poll_cq = hca_poll_cq,
    .srq_posted = hca_srq_posted,
};

/* The adapter pins guest pages, and writes to them unseen. */
static bool hca_claim_ram(Hca *h, Error **errp)
{
    h->discard_disabled = !ram_block_discard_disable(true);
    if (!h->discard_disabled) {
        error_setg(errp, "ibdev pins guest RAM, which virtio-mem and the like "
                   "must be able to discard: remove one of the two");
        return false;
    }
    error_setg(&h->migration_blocker, "pvrdma with ibdev=%s cannot migrate, as "
               "its connections are in the host's adapter", h->config->ibdev);
    return !migrate_add_blocker(&h->migration_blocker, errp);
}

static bool hca_open(Hca *h, RoceConfig *roce_config, Error **errp)
{
    if (!hca_host_open(h, errp) || !hca_provider_check(h, errp)) {
        return false;
    }
    hca_events_start(h);
    if (!hca_addresses_check(h, errp) || !hca_claim_ram(h, errp)) {
        return false;
    }
    h->kernel_pd = ibv_alloc_pd(h->context);
    if (!h->kernel_pd) {
        hca_refused(h, errno, "create a PD", errp);
        return false;
    }
    if (!hca_ram_init(h, errp) || !hca_probe(h, errp)) {
        return false;
    }
    h->no_access = hca_region_without_access(h, errp);
    if (h->no_access) {
        h->builtin = roce_backend_new(h->backend.dev, roce_config,
                                      FIRST_BUILTIN_QPN, errp);
    }
    if (h->builtin && !hca_cm) {
        return (!h->config->cm_allow && !h->config->cm_listen) ||
               hca_backend_listen(&h->backend, "", errp);
    }
    return h->builtin && hca_cm->open(h, errp);
}

RdmaBackend *hca_backend_new(RdmaDevice *dev, const HcaConfig *config,
                             RoceConfig *roce_config, Error **errp)
{
    Hca *h = g_new(Hca, 1);

    /* Otherwise libibverbs leaks the memory of a removed device. */
    g_setenv("RDMAV_ALLOW_DISASSOC_DESTROY", "1", false);
    /*
     * Our SGEs hold the guest's addresses. mlx5's provider would take them for
     * pointers, and copy small messages there.
     */
    g_setenv("MLX5_SCATTER_TO_CQE", "0", true);
    *h = (Hca) {
        .backend = { &hca_ops, dev },
        .config = config,
        .all_ram = g_ptr_array_new_with_free_func(hca_region_free),
        .warned = g_hash_table_new(g_str_hash, g_str_equal),
    };
    QTAILQ_INIT(&h->qps);
    QTAILQ_INIT(&h->ready);
    QTAILQ_INIT(&h->held);
    if (!hca_open(h, roce_config, errp)) {
        hca_free(&h->backend);
        return NULL;
    }
    return &h->backend;
}
