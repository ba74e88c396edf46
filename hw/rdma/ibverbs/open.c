/*
 * The host's device: opening it, its limits, and telling why it says no
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <sys/resource.h>
#include "qemu/error-report.h"
#include "adapter.h"

/*
 * mlx5 reports the 32768 blocks of a send queue as that many requests, but a
 * request can take eight blocks.
 */
#define MAX_DEPTH 4096

#define WINDOW_CAPS \
    (IBV_DEVICE_MEM_WINDOW_TYPE_2A | IBV_DEVICE_MEM_WINDOW_TYPE_2B)

/* Warn only once for each topic, since a guest can repeat the cause at will. */
void verbs_warn(Verbs *v, const char *topic, const char *format, ...)
{
    g_autofree char *text = NULL;
    va_list args;

    if (g_hash_table_add(v->warned, (void *)topic)) {
        va_start(args, format);
        text = g_strdup_vprintf(format, args);
        va_end(args);
        warn_report("ibdev %s: %s", v->config->ibdev, text);
    }
}

void verbs_refused(Verbs *v, int error, const char *what, Error **errp)
{
    struct rlimit memlock = { RLIM_INFINITY };

    trace_rdma_err_host_call(what, error);
    error_setg_errno(errp, error, "the host cannot %s", what);
    getrlimit(RLIMIT_MEMLOCK, &memlock);
    if (error == ENOMEM && memlock.rlim_cur != RLIM_INFINITY) {
        verbs_warn(v, "memlock", "cannot %s within the memlock limit of %"
                   PRIu64 " KiB: raise it with ulimit -l", what,
                   (uint64_t)memlock.rlim_cur / KiB);
    } else if (error != EINVAL && !v->dead) {
        verbs_warn(v, what, "cannot %s: %s", what, strerror(error));
    }
}

static bool verbs_open_device(Verbs *v, Error **errp)
{
    struct ibv_device **list = ibv_get_device_list(NULL);
    g_autoptr(GString) found = g_string_new(NULL);
    struct ibv_device *chosen = NULL;

    for (struct ibv_device **device = list; list && *device; device++) {
        const char *name = ibv_get_device_name(*device);

        if (!strcmp(name, v->config->ibdev)) {
            chosen = *device;
        }
        g_string_append_printf(found, "%s%s", found->len ? ", " : "", name);
    }
    v->context = chosen ? ibv_open_device(chosen) : NULL;
    if (!chosen) {
        error_setg(errp, "the host has no RDMA device '%s' (it has: %s): name "
                   "one of those, or leave ibdev out to use the built-in "
                   "transport", v->config->ibdev,
                   found->len ? found->str : "none");
    } else if (!v->context) {
        error_setg_errno(errp, errno, "cannot open '%s'; QEMU needs read and "
                         "write access to " RDMA_ADAPTER_NODES "/%s",
                         v->config->ibdev, chosen->dev_name);
    }
    if (list) {
        ibv_free_device_list(list);
    }
    return v->context;
}

RdmaPort verbs_host_port(Verbs *v)
{
    struct ibv_port_attr port;

    if (v->dead || ibv_query_port(v->context, v->config->ibport, &port)) {
        return (RdmaPort) { .mtu_bytes = RDMA_MTU_MIN };
    }
    return (RdmaPort) {
        .active = port.state == IBV_PORT_ACTIVE,
        .mtu_bytes = rdma_mtu_bytes(port.active_mtu) ?: RDMA_MTU_MIN,
    };
}

static bool verbs_check_port(Verbs *v, const struct ibv_device_attr *device,
                             Error **errp)
{
    const VerbsConfig *config = v->config;
    struct ibv_port_attr port;

    if (ibv_query_port(v->context, config->ibport, &port)) {
        error_setg(errp, "'%s' has no port %u: ibport must be from 1 to %u",
                   config->ibdev, config->ibport, device->phys_port_cnt);
        return false;
    }
    if (port.link_layer != IBV_LINK_LAYER_ETHERNET ||
        v->context->device->transport_type != IBV_TRANSPORT_IB) {
        error_setg(errp, "port %u of '%s' is not RoCE: name one that is, or "
                   "leave ibdev out to use the built-in transport",
                   config->ibport, config->ibdev);
        return false;
    }
    v->max_gids = port.gid_tbl_len * device->phys_port_cnt;
    v->port = verbs_host_port(v);
    v->backend.dev->limits.max_message =
        MIN(v->backend.dev->limits.max_message, port.max_msg_sz);
    return true;
}

static void verbs_lower_limits(Verbs *v, const struct ibv_device_attr *host)
{
    RdmaLimits *limits = &v->backend.dev->limits;
    /* One host CQ holds a QP's sends and its receives. */
    uint32_t max_depth = MIN(host->max_cqe / 2, MAX_DEPTH);

#define LOWER(field, value) (limits->field = MIN(limits->field, (value)))

    LOWER(max_mr_size, host->max_mr_size);
    LOWER(max_qp, MIN(host->max_qp, host->max_cq));
    LOWER(max_cq, host->max_cq);
    LOWER(max_mr, host->max_mr);
    LOWER(max_pd, host->max_pd);
    LOWER(max_ah, host->max_ah);
    LOWER(max_srq, host->max_srq);
    LOWER(max_qp_rd_atom, host->max_qp_rd_atom);
    LOWER(max_qp_init_rd_atom, host->max_qp_init_rd_atom);
    LOWER(max_qp_wr, pow2floor(MIN(host->max_qp_wr, max_depth)));
    LOWER(max_srq_wr, pow2floor(MIN(host->max_srq_wr, max_depth)));

    v->max_sge = MIN(host->max_sge, host->max_sge_rd ?: host->max_sge);
    if (limits->max_srq) {
        v->max_sge = MIN(v->max_sge, host->max_srq_sge);
    }
    LOWER(max_sge, pow2floor(v->max_sge));
    limits->atomics = host->atomic_cap != IBV_ATOMIC_NONE;
    if (!(host->device_cap_flags & WINDOW_CAPS)) {
        limits->max_fast_reg_pages = 0;
    }
}

bool verbs_host_open(Verbs *v, Error **errp)
{
    struct ibv_device_attr device;
    int error;

    if (!verbs_open_device(v, errp)) {
        return false;
    }
    error = ibv_query_device(v->context, &device);
    v->channel = error ? NULL : ibv_create_comp_channel(v->context);
    if (!v->channel) {
        error_setg_errno(errp, error ?: errno, "cannot use '%s'",
                         v->config->ibdev);
        return false;
    }
    verbs_lower_limits(v, &device);
    return verbs_check_port(v, &device, errp);
}

void verbs_host_close(Verbs *v)
{
    if (v->channel) {
        ibv_destroy_comp_channel(v->channel);
    }
    if (v->context) {
        ibv_close_device(v->context);
    }
}

void verbs_qp_set_state(VerbsQp *q, enum ibv_qp_state state)
{
    struct ibv_qp_attr attr = { .qp_state = state };

    ibv_modify_qp(q->host, &attr, IBV_QP_STATE);
}
