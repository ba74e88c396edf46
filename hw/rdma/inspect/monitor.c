/*
 * QMP and HMP commands. They are built even if no RDMA device is.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "hw/rdma/compat.h"
#include "hw/rdma/monitor.h"
#include "monitor/hmp.h"
#include "monitor/monitor.h"
#include "qapi/error.h"
#include "qapi/qapi-commands-rdma.h"
#include "qapi/type-helpers.h"
#include "qemu/module.h"
#include "qobject/qdict.h"

/* QMP takes a few milliseconds over this many QPs, with the BQL held. */
#define MAX_PAGE_COUNT 64

#define FOR_EACH(item, list) \
    for (__auto_type at = (list); at && ((item) = at->value); at = at->next)

static int rdma_collect_provider(Object *obj, void *providers)
{
    if (object_dynamic_cast(obj, TYPE_RDMA_PROVIDER) && DEVICE(obj)->realized) {
        g_ptr_array_add(providers, obj);
    }
    return 0;
}

static char *rdma_provider_id(Object *obj)
{
    return g_strdup(DEVICE(obj)->id ?: DEVICE(obj)->canonical_path);
}

/* All of them, or the one with that ID. */
static GPtrArray *rdma_find_providers(const char *id, Error **errp)
{
    g_autoptr(GPtrArray) all = g_ptr_array_new();

    object_child_foreach_recursive(object_get_root(), rdma_collect_provider,
                                   all);
    for (int i = all->len - 1; id && i >= 0; i--) {
        g_autofree char *own = rdma_provider_id(all->pdata[i]);

        if (strcmp(own, id)) {
            g_ptr_array_remove_index(all, i);
        }
    }
    if (id && !all->len) {
        error_setg(errp, "there is no RDMA device '%s'", id);
        return NULL;
    }
    return g_steal_pointer(&all);
}

RdmaDeviceInfoList *qmp_query_rdma(const char *id, bool has_detail, bool detail,
                                   RdmaPage *page, Error **errp)
{
    g_autoptr(GPtrArray) providers = NULL;
    RdmaDeviceInfoList *list = NULL, **tail = &list;

    if (page && !page->has_count) {
        page->count = MAX_PAGE_COUNT;
    }
    if (page && (page->count < 1 || page->count > MAX_PAGE_COUNT)) {
        error_setg(errp, "a page's count must be from 1 to %u, not %u",
                   MAX_PAGE_COUNT, page->count);
        return NULL;
    }
    providers = rdma_find_providers(id, errp);
    for (int i = 0; providers && i < providers->len; i++) {
        Object *obj = providers->pdata[i];
        RdmaProviderClass *provider = RDMA_PROVIDER_GET_CLASS(obj);
        RdmaDeviceInfo *info = provider->describe(obj);

        info->id = rdma_provider_id(obj);
        if (page || (has_detail && detail)) {
            info->objects = provider->describe_objects(obj, page);
        }
        QAPI_LIST_APPEND(tail, info);
    }
    return list;
}

void qmp_rdma_fail_qp(const char *id, uint32_t qpn, Error **errp)
{
    g_autoptr(GPtrArray) providers = rdma_find_providers(id, errp);

    if (providers) {
        Object *obj = providers->pdata[0];

        RDMA_PROVIDER_GET_CLASS(obj)->fail_qp(obj, qpn, errp);
    }
}

static void rdma_print_ring(GString *out, const char *name,
                            const RdmaRingInfo *ring)
{
    g_string_append_printf(out, "    %s: size %u producer %u consumer %u\n",
                           name, ring->size, ring->producer, ring->consumer);
}

static void rdma_print_mr(GString *out, const RdmaMrInfo *mr)
{
    const char *right;

    g_string_append_printf(out, "  mr %u: pd %u %s key 0x%x%s iova 0x%" PRIx64
                           " length %" PRIu64, mr->handle, mr->pd, mr->type,
                           mr->key, mr->valid ? "" : " (invalid)", mr->iova,
                           mr->length);
    FOR_EACH(right, mr->access) {
        g_string_append_printf(out, " %s", right);
    }
    g_string_append_c(out, '\n');
}

static void rdma_print_qp(GString *out, const RdmaQpInfo *qp)
{
    g_string_append_printf(out, "  qp %u: qpn 0x%x %s %s pd %u send-cq %u "
                           "recv-cq %u sq-psn 0x%x rq-psn 0x%x\n", qp->handle,
                           qp->qpn, qp->type, qp->state, qp->pd, qp->send_cq,
                           qp->recv_cq, qp->sq_psn, qp->rq_psn);
    if (qp->peer) {
        g_string_append_printf(out, "    peer: qpn 0x%x at %s by %s from %s "
                               "mtu %u\n", qp->peer->qpn, qp->peer->gid,
                               qp->peer->mac, qp->peer->source_gid,
                               qp->peer->mtu);
    }
    rdma_print_ring(out, "sq", qp->sq);
    if (qp->rq) {
        rdma_print_ring(out, "rq", qp->rq);
    } else {
        g_string_append_printf(out, "    srq: %u\n", qp->srq);
    }
    if (qp->waiting) {
        g_string_append_printf(out, "    waiting: %s\n", qp->waiting);
    }
    if (qp->last_error) {
        g_string_append_printf(out, "    last error: %s\n", qp->last_error);
    }
}

static void rdma_print_objects(GString *out, const RdmaObjectsInfo *objects)
{
    RdmaContextInfo *context;
    RdmaSrqInfo *srq;
    RdmaPdInfo *pd;
    RdmaMrInfo *mr;
    RdmaCqInfo *cq;
    RdmaQpInfo *qp;

    FOR_EACH(context, objects->contexts) {
        g_string_append_printf(out, "  context %u: pds %u cqs %u\n",
                               context->handle, context->pds, context->cqs);
    }
    FOR_EACH(pd, objects->pds) {
        g_string_append_printf(out, "  pd %u: context %u users %u\n",
                               pd->handle, pd->context, pd->users);
    }
    FOR_EACH(mr, objects->mrs) {
        rdma_print_mr(out, mr);
    }
    FOR_EACH(cq, objects->cqs) {
        g_string_append_printf(out, "  cq %u: context %u users %u armed %s%s\n",
                               cq->handle, cq->context, cq->users, cq->armed,
                               cq->overrun ? " overrun" : "");
        rdma_print_ring(out, "ring", cq->ring);
    }
    FOR_EACH(srq, objects->srqs) {
        g_string_append_printf(out, "  srq %u: pd %u users %u limit %u\n",
                               srq->handle, srq->pd, srq->users, srq->limit);
        rdma_print_ring(out, "ring", srq->ring);
    }
    FOR_EACH(qp, objects->qps) {
        rdma_print_qp(out, qp);
    }
}

static void rdma_print_device(GString *out, const RdmaDeviceInfo *info)
{
    RdmaCounterInfo *counter;
    RdmaUsageInfo *usage;
    RdmaLinkInfo *link;
    RdmaGidInfo *gid;

    g_string_append_printf(out, "%s: backend %s\n", info->id, info->backend);
    FOR_EACH(usage, info->usage) {
        g_string_append_printf(out, "  %s: %" PRIu64 " of %" PRIu64 "\n",
                               usage->name, usage->used, usage->limit);
    }
    FOR_EACH(gid, info->gids) {
        g_string_append_printf(out, "  gid %u: %s\n", gid->index, gid->gid);
    }
    FOR_EACH(link, info->links) {
        g_string_append_printf(out, "  link: %s %s %s\n", link->kind,
                               link->peer, link->up ? "up" : "down");
    }
    FOR_EACH(counter, info->counters) {
        if (counter->value) {
            g_string_append_printf(out, "  %s: %" PRIu64 "\n", counter->name,
                                   counter->value);
        }
    }
    if (info->objects) {
        rdma_print_objects(out, info->objects);
    }
}

static GString *rdma_print(const char *id, bool detail, Error **errp)
{
    g_autoptr(RdmaDeviceInfoList) list = qmp_query_rdma(id, true, detail, NULL,
                                                        errp);
    GString *out = g_string_new(list || id ? "" : "There is no RDMA device\n");
    RdmaDeviceInfo *info;

    FOR_EACH(info, list) {
        rdma_print_device(out, info);
    }
    return out;
}

HumanReadableText *qmp_x_query_rdma(Error **errp)
{
    g_autoptr(GString) text = rdma_print(NULL, false, errp);

    return human_readable_text_from_str(text);
}

static void hmp_info_rdma(Monitor *mon, const QDict *qdict)
{
    Error *err = NULL;
    g_autoptr(GString) text = rdma_print(
        qdict_get_try_str(qdict, "id"),
        qdict_get_try_bool(qdict, "detail", false), &err);

    if (!hmp_handle_error(mon, err)) {
        monitor_puts(mon, text->str);
    }
}

static void rdma_monitor_register(void)
{
    static const TypeInfo provider = {
        .name = TYPE_RDMA_PROVIDER,
        .parent = TYPE_INTERFACE,
        .class_size = sizeof(RdmaProviderClass),
    };

    type_register_static(&provider);
    monitor_register_hmp("rdma", true, hmp_info_rdma);
}

type_init(rdma_monitor_register)
