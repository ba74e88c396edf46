/*
 * Opening a device and taking over its context; its limits and its events
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "library.h"

#define VENDOR_VMWARE   0x15ad
#define DEVICE_PVRDMA   0x0820

static void advertise(const Context *context, struct ibv_device_attr *attr)
{
    const PvrdmaExtRequest *hello = &context->hello;

    if (!context->extended) {
        return;
    }
    attr->max_mr_size = hello->max_mr_size;
    attr->max_mw = hello->max_windows;
    attr->device_cap_flags |= IBV_DEVICE_MEM_WINDOW |
                              IBV_DEVICE_MEM_WINDOW_TYPE_2B;
    attr->max_mcast_grp = hello->max_memberships;
    attr->max_mcast_qp_attach = hello->max_memberships;
    attr->max_total_mcast_qp_attach = hello->max_memberships;
}

EXPORT int ibv_query_device(struct ibv_context *verbs,
                            struct ibv_device_attr *attr)
{
    Context *context = context_of(verbs);
    int error = REAL(ibv_query_device)(verbs, attr);

    if (!error && context) {
        advertise(context, attr);
    }
    return error;
}

static int query_device_ex(struct ibv_context *verbs,
                           const struct ibv_query_device_ex_input *input,
                           struct ibv_device_attr_ex *attr, size_t size)
{
    Context *context = context_of(verbs);
    int error = context->provider_query_device_ex(verbs, input, attr, size);

    if (!error) {
        advertise(context, &attr->orig_attr);
        /*
         * The extended flags repeat the ordinary flags. tso_caps comes next, so
         * its offset tells whether the caller's structure has the extended
         * flags.
         */
        if (size >= offsetof(struct ibv_device_attr_ex, tso_caps)) {
            attr->device_cap_flags_ex |= attr->orig_attr.device_cap_flags;
        }
    }
    return error;
}

/*
 * Ask whether the device has the extension. A device without the extension just
 * registers the page, and leaves the request unanswered.
 */
static void say_hello(Context *context)
{
    struct ibv_pd *pd = REAL(ibv_alloc_pd)(context->verbs);

    context->hello = (PvrdmaExtRequest) { .op = PVRDMA_EXT_HELLO };
    context->extended = pd && !extension_call(pd, &context->hello);
    if (pd) {
        REAL(ibv_dealloc_pd)(pd);
    }
}

/* verbs.h makes these calls through pointers, and not through symbols. */
static void take_over(Context *context)
{
    struct ibv_context_ops *ops = &context->verbs->ops;
    struct verbs_context *more = verbs_get_ctx(context->verbs);

    context->provider = *ops;
    ops->post_send = qp_post_send;
    ops->post_recv = qp_post_recv;
    ops->poll_cq = cq_poll;
    ops->req_notify_cq = cq_req_notify;
    if (context->extended) {
        ops->alloc_mw = mw_alloc;
        ops->dealloc_mw = mw_dealloc;
        ops->bind_mw = qp_bind_mw;
    }
    context->provider_query_device_ex = more->query_device_ex;
    more->query_device_ex = query_device_ex;
    more->create_qp_ex = qp_create_ex;
    more->create_cq_ex = cq_create_ex;
}

EXPORT struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    struct ibv_context *verbs = REAL(ibv_open_device)(device);
    struct ibv_device_attr stock;
    Context *context;

    if (!verbs || REAL(ibv_query_device)(verbs, &stock) ||
        stock.vendor_id != VENDOR_VMWARE ||
        stock.vendor_part_id != DEVICE_PVRDMA) {
        return verbs;
    }
    context = context_add(verbs);
    if (!context) {
        REAL(ibv_close_device)(verbs);
        return fail_with(ENOMEM);
    }
    context->stock = stock;
    say_hello(context);
    take_over(context);
    return verbs;
}

EXPORT int ibv_close_device(struct ibv_context *verbs)
{
    Context *context = context_of(verbs);

    if (context) {
        context_remove(context);
    }
    return REAL(ibv_close_device)(verbs);
}

static bool is_about_qp(enum ibv_event_type type)
{
    switch (type) {
    case IBV_EVENT_QP_FATAL:
    case IBV_EVENT_QP_REQ_ERR:
    case IBV_EVENT_QP_ACCESS_ERR:
    case IBV_EVENT_COMM_EST:
    case IBV_EVENT_SQ_DRAINED:
    case IBV_EVENT_PATH_MIG:
    case IBV_EVENT_PATH_MIG_ERR:
    case IBV_EVENT_QP_LAST_WQE_REACHED:
        return true;
    default:
        return false;
    }
}

/* The program must be shown the objects that it knows, which may be proxies. */
EXPORT int ibv_get_async_event(struct ibv_context *verbs,
                               struct ibv_async_event *event)
{
    int result = REAL(ibv_get_async_event)(verbs, event);

    if (result) {
        return result;
    }
    if (event->event_type == IBV_EVENT_CQ_ERR) {
        event->element.cq = cq_visible(event->element.cq);
    } else if (is_about_qp(event->event_type)) {
        struct ibv_qp *real = event->element.qp;
        Qp *qp = object_of_event(context_of(verbs), real->handle, real);

        if (qp) {
            event->element.qp = qp->visible;
        }
    }
    return 0;
}

EXPORT void ibv_ack_async_event(struct ibv_async_event *event)
{
    struct ibv_async_event real = *event;

    if (event->event_type == IBV_EVENT_CQ_ERR) {
        real.element.cq = cq_real(event->element.cq);
    } else if (is_about_qp(event->event_type)) {
        real.element.qp = qp_real(event->element.qp);
    }
    REAL(ibv_ack_async_event)(&real);
}
