/*
 * A host libibverbs device as a backend
 *
 * A process cannot have the host's QP1, and mapped guests share one source GID,
 * to which no reply could find its way. So those datagrams take the built-in
 * transport, over function 0's netdev. cm/ takes those of rdma_cm that are for
 * peers other than this device.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "migration/blocker.h"
#include "adapter.h"

/*
 * The built-in transport's QPNs begin far above those that adapters give out.
 */
#define FIRST_BUILTIN_QPN 0xff0000

/* An SRQ's first QP decides whether the host has it. */
static bool verbs_srq_suits(const RdmaSrq *srq, bool on_host)
{
    if (srq->backend) {
        return on_host;
    }
    return !on_host || !srq->users;
}

static bool verbs_choose_and_create_qp(RdmaBackend *backend, RdmaQp *qp,
                                       Error **errp)
{
    Verbs *v = verbs_of(backend->dev);
    bool on_host = qp->type == RDMA_QP_RC ||
                   (qp->type == RDMA_QP_UD && v->config->native);

    if (qp->srq && !verbs_srq_suits(qp->srq, on_host)) {
        trace_rdma_err_host_shared_srq();
        error_setg(errp, "an SRQ cannot serve both the host adapter and the "
                   "built-in transport");
        return false;
    }
    if (on_host) {
        return verbs_create_qp(v, qp, errp);
    }
    return v->builtin->ops->create_qp(v->builtin, qp, errp);
}

static bool verbs_start(RdmaBackend *backend, Error **errp)
{
    Verbs *v = verbs_of(backend->dev);

    if (backend->dev->qpn_is_handle) {
        trace_rdma_err_host_old_driver();
        error_setg(errp, "the driver is too old to take the host's QP numbers");
        verbs_warn(v, "driver", "the guest needs Linux 5.5 or later");
        return false;
    }
    v->port = verbs_host_port(v);
    return v->builtin->ops->start(v->builtin, errp);
}

static void verbs_describe(RdmaBackend *backend, RdmaDeviceInfo *info)
{
    Verbs *v = verbs_of(backend->dev);
    g_autofree char *port = g_strdup_printf("%s/%u", v->config->ibdev,
                                            v->config->ibport);

    v->builtin->ops->describe(v->builtin, info);
    rdma_link_describe(&info->links, RDMA_LINK_ADAPTER, port, v->port.active);
}

static void verbs_running_changed(RdmaBackend *backend)
{
    RdmaBackend *builtin = verbs_of(backend->dev)->builtin;

    builtin->ops->running_changed(builtin);
}

static void verbs_gids_changed(RdmaBackend *backend)
{
    RdmaBackend *builtin = verbs_of(backend->dev)->builtin;

    builtin->ops->gids_changed(builtin);
    verbs_cm_gids_changed(verbs_of(backend->dev));
}

static void verbs_reset(RdmaBackend *backend)
{
    verbs_cm_reset(verbs_of(backend->dev));
    verbs_ram_unpin(backend);
}

bool verbs_backend_listen(RdmaBackend *backend, const char *ports, Error **errp)
{
    return verbs_cm_listen(verbs_of(backend->dev), ports, errp);
}

static void verbs_free(RdmaBackend *backend)
{
    Verbs *v = container_of(backend, Verbs, backend);

    verbs_cm_free(v);
    if (v->builtin) {
        v->builtin->ops->free(v->builtin);
    }
    verbs_ram_finalize(v);
    g_ptr_array_unref(v->all_ram);
    verbs_region_free(v->no_access);
    if (v->kernel_pd) {
        ibv_dealloc_pd(v->kernel_pd);
    }
    verbs_events_stop(v);
    verbs_host_close(v);
    if (v->discard_disabled) {
        ram_block_discard_disable(false);
    }
    migrate_del_blocker(&v->migration_blocker);
    g_hash_table_unref(v->warned);
    g_free(v);
}

static const RdmaBackendOps verbs_ops = {
    .kind = RDMA_BACKEND_IBVERBS,
    .has_adapter = true,
    .free = verbs_free,
    .start = verbs_start,
    .run = verbs_run,
    .port = verbs_port,
    .describe = verbs_describe,
    .create_mr = verbs_create_mr,
    .create_qp = verbs_choose_and_create_qp,
    .reset = verbs_reset,
    .port_reported_down = verbs_port_reported_down,
    .running_changed = verbs_running_changed,
    .gids_changed = verbs_gids_changed,
    .destroy_pd = verbs_destroy_pd,
    .destroy_mr = verbs_destroy_mr,
    .destroy_srq = verbs_destroy_srq,
    .poll_cq = verbs_poll_cq,
    .srq_posted = verbs_srq_posted,
};

/* The adapter pins guest pages, and writes to them unseen. */
static bool verbs_claim_ram(Verbs *v, Error **errp)
{
    v->discard_disabled = !ram_block_discard_disable(true);
    if (!v->discard_disabled) {
        error_setg(errp, "ibdev pins guest RAM, which virtio-mem and the like "
                   "must be able to discard: remove one of the two");
        return false;
    }
    error_setg(&v->migration_blocker, "pvrdma with ibdev=%s cannot migrate, as "
               "its connections are in the host's adapter", v->config->ibdev);
    return !migrate_add_blocker(&v->migration_blocker, errp);
}

static bool verbs_open(Verbs *v, RoceConfig *roce_config, Error **errp)
{
    if (!verbs_host_open(v, errp) || !verbs_provider_check(v, errp)) {
        return false;
    }
    verbs_events_start(v);
    if (!verbs_addresses_check(v, errp) || !verbs_claim_ram(v, errp)) {
        return false;
    }
    v->kernel_pd = ibv_alloc_pd(v->context);
    if (!v->kernel_pd) {
        verbs_refused(v, errno, "create a PD", errp);
        return false;
    }
    if (!verbs_ram_init(v, errp) || !verbs_probe(v, errp)) {
        return false;
    }
    v->no_access = verbs_region_without_access(v, errp);
    if (v->no_access) {
        v->builtin = roce_backend_new(v->backend.dev, roce_config,
                                      FIRST_BUILTIN_QPN, errp);
    }
    return v->builtin && verbs_cm_new(v, errp);
}

RdmaBackend *verbs_backend_new(RdmaDevice *dev, const VerbsConfig *config,
                               RoceConfig *roce_config, Error **errp)
{
    Verbs *v = g_new(Verbs, 1);

    /*
     * Without this, libibverbs keeps the memory of a device that has been
     * removed.
     */
    g_setenv("RDMAV_ALLOW_DISASSOC_DESTROY", "1", false);
    /*
     * Our SGEs hold the guest's addresses. mlx5's provider would take them for
     * pointers, and copy small messages there.
     */
    g_setenv("MLX5_SCATTER_TO_CQE", "0", true);
    *v = (Verbs) {
        .backend = { &verbs_ops, dev },
        .config = config,
        .all_ram = g_ptr_array_new_with_free_func(verbs_region_free),
        .warned = g_hash_table_new(g_str_hash, g_str_equal),
    };
    QTAILQ_INIT(&v->qps);
    QTAILQ_INIT(&v->ready);
    QTAILQ_INIT(&v->held);
    if (!verbs_open(v, roce_config, errp)) {
        verbs_free(&v->backend);
        return NULL;
    }
    return &v->backend;
}
