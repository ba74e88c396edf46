/*
 * The host's adapter: opening it, its limits, and reporting failed calls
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
void hca_warn(Hca *h, const char *topic, const char *format, ...)
{
    g_autofree char *text = NULL;
    va_list args;

    if (g_hash_table_add(h->warned, (void *)topic)) {
        va_start(args, format);
        text = g_strdup_vprintf(format, args);
        va_end(args);
        warn_report("ibdev %s: %s", h->config->ibdev, text);
    }
}

void hca_refused(Hca *h, int error, const char *what, Error **errp)
{
    struct rlimit memlock = { RLIM_INFINITY };

    trace_rdma_err_host_call(what, error);
    error_setg_errno(errp, error, "the host cannot %s", what);
    getrlimit(RLIMIT_MEMLOCK, &memlock);
    if (error == ENOMEM && memlock.rlim_cur != RLIM_INFINITY) {
        hca_warn(h, "memlock", "cannot %s within the memlock limit of %"
                 PRIu64 " KiB: raise it with ulimit -l", what,
                 (uint64_t)memlock.rlim_cur / KiB);
    } else if (error != EINVAL && !h->dead) {
        hca_warn(h, what, "cannot %s: %s", what, strerror(error));
    }
}

static bool hca_open_device(Hca *h, Error **errp)
{
    struct ibv_device **list = ibv_get_device_list(NULL);
    g_autoptr(GString) found = g_string_new(NULL);
    struct ibv_device *chosen = NULL;

    for (struct ibv_device **device = list; list && *device; device++) {
        const char *name = ibv_get_device_name(*device);

        if (!strcmp(name, h->config->ibdev)) {
            chosen = *device;
        }
        g_string_append_printf(found, "%s%s", found->len ? ", " : "", name);
    }
    h->context = chosen ? ibv_open_device(chosen) : NULL;
    if (!chosen) {
        error_setg(errp, "the host has no RDMA device '%s' (it has: %s): name "
                   "one of those, or leave ibdev out to use the built-in "
                   "transport", h->config->ibdev,
                   found->len ? found->str : "none");
    } else if (!h->context) {
        error_setg_errno(errp, errno, "cannot open '%s'; QEMU needs read and "
                         "write access to " ADAPTER_NODES "/%s",
                         h->config->ibdev, chosen->dev_name);
    }
    if (list) {
        ibv_free_device_list(list);
    }
    return h->context;
}

RdmaPort hca_host_port(Hca *h)
{
    struct ibv_port_attr port;

    if (h->dead || ibv_query_port(h->context, h->config->ibport, &port)) {
        return (RdmaPort) { .mtu_bytes = RDMA_MTU_MIN };
    }
    return (RdmaPort) {
        .active = port.state == IBV_PORT_ACTIVE,
        .mtu_bytes = ib_mtu_bytes(port.active_mtu) ?: RDMA_MTU_MIN,
    };
}

static bool hca_check_port(Hca *h, const struct ibv_device_attr *device,
                           Error **errp)
{
    const HcaConfig *config = h->config;
    struct ibv_port_attr port;

    if (ibv_query_port(h->context, config->ibport, &port)) {
        error_setg(errp, "'%s' has no port %u: ibport must be from 1 to %u",
                   config->ibdev, config->ibport, device->phys_port_cnt);
        return false;
    }
    if (port.link_layer != IBV_LINK_LAYER_ETHERNET ||
        h->context->device->transport_type != IBV_TRANSPORT_IB) {
        error_setg(errp, "port %u of '%s' is not RoCE: name one that is, or "
                   "leave ibdev out to use the built-in transport",
                   config->ibport, config->ibdev);
        return false;
    }
    h->max_gids = port.gid_tbl_len * device->phys_port_cnt;
    h->port = hca_host_port(h);
    h->backend.dev->limits.max_message =
        MIN(h->backend.dev->limits.max_message, port.max_msg_sz);
    return true;
}

static void hca_lower_limits(Hca *h, const struct ibv_device_attr *caps)
{
    RdmaLimits *limits = &h->backend.dev->limits;
    /* One host CQ holds a QP's sends and its receives. */
    uint32_t max_depth = MIN(caps->max_cqe / 2, MAX_DEPTH);

#define LOWER(field, value) (limits->field = MIN(limits->field, (value)))

    LOWER(max_mr_size, caps->max_mr_size);
    LOWER(max_qp, MIN(caps->max_qp, caps->max_cq));
    LOWER(max_cq, caps->max_cq);
    LOWER(max_mr, caps->max_mr);
    LOWER(max_pd, caps->max_pd);
    LOWER(max_ah, caps->max_ah);
    LOWER(max_srq, caps->max_srq);
    LOWER(max_qp_rd_atom, caps->max_qp_rd_atom);
    LOWER(max_qp_init_rd_atom, caps->max_qp_init_rd_atom);
    LOWER(max_qp_wr, pow2floor(MIN(caps->max_qp_wr, max_depth)));
    LOWER(max_srq_wr, pow2floor(MIN(caps->max_srq_wr, max_depth)));

    h->max_sge = MIN(caps->max_sge, caps->max_sge_rd ?: caps->max_sge);
    if (limits->max_srq) {
        h->max_sge = MIN(h->max_sge, caps->max_srq_sge);
    }
    LOWER(max_sge, pow2floor(h->max_sge));
    limits->atomics = caps->atomic_cap != IBV_ATOMIC_NONE;
    if (!(caps->device_cap_flags & WINDOW_CAPS)) {
        limits->max_fast_reg_pages = 0;
    }
}

bool hca_host_open(Hca *h, Error **errp)
{
    struct ibv_device_attr device;
    int error;

    if (!hca_open_device(h, errp)) {
        return false;
    }
    error = ibv_query_device(h->context, &device);
    h->channel = error ? NULL : ibv_create_comp_channel(h->context);
    if (!h->channel) {
        error_setg_errno(errp, error ?: errno, "cannot use '%s'",
                         h->config->ibdev);
        return false;
    }
    hca_lower_limits(h, &device);
    return hca_check_port(h, &device, errp);
}

void hca_host_close(Hca *h)
{
    if (h->channel) {
        ibv_destroy_comp_channel(h->channel);
    }
    if (h->context) {
        ibv_close_device(h->context);
    }
}

void hca_qp_set_state(HcaQp *q, enum ibv_qp_state state)
{
    struct ibv_qp_attr attr = { .qp_state = state };

    ibv_modify_qp(q->ibqp, &attr, IBV_QP_STATE);
}
